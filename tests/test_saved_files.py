"""A file as people and their editors save it gives the same result as a clean one."""

import json
import re
from contextlib import closing
from pathlib import Path

import pytest

from modules.app.flags import parser
from modules.chat.attachments import read_attachment
from modules.core.files import File
from modules.core.settings import Settings
from modules.errors import InputError
from modules.importing.importer import Importer
from modules.importing.transcript import export_json
from modules.presets import load_preset, save_preset
from modules.storage.content import Content
from modules.storage.database import Store
from modules.storage.library.forms import read_form
from modules.workspace.workspace import open_workspace
from tests.cards import pdf
from tests.saved_files import SAMPLES

# Where a key starts a line, or a JSON object: at the top of a file, and in what people write themselves.
_KEY = r'(?m)^(?:  ?")?\w+(?=["=:])|(?<=")(?:description(?!": "")|first_mes|keys?|mes|is_user)(?=":)'
HABITS = {
    "BOM": lambda text: f"\ufeff{text}",
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: f"\n \n{text}\n\n \n",
    "letter case": lambda text: re.sub(
        _KEY, lambda key: key[0] if re.search("spec|data", key[0]) else key[0].upper(), text
    ),
    "numbers as text": lambda text: re.sub(r"(?m)(?<=: )(-?[\d.]+|true|false)(?=[,}]|$)", r'"\1"', text),
    "whole numbers with a point": lambda text: re.sub(r"(?m)(?<=: )(-?\d+)(?=[,}]|$)", r"\1.0", text),
}
LITERAL = ("prompt.txt", "template.jinja")  # in these, a blank line or a capital is part of what they say


def result(file, folder):
    content = Content(folder)
    with closing(Store(Path(":memory:"))) as store:
        taken = Importer(store, content).anything(file)
        if taken.chat:
            chat = json.loads(export_json(store, taken.chat))
            return chat | {"messages": [line | {"created": None} for line in chat["messages"]]}
    return load_preset(taken.name, content) if taken.kind == "preset" else read_form(content, taken.kind, taken.name)


@pytest.mark.parametrize("file", SAMPLES, ids=lambda file: file.name)
def test_every_kind_of_file(file, tmp_path):
    clean, name = result(file, tmp_path / "clean"), file.stem + file.suffix.upper()
    for habit in list(HABITS)[: 3 if file.name in LITERAL else None]:
        assert result(File(name, HABITS[habit](file.text()).encode()), tmp_path / habit) == clean, habit
    for encoding in ("utf-16-le", "utf-16-be"):  # as PowerShell and Notepad write them
        saved = File(name, f"\ufeff{file.text()}".replace("\n", "\r\n").encode(encoding))
        assert result(saved, tmp_path / encoding) == clean, encoding


@pytest.mark.parametrize("name", ["a.txt", "a.log"])
def test_an_attachment_in_utf_16_is_read(name):
    assert read_attachment(File(name, "Café 🦉\r\nNext".encode("utf-16"))).text == "Café 🦉\nNext"


@pytest.mark.parametrize("data", [b"a\0b", "Hi".encode("utf-16-le"), "Hi".encode("utf-32"), b"\xff\xfeH\0i"])
def test_a_text_with_nuls_or_half_a_character_is_refused_by_name(data, tmp_path):
    with pytest.raises(InputError, match=r"a\.txt is not text"):
        read_attachment(File("a.txt", data))
    with pytest.raises(InputError, match=r"a\.txt is not UTF-8 text"):
        result(File("a.txt", data), tmp_path)


def test_a_pdfs_nameless_glyph_does_not_reach_the_prompt_as_a_nul():
    assert read_attachment(File("a.pdf", pdf(r"a\000b"))).text == "a\ufffdb"


def test_a_preset_restores_what_was_empty_or_default_when_it_was_saved(tmp_path):
    content = Content(tmp_path)
    save_preset("All", Settings(regex="a+", top_k=3), Settings.model_fields, content)
    loaded = load_preset("All", content)
    earlier = {"json_schema": {}, "choices": ["a"], "custom_stopping_strings": '"x"', "seed": 7, "max_new_tokens": 9}
    assert Settings.parse(earlier | loaded) == Settings(regex="a+", top_k=3)
    assert not loaded.keys() & {"top_p", "n", "logprobs", "prompt_logprobs", "reply_so_far", "token_healing", "stop"}
    save_preset("Some", Settings(seed=7, token_healing=True), ["top_k", "token_healing"], content)
    assert load_preset("Some", content) == {"token_healing": True}


def test_a_preset_replaces_only_the_one_whose_name_was_typed(tmp_path):
    content = Content(tmp_path)
    names = [save_preset(name, Settings(top_k=k), ["top_k"], content) for k, name in enumerate(["a b", "A b ", "a/b"])]
    assert names == ["a b", "a b", "a b (2)"]
    assert [load_preset(name, content) for name in names[1:]] == [{"top_k": 1}, {"top_k": 2}]


def params_from(settings, folder):
    (script := folder / "extensions" / "mine" / "script.py").parent.mkdir(parents=True)
    script.write_text("params = {'count': 1, 'rate': 0.5, 'is_on': True, 'label': 'a', 'Names': []}")
    (folder / "settings.yaml").write_bytes(settings.encode())
    flags = parser().parse_args(["--user-data-dir", str(folder), "--extensions", "mine"])
    with closing(open_workspace(flags)) as workspace:
        return workspace.extensions[0].params


@pytest.mark.parametrize("habit", HABITS)
def test_a_settings_file(habit, tmp_path):
    settings = HABITS[habit]("mine-count: 3\nmine-rate: 0.25\nmine-is_on: false\nmine-label: b\nmine-names: [c]\n")
    params = params_from(settings.upper() if habit == "letter case" else settings, tmp_path)
    assert json.dumps(params).lower() == '{"count": 3, "rate": 0.25, "is_on": false, "label": "b", "names": ["c"]}'


@pytest.mark.parametrize(("line", "cause"), [("mine-count: few", "a number"), ("mine-label: no", "text in quotes")])
def test_a_setting_of_the_wrong_kind_is_named(line, cause, tmp_path):
    with pytest.raises(InputError, match=f"{line.partition(':')[0]} should be {cause}"):
        params_from(line, tmp_path)
