import os
import re
import signal
import socket
import ssl
import subprocess
import sys
import tomllib
from contextlib import closing

import httpx2
import pytest
import trustme
from gradio_client import Client
from gradio_client.exceptions import AppError
from packaging.requirements import Requirement

import start
from modules.app import flags
from modules.app.foreign_flags import INSTEAD
from tests.servers import ROOT, ServerProcess
from tests.small_models import random_rwkv


def failure(tmp_path, *flags):
    server = ServerProcess(tmp_path / "data", *flags)
    assert server.process.wait(120) == 1
    [line] = server.log.splitlines()
    return line


def test_a_busy_port_gets_one_message(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert failure(tmp_path, "--listen-port", str(port)).startswith(f"Port {port} is in use")


def test_an_unknown_extension_gets_one_message(tmp_path):
    assert "no extension named 'absent'" in failure(tmp_path, "--extension", "absent")


def test_bench_measures_with_and_without_speculation(tmp_path):
    flags = ["--model", random_rwkv(tmp_path / "model.pth", "7"), "--rounds", "1", "--tokens", "8"]
    report = subprocess.check_output([sys.executable, ROOT / "server.py", "bench", *flags], text=True)
    speeds = dict(re.findall(r"^(\w.*?)  +([\d.]+)$", report, re.MULTILINE))
    assert list(speeds) == ["Prompt", "Prose", "Code", "Prose, without speculation", "Code, without speculation"]
    assert all(map(float, speeds.values()))


def test_import_is_a_command(tmp_path):
    command = [sys.executable, ROOT / "server.py", "import", tmp_path / "absent", "--user-data-dir", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "absent" in result.stderr


def test_a_missing_model_is_reported_and_the_page_stays_up(tmp_path):
    with ServerProcess(tmp_path / "data", "--model", tmp_path / "absent") as server:
        server.wait_until_up()
        with pytest.raises(AppError, match="absent: there is no such file or folder"):
            Client(server.url, verbose=False).predict("a", {}, api_name="/textgen")
    assert "Traceback" not in server.log


def test_flags_logins_and_the_last_model_across_a_restart(tmp_path):
    data = tmp_path / "data"
    (data / "models").mkdir(parents=True)
    random_rwkv(data / "models" / "goose.pth", "7")
    (data / "settings.yaml").write_text("regex_replace-rules: (?s).+ => replaced")
    with ServerProcess(data, "--model", "goose", "--extensions", "regex_replace", "--gradio-auth", "a:b") as server:
        server.wait_until_up()
        with pytest.raises(ValueError, match="credentials"):
            Client(server.url, verbose=False)
        with closing(Client(server.url, auth=("a", "b"), verbose=False)) as client:
            assert client.predict("a", {"max_new_tokens": 8, "seed": 0}, api_name="/textgen") == "replaced"
            job = client.submit("a", {"max_new_tokens": 10**6}, api_name="/textgen")
            next(job)
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(10) == 0
    assert "Traceback" not in server.log
    with ServerProcess(data) as server:
        server.wait_for("goose.pth is ready: tuned RWKV-7")


def test_installed_from_a_wheel_it_serves_its_page_and_content_over_https(tmp_path, rwkv_file):
    home, authority = tmp_path / "installed", trustme.CA()
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", home, ROOT], check=True)
    assert {path.name for path in home.iterdir() if not path.suffix} == {"bin", "modules", "tokenloom"}
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    authority.configure_trust(trust := ssl.create_default_context())
    flags = ["--chat", "--model", rwkv_file, "--general-path", "--extensions", "current_date", "--verbose"]
    flags += ["--ssl-certfile", tmp_path / "both.pem"]
    environment = os.environ | {"PYTHONPATH": str(home)}
    with ServerProcess(tmp_path / "data", *flags, env=environment, program=home / "bin/tokenloom") as server:
        server.wait_until_up()
        assert "Tokenloom" in httpx2.get(server.url, verify=trust).text
        body = {"messages": [{"role": "user", "content": "Ahoy"}], "max_tokens": 1, "preset": "Balanced"}
        body["character"] = min((ROOT / "characters").iterdir()).stem
        assert httpx2.post(f"{server.url}/v1/chat/completions", json=body, verify=trust, timeout=120).status_code == 200
    assert server.url.startswith("https:") and "Ahoy" in server.log


def test_a_bad_certificate_gets_one_message(tmp_path):
    assert "as PEM files" in failure(tmp_path, "--ssl-certfile", ROOT / "README.md")


@pytest.mark.parametrize("flag", INSTEAD)
def test_another_tools_flag_is_refused_with_flags_that_exist(flag, capsys):
    with pytest.raises(SystemExit):
        flags.parse([flag, "1"])
    assert capsys.readouterr().err == f"tokenloom: there is no {flag}. {INSTEAD[flag]}\n"
    assert all(f" {ours} " in flags.parser().format_help() for ours in re.findall(r"--[\w-]+\w", INSTEAD[flag]))


def test_saved_flags_come_before_the_command_lines(tmp_path, capsys):
    (logins := tmp_path / "my logins").write_text("\ufeffa:b#c,\r\n\r\nd:e, f:g\r\n", encoding="utf-8")
    saved = (
        f'\ufeff# --share\r\n--cai-chat --api --model C:\\m\\a \\\r\n\r\n--listen-port 1 --gradio-auth-path "{logins}"'
    )
    (tmp_path / "CMD_FLAGS.txt").write_text(saved, encoding="utf-8")
    options = flags.parse(["--user-data-dir", str(tmp_path), "--listen-port", "2", "--notebook"])
    assert (options.tab, options.model, options.listen_port) == ("notebook", "C:\\m\\a", 2)
    assert options.gradio_auth == [("a", "b#c"), ("d", "e"), ("f", "g")]
    for broken in ('--model "a', "--share", "--absent"):
        (tmp_path / "CMD_FLAGS.txt").write_text(broken)
        with pytest.raises(SystemExit):
            flags.parse(["--user-data-dir", str(tmp_path)])
        assert "CMD_FLAGS.txt: " in capsys.readouterr().err


def test_the_page_and_the_library_start_without_heavy_imports():
    for module, unwanted in [
        ("modules.app.cli", "numpy"),
        ("modules.ui.gradio_adapter.mounting", "torch"),
        ("modules.app.server", "gradio"),
        ("modules.loader", "gradio"),
    ]:
        code = f"import sys, {module}; sys.exit({unwanted!r} in sys.modules)"
        assert subprocess.call([sys.executable, "-c", code], cwd=ROOT) == 0, module


def test_the_pins_lie_within_the_projects_ranges():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for file, ranges in [
        ("requirements.txt", project["dependencies"]),
        ("requirements-test.txt", project["optional-dependencies"]["test"]),
    ]:
        pins = dict(re.findall(r"^(\S+)==([^;\s]+)", (ROOT / file).read_text(), re.MULTILINE))
        allowed = {requirement.name: requirement.specifier for requirement in map(Requirement, ranges)}
        assert pins.keys() == allowed.keys()
        assert [name for name, version in pins.items() if version not in allowed[name]] == []


def test_start_installs_only_when_the_requirements_change(tmp_path, monkeypatch):
    commands, works = [], [False]
    monkeypatch.setattr(start, "ROOT", tmp_path)
    monkeypatch.setattr(start, "VENV", tmp_path)
    monkeypatch.setattr(start, "run", lambda *command: commands.append(command) or works[0])
    (tmp_path / "requirements.txt").write_text("a==1")
    with pytest.raises(SystemExit, match="Cannot install"):
        start.install("requirements.txt")
    works[0] = True
    for text, installs in [("a==1", 2), ("a==1", 2), ("a==2", 3)]:
        (tmp_path / "requirements.txt").write_text(text)
        start.install("requirements.txt")
        assert len(commands) == installs


@pytest.mark.parametrize(
    ("platform", "nvidia", "build"),
    [
        ("linux", "", "cpu"),
        ("linux", "NVIDIA-SMI has failed", "cpu"),
        ("linux", "| Driver Version: 580.65   CUDA Version: 13.0 |", "cu130"),
        ("win32", "| Driver Version: 560.94   CUDA Version: 12.6 |", "cu126"),
        ("darwin", "", None),
    ],
)
def test_the_torch_build_suits_the_machine(platform, nvidia, build):
    assert start.torch_build(platform, nvidia) == build


def test_the_source_and_the_benchmarks_use_one_http_client_library():
    sources = [path.read_text("utf-8") for top in ("modules", "benchmarks") for path in (ROOT / top).rglob("*.py")]
    imported = re.findall(r"^ *(?:import|from) (httpx2?|requests|aiohttp|urllib3)\b", "\n".join(sources), re.MULTILINE)
    assert set(imported) == {"httpx2"}
