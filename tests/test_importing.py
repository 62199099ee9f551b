import json
from contextlib import closing
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modules.content import Content
from modules.errors import InputError
from modules.files import File
from modules.importing.command import main
from modules.importing.histories import read_history
from modules.importing.importer import Importer
from modules.importing.transcript import export_json, export_markdown
from modules.library.card_files import load_card
from modules.presets import load_preset
from modules.store import open_store
from tests.cards import file, lay_out, picture, png_card, v2

OLD = {
    "data": [["<|BEGIN-VISIBLE-CHAT|>", "Hoo."], ["a < b?", "Yes"]],
    "data_visible": [["", "Hoo."], ["a < b?", "Oui"]],
}
NEW = {
    "internal": [["<|BEGIN-VISIBLE-CHAT|>", "Hoo."], ["a < b?", "Second"], ["Thanks", ""]],
    "visible": [["", "Hoo."], ["a &lt; b?", '<audio src="x.wav"></audio>Second'], ["Thanks", ""]],
    "metadata": {
        "user_1": {"timestamp": "May 03, 2026 14:05", "attachments": [{"name": "n.txt", "content": "Notes"}]},
        "assistant_1": {
            "model_name": "small",
            "versions": [{"content": text} for text in ("First", "Second", "Third")],
            "current_version_index": 1,
        },
    },
}
TAVERN = [
    {"user_name": "Pip", "character_name": "Odo", "chat_metadata": {"note_prompt": "Rain", "world_info": "Town"}},
    {"name": "Odo", "is_user": False, "mes": "Hi {{user}}", "send_date": "June 19, 2023 2:20pm"},
    {"name": "Odo", "mes": "B", "swipes": ["A", "B", "C"], "swipe_id": 1, "send_date": "2024-7-12@01h31m37s"},
    {"name": "Pip", "is_user": True, "is_system": True, "mes": "Aside \ud83d", "send_date": 1720000000000},
    {"name": "Ida", "mes": "Edited", "swipes": ["Raw"], "swipe_id": 0, "extra": {"reasoning": "Hm"}},
]


@pytest.fixture
def store(tmp_path):
    with closing(open_store(tmp_path / "data")) as store:
        yield store


@pytest.fixture
def importer(store, tmp_path):
    return Importer(store, Content(tmp_path / "data"))


def versions(store, chat):
    return [[store.message(chat, each).text for each in store.children(chat, m.parent)] for m in store.branch(chat)]


def test_an_april_history(store, importer):
    chat = importer.anything(file("Owl_persistent.json", OLD)).chat
    said = [(each.speaker, each.text, each.shown) for each in store.branch(chat)]
    assert said == [("Owl", "Hoo.", "Hoo."), ("You", "a < b?", "a < b?"), ("Owl", "Yes", "Oui")]


def test_a_later_history_keeps_its_versions_as_branches(store, tmp_path):
    chat = Importer(store, Content(tmp_path), "Tutor").anything(file("20260503-14-05-00.json", NEW)).chat
    assert store.conversation(chat).character == "Tutor"
    _, asked, reply, _ = branch = store.branch(chat)
    assert [each.shown for each in branch] == ["Hoo.", "a < b?", "Second", "Thanks"]
    assert versions(store, chat)[2] == ["First", "Second", "Third"]
    assert (asked.attachments, reply.details) == ([("n.txt", "Notes")], {"model": "small"})
    assert store.conversation(chat).updated == asked.created == datetime(2026, 5, 3, 14, 5).timestamp()


def test_a_sillytavern_chat(store, importer):
    chat = importer.anything(file("Odo - 2024-7-12@01h31m37s.jsonl", TAVERN)).chat
    branch = store.branch(chat)
    assert versions(store, chat) == [
        ["Hi Pip"],
        ["A", "B", "C"],
        ["Aside ?"],
        ["Raw", "<think>\nHm\n</think>\n\nEdited"],
    ]
    assert [(each.speaker, each.hidden) for each in branch] == [("Odo", 0), ("Odo", 0), ("Pip", 1), ("Ida", 0)]
    dates = [datetime(2023, 6, 19, 14, 20).timestamp(), datetime(2024, 7, 12, 1, 31, 37).timestamp(), 1720000000]
    assert ([each.created for each in branch[:3]], branch[1].text) == (dates, "B")
    assert store.conversation(chat).options == {"user": "Pip", "note": "Rain", "lorebooks": ["Town"]}


def test_a_chat_as_people_save_it_is_the_same_chat_and_a_cut_line_costs_only_itself(importer):
    clean = file("a.jsonl", TAVERN)
    first = importer.anything(clean)
    saved = importer.anything(
        File("B.JSONL", b"\xef\xbb\xbf" + clean.data.replace(b"\n", b"\r\n\r\n") + b'\n{"mes": "cu')
    )
    assert (saved.chat, saved.is_new, saved.note) == (first.chat, False, "line 10 is not JSON, and is left out")


