"""CMD_FLAGS.txt, as people write it on Windows."""

from pathlib import Path

import pytest

from modules.app import flags


def saved(folder, text, encoding="utf-8"):
    (folder / "CMD_FLAGS.txt").write_bytes(text.encode(encoding))
    return flags.parse(["--user-data-dir", str(folder)])


@pytest.mark.parametrize("path", ["D:\\", "D:\\models\\", "\\\\nas\\share\\", "C:\\Users\\O'Brien\\m", "C:\\#1\\new"])
@pytest.mark.parametrize("form", ["{} {}", "{}={}", '{} "{}"', "{} \\\r\n  {} \\"])
def test_a_windows_path_is_kept_whole(path, form, tmp_path):
    options = saved(tmp_path, "\r\n".join(form.format(flag, path) for flag in ("--model-dir", "--model", "--lora")))
    assert (options.model_dir, options.model, options.lora) == (Path(path).absolute(), path, [path])


def test_quotes_and_continued_lines_work_as_in_a_shell(tmp_path):
    options = saved(
        tmp_path, """--cpu\\\n--extra-flags='--alias "a b"' \\\n\\\n--model "D:\\it's mine\\" --api-key ''"""
    )
    assert options.cpu
    assert (options.extra_flags, options.model, options.api_key) == ('--alias "a b"', "D:\\it's mine\\", "")


def test_an_open_quote_is_named(tmp_path, capsys):
    with pytest.raises(SystemExit):
        saved(tmp_path, '--cpu --model "D:\\my models')
    assert 'a quote is not closed: "D:\\my\n' in capsys.readouterr().err


def test_files_in_utf_16_are_read(tmp_path):
    (logins := tmp_path / "logins.txt").write_text("zoë:pass\r\n", encoding="utf-16")
    options = saved(tmp_path, f'--model Zoë\r\n--gradio-auth-path "{logins}"', "utf-16")
    assert (options.model, options.gradio_auth) == ("Zoë", [("zoë", "pass")])