@pytest.mark.parametrize(
    ("options", "line"),
    [({"note": "Snow"}, {}), ({}, {"hidden": True}), ({}, {"attachments": [["a.txt", "Mine"]]}), ({}, {"shown": "c"})],
)
def test_a_chat_that_differs_in_more_than_its_title_is_not_taken_for_a_known_one(importer, options, line):
    chat = {"format": "tokenloom-chat", "character": "a", "messages": [LINE]}
    assert importer.anything(file("a.json", chat)).is_new
    assert not importer.anything(file("a.json", chat | {"title": "Renamed", "pinned": True})).is_new
    assert importer.anything(file("a.json", chat | {"options": options, "messages": [LINE | line]})).is_new


def test_an_export_comes_back_whole(store, importer, tmp_path):
    chat = importer.anything(file("Ours.jsonl", TAVERN)).chat
    store.set_pinned(chat, True)
    with closing(open_store(tmp_path / "other")) as other:
        copy = Importer(other, Content(tmp_path / "other")).anything(File("x.json", export_json(store, chat))).chat
        assert export_json(other, copy) == export_json(store, chat)
        assert versions(other, copy) == versions(store, chat)
    expected = "# Ours|## Odo|Hi Pip|## Odo|B|## Pip (hidden from the model)|Aside ?|## Ida|> Hm|Edited\n"
    assert export_markdown(store, chat).decode() == expected.replace("|", "\n\n")


LINE = {"role": "user", "speaker": "a", "text": "b"}


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.json", {"internal": [["a", "b"], ["c"]]}, "row 2 should be"),
        ("a.json", {"internal": []}, "no messages"),
        ("a.json", json.dumps(NEW)[:50], "not valid JSON on line 1"),
        ("a.jsonl", "hello", "line 1 is not JSON"),
        ("a.json", {"format": "tokenloom-chat", "character": "a", "messages": [LINE | {"parent": 0}]}, "not before it"),
        ("a.json", {"format": "tokenloom-chat", "character": "a", "version": 2}, "mistake in version"),
        ("a.json", {"what": 1}, "is not a character, chat"),
        ("a.exe", "", "is not a character, chat"),
        ("a.jinja", "{% for %}", "mistake on line 1"),
        ("a.jinja", "{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_broken_file_is_named_with_its_cause_and_adds_nothing(store, importer, name, data, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        importer.anything(file(name, data))
    assert not store.conversations("chat")


KEYS = """mes name is_user swipes swipe_id swipe_info extra send_date chat_metadata note_depth user_0 assistant_0
versions content current_version_index attachments timestamp""".split()  # noqa: SIM905
ANY = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 10**15) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4),
    max_leaves=8,
)


@settings(max_examples=100)
@given(ANY, ANY, st.dictionaries(st.sampled_from(KEYS), ANY, max_size=4))
def test_whatever_stands_around_a_message_it_comes_across(header, visible, extra):
    rows = {"internal": [["", "kept"]], "visible": visible, "metadata": {"assistant_0": extra}}
    for each in (file("a.json", rows), file("a.jsonl", [header, extra | {"mes": "kept"}])):
        transcript = read_history(each, [])
        assert transcript.messages[transcript.head].text == "kept"


def test_an_april_preset(tmp_path):
    text = "\ufeffdo_sample=True,\r\n\r\nTemperature = 0.7\r\ntokens=200\r\nearly_stopping=False\r\nA remark\r\n"
    content = Content(lay_out(tmp_path, {"presets/Old.txt": text, "presets/Sum.txt": "temperature=1+1"}))
    assert load_preset("Old", content) == {"do_sample": True, "temperature": 0.7, "top_k": 50, "early_stopping": False}
    with pytest.raises(InputError, match="temperature should be a valid number"):
        load_preset("Sum", content)


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def bring(source, tmp_path, capsys):
    """Twice, to check that the second run adds nothing and that neither changes the source."""
    before, arguments = snapshot(source), [str(source), "--user-data-dir", str(tmp_path / "data")]
    main(arguments)
    report, files = capsys.readouterr().out, snapshot(tmp_path / "data").keys()
    main(arguments)
    assert "Added nothing" in capsys.readouterr().out
    assert (snapshot(source), snapshot(tmp_path / "data").keys()) == (before, files)
    return report, Content(tmp_path / "data")


@pytest.mark.parametrize("inside", ["", "user_data"])
def test_a_whole_text_generation_webui(tmp_path, store, capsys, inside):
    files = {
        "characters/Assistant.yaml": "name: AI\ncontext: Theirs",
        "characters/Assistant.jpg": picture(form="JPEG"),
        "characters/Owl.yaml": "context: An owl",
        "characters/Owl.png": picture()[:40],
        "characters/Broken.yaml": "a: [",
        "characters/instruction-following/Early.yaml": "name: 'A:'\nyour_name: 'Q:'",
        "presets/Old.txt": "top_p=0.5",
        "presets/New.yaml": "repetition_penalty: 1.1\nzzz: 1",
        "presets/Contrastive.yaml": "penalty_alpha: 0.3",
        "prompts/Story.txt": "Once\n",
        "logs/Owl_persistent.json": OLD,
        "logs/chat/Assistant/20260503-14-05-00.json": NEW,
        "logs/instruct/cut\x1b[2J.json": "{",
        "models/big.gguf": "",
        "loras/tone/adapter_config.json": "{}",
    }
    lay_out(tmp_path / "theirs" / inside, files)
    report, content = bring(tmp_path / "theirs", tmp_path, capsys)
    assert "Added 2 characters, 2 chats, 2 presets, 1 prompt, 1 template" in report
    for told in (
        "Broken.yaml has a mistake",
        "penalty_alpha is not supported",
        "left out: zzz",
        "Owl.png cannot be read",
        "cut?[2J",
        "--model-dir",
        "--lora-dir",
    ):
        assert told in report
    assert {chat.character for chat in store.conversations("chat")} == {"Owl", "Assistant (2)"}
    assert load_card(content.find("character", "Assistant (2)")).picture
    assert load_preset("New", content) == {"repetition_penalty": 1.1, "repetition_penalty_range": 1024}


@pytest.mark.parametrize("inside", ["public", "data/default-user"])
def test_a_whole_sillytavern(tmp_path, store, capsys, inside):
    personas = {"personas": {"a.png": "Pip"}, "persona_descriptions": {"a.png": {"description": "A mouse"}}}
    files = {
        "characters/default_Odo.png": png_card(chara=v2(name="Odo", description="Shy")),
        "characters/Plain.png": picture(),
        "chats/default_Odo/Odo - 2024-7-12@01h31m37s.jsonl": TAVERN,
        "worlds/Town.json": {"entries": {"0": {"key": ["a"], "content": "b"}}},
        "TextGen Settings/Warm.json": {"temp": 1.2, "rep_pen": 1.1, "top_k": -1, "logit_bias": [], "streaming": True},
        "sysprompt/Brief.json": {"name": "Brief", "content": "Be brief."},
        "instruct/Tags.json": {"input_sequence": "<u>", "output_sequence": "<b>"},
        "settings.json": {"power_user": personas},
        "secrets.json": "not ours to read",
    }
    lay_out(tmp_path / "theirs" / inside, files)
    report, content = bring(tmp_path / "theirs", tmp_path, capsys)
    assert "Added 1 character, 1 chat, 1 lorebook, 1 persona, 1 preset, 1 prompt, 1 template" in report
    assert "Plain.png holds no character card" in report
    [chat] = store.conversations("chat")
    assert (chat.character, chat.options["persona"], chat.options["lorebooks"]) == ("default_Odo", "Pip", ["Town"])
    assert load_preset("Warm", content) == {"temperature": 1.2, "repetition_penalty": 1.1, "top_k": 0}


def test_what_was_edited_here_is_not_brought_again(importer, tmp_path):
    assert importer.anything(original := file("Odo.json", v2(description="Shy"))).is_new
    (tmp_path / "data" / "characters" / "Odo.json").write_text(json.dumps(v2(description="Bold")))
    assert not importer.anything(original).is_new
    assert importer.anything(file("Odo.json", v2(description="Another"))).name == "Odo (2)"


def test_the_command_refuses_a_folder_that_it_cannot_use(tmp_path):
    lay_out(tmp_path, {"theirs/characters/a.yaml": "", "empty/a": ""})
    for folder, data, cause in [
        ("none", "d", "not a folder"),
        ("empty", "d", "no characters"),
        ("theirs", "theirs/d", "inside"),
    ]:
        with pytest.raises(InputError, match=cause):
            main([str(tmp_path / folder), "--user-data-dir", str(tmp_path / data)])
        assert not (tmp_path / data).exists()


def test_a_downloaded_card_goes_by_its_characters_name_and_so_its_chat_finds_it(store, importer):
    assert importer.anything(file("main_odo_spec_v2.json", v2(name="Odo / Keeper"))).name == "Odo Keeper"
    chat = importer.anything(File("talk.jsonl", b'{"character_name": "Odo / Keeper"}\n{"mes": "Yes?"}')).chat
    assert store.conversation(chat).character == "Odo Keeper"
