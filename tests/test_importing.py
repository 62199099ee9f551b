import json
import math
import threading
from contextlib import closing
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modules.app.import_command import main
from modules.conversation.context.lore import recall
from modules.conversation.context.macros import Macros
from modules.core.files import File
from modules.errors import InputError
from modules.importing import transcript
from modules.importing.histories import read_history
from modules.importing.importer import Importer
from modules.importing.transcript import export_json, export_markdown
from modules.presets import load_preset
from modules.replies.receipts import Receipt, load_receipt, load_tokens, save_receipt
from modules.replies.tokens import ScoredToken, Token
from modules.storage.content import Content
from modules.storage.database import StorageError, open_store
from modules.storage.database.search import search
from modules.storage.library.card_files import load_card
from modules.storage.library.card_lore import card_lorebooks
from modules.storage.library.forms import read_form, save_form
from modules.storage.library.lorebooks import read_lorebook
from tests.cards import file, lay_out, picture, png_card, v2, world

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
    return [
        [store.message(chat, each).message.raw_text for each in store.children(chat, m.parent)]
        for m in store.branch(chat)
    ]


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
        read = read_history(each, [])
        assert read.messages[read.head].text == "kept"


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


def talk(about=None, user="Ann", text="Hi", **asked):
    header = {"user_name": user, "character_name": "Odo", "chat_metadata": about or {}}
    return [header, {"name": user, "is_user": True, "mes": text, **asked}, {"name": "Odo", "mes": "Hoo"}]


def by_title(store):
    return {chat.title: chat for chat in store.conversations("chat")}


def lore_on(content, character, text):
    books = card_lorebooks(content, load_card(content.find("character", character)), [])
    return [entry.content for entry in recall(books, [text], Macros("a", "b"), len, 999).entries]


def test_a_chat_gets_the_persona_that_its_picture_names(tmp_path, store, capsys):
    user = {
        "personas": {"a.png": "Ann", "b b.png": "Ann"},
        "persona_descriptions": {"a.png": {"description": "Tall"}, "b b.png": {"description": "Short"}},
    }
    files = {
        "settings.json": {"power_user": user},
        "chats/Odo/A.jsonl": talk({"persona": "a.png"}, text="1"),
        "chats/Odo/B.jsonl": talk({"persona": "b b.png"}, text="2"),
        "chats/Odo/C.jsonl": talk(text="3", force_avatar="User Avatars/a.png"),
        "chats/Odo/D.jsonl": talk(text="4", force_avatar="/thumbnail?type=persona&file=b%20b.png"),
        "chats/Odo/E.jsonl": talk(text="5"),
        "chats/Odo/F.jsonl": talk(user="Mine"),
    }
    lay_out(tmp_path / "data", {"personas/Ann.yaml": "description: Unrelated", "personas/Mine.yaml": "name: Mine"})
    report, content = bring(lay_out(tmp_path / "theirs", files), tmp_path, capsys)
    alone = Importer(store, content).anything(file("G.jsonl", talk({"persona": "a.png"}, text="7")))
    personas = {title: chat.options.get("persona") for title, chat in by_title(store).items()}
    described = {title: name and read_form(content, "persona", name)["description"] for title, name in personas.items()}
    assert described == {"A": "Tall", "B": "Short", "C": "Tall", "D": "Short", "E": None, "F": None, alone.name: "Tall"}
    assert "E.jsonl, but it does not say which persona named Ann" in report


def linked(name, content=None):
    book = {"name": name, "entries": [{"id": 0, "keys": ["pier"], "content": content}]} if content else None
    return png_card(chara=v2(name="Odo", description=content, extensions={"world": name}, character_book=book))


def test_cards_and_chats_get_their_own_worlds_and_not_the_users_namesakes(tmp_path, store, capsys):
    lore = {"globalSelect": ["Always"], "charLore": [{"name": "Odo", "extraBooks": ["Extra"]}]}
    files = {
        "settings.json": {"world_info_settings": {"world_info": lore}},
        "characters/Odo.png": linked("Harbour", "Stale"),
        "characters/Ida.png": linked("Lost", "Its copy"),
        "chats/Odo/A.jsonl": talk({"world_info": "Harbour"}),
        "chats/Ida/B.jsonl": talk({"world_info": "Lost"}),
    } | {f"worlds/{name}.json": world(pier=f"Their {name}") for name in ("Harbour", "Always", "Extra")}
    lay_out(tmp_path / "data", {f"lorebooks/{name}.json": world(pier="Mine") for name in ("Harbour", "Lost", "Always")})
    report, content = bring(lay_out(tmp_path / "theirs", files), tmp_path, capsys)
    assert (lore_on(content, "Odo", "pier"), lore_on(content, "Ida", "pier")) == (["Their Harbour"], ["Its copy"])
    books = {title: chat.options["lorebooks"] for title, chat in by_title(store).items()}
    assert books == {"A": ["Harbour (2)", "Extra", "Always (2)"], "B": ["Always (2)"]}
    for told in (
        "not linked to your lorebook Lost",
        "its world Lost did not come",
        "Always.json, but it is on only in",
    ):
        assert told in report


def test_a_single_card_links_only_to_the_world_that_it_has_a_copy_of(store, tmp_path):
    content = Content(lay_out(tmp_path / "data", {"lorebooks/Harbour.json": world(pier="Mine")}))

    def upload(name, data):
        return Importer(store, content).anything(file(name, data))

    stranger = upload("a.png", linked("Harbour", "A stranger's"))
    assert lore_on(content, stranger.name, "pier") == ["A stranger's"] and "not linked" in stranger.note
    assert upload("Harbour.json", world(pier="Theirs")).name == "Harbour (2)"
    for copied, lorebook in (("Theirs", "Harbour (2)"), ("Mine", "Harbour")):
        card = upload("b.png", linked("Harbour", copied))
        save_form(content, "lorebook", lorebook, {"entries": [{"keys": "pier", "content": f"New in {lorebook}"}]})
        assert lore_on(content, card.name, "pier") == [f"New in {lorebook}"]


def test_a_group_chat_keeps_its_characters_file_and_its_groups_options(tmp_path, store, capsys):
    said = {"name": "Seraphina", "mes": "Hello", "original_avatar": "default_Seraphina.png"}
    group = {"chat_id": "Now", "chat_metadata": {"note_prompt": "Rain"}, "past_metadata": {"Then": {"note_depth": 1}}}
    files = {
        "characters/default_Seraphina.png": png_card(chara=v2(name="Seraphina", description="The one")),
        "characters/Seraphina.png": png_card(chara=v2(name="Seraphina", description="A namesake")),
        "group chats/Now.jsonl": [said],
        "group chats/Then.jsonl": [said, said],
        "groups/1.json": group,
    }
    bring(lay_out(tmp_path / "theirs", files), tmp_path, capsys)
    now, then = by_title(store)["Now"], by_title(store)["Then"]
    assert now.character == then.character == "default_Seraphina"
    assert (now.options["note"], then.options["note_depth"]) == ("Rain", 1)


@pytest.mark.parametrize(
    ("switches", "called"),
    [
        ({}, ["part"]),
        ({"world_info_match_whole_words": True, "world_info_case_sensitive": True}, []),
        ({"world_info_match_whole_words": False}, ["unset", "part"]),
        ({"world_info_match_whole_words": False, "world_info_depth": 1}, []),
    ],
)
def test_imported_entries_match_as_sillytaverns_settings_say(tmp_path, capsys, switches, called):
    entries = [
        {"keys": ["ash"], "content": text, "extensions": {"match_whole_words": switch}}
        for text, switch in (("unset", None), ("part", False), ("whole", True))
    ]
    files = {
        "settings.json": {"world_info_settings": switches},
        "worlds/W.json": {"entries": entries},
        "characters/Odo.json": v2(character_book={"entries": entries}),
    }
    _, content = bring(lay_out(tmp_path / "theirs", files), tmp_path, capsys)
    embedded = card_lorebooks(content, load_card(content.find("character", "Odo")), [])[0]
    for book in (read_lorebook(File.read(content.find("lorebook", "W"))), embedded):
        assert [
            entry.content for entry in recall([book], ["I WASH.", "So"], Macros("a", "b"), len, 99).entries
        ] == called


@pytest.mark.parametrize(
    ("name", "settings"),
    [("settings.yaml", "name1: No\nuser_bio: A sailor\n"), ("settings.json", {"name1": "No", "user_bio": "A sailor"})],
)
def test_text_generation_webuis_user_is_the_persona_of_its_chats(tmp_path, store, capsys, name, settings):
    files = {
        name: settings,
        "characters/Assistant.yaml": "context: Theirs",
        "logs/chat/Assistant/Chat.json": NEW,
        "logs/instruct/Plain.json": OLD,
    }
    _, content = bring(lay_out(tmp_path / "theirs", files), tmp_path, capsys)
    chat, plain = by_title(store)["Chat"], by_title(store)["Plain"]
    assert read_form(content, "persona", chat.options["persona"]) == {"name": "No", "description": "A sailor"}
    assert (chat.character, store.branch(chat.id)[1].speaker) == ("Assistant (2)", "No")
    assert (plain.character, plain.options) == ("Assistant", {})


def test_a_novelai_preset(importer, tmp_path):
    values = {"temperature": 1.3, "tail_free_sampling": 0.9, "max_length": 150, "repetition_penalty_frequency": 0.02}
    taken = importer.anything(file("N.json", values | {"phrase_rep_pen": "light", "repetition_penalty_slope": 0}))
    expected = {"temperature": 1.3, "tfs": 0.9, "max_new_tokens": 150, "frequency_penalty": 0.02}
    assert load_preset("N", Content(tmp_path / "data")) == expected
    assert taken.note == "only its samplers are taken, without phrase_rep_pen"


@pytest.mark.parametrize("text", ["temperature=0.7\ntop_p: 0.9\n# top_k: 3", "Temperature: 0.7\n\ntop_p : 0.9,\n"])
def test_a_text_presets_lines_may_have_colons(importer, tmp_path, text):
    assert importer.anything(file("P.txt", text)).kind == "preset"
    assert load_preset("P", Content(tmp_path / "data")) == {"temperature": 0.7, "top_p": 0.9, "top_k": 50}
    assert importer.anything(file("Q.txt", "Seed: an acorn\nIt grows into")).kind == "prompt"


def test_an_exported_persona_comes_back_as_one(importer, tmp_path):
    other = Content(tmp_path / "other")
    name = save_form(other, "persona", None, {"name": "Ann", "description": "Tall"})
    assert importer.anything(File.read(other.find("persona", name))).kind == "persona"
    assert importer.anything(file("Odo.json", {"name": "Odo", "description": "An owl"})).kind == "character"


def test_what_was_deleted_here_comes_back_when_it_is_picked_and_not_with_its_folder(tmp_path, store, importer, capsys):
    files = {"characters/Odo.json": v2(name="Odo"), "chats/Odo/A.jsonl": talk(), "logs/notebook/N.txt": "Once"}
    _, content = bring(theirs := lay_out(tmp_path / "theirs", files), tmp_path, capsys)
    [chat], [notebook] = store.conversations("chat"), store.conversations("notebook")
    content.remove("character", "Odo")
    for each in (chat, notebook):
        store.set_deleted(each.id, True)
    report, _ = bring(theirs, tmp_path, capsys)
    assert report.count("has been deleted or renamed here since") == 3
    assert not (content.get("character", "Odo") or store.conversations("chat") or store.conversations("notebook"))
    assert importer.anything(File.read(theirs / "characters/Odo.json")).is_new
    back = importer.anything(File.read(theirs / "chats/Odo/A.jsonl"))
    assert (back.is_new, [each.id for each in store.conversations("chat")]) == (True, [chat.id])


LONG = [{"name": "Odo", "mes": f"Message {number}"} for number in range(20_000)]


def test_others_write_while_a_long_chat_is_imported_and_never_see_half_of_it(store, importer, tmp_path):
    importing = threading.Thread(target=importer.anything, args=[file("Long.jsonl", LONG)])
    with closing(open_store(tmp_path / "data")) as server:
        importing.start()
        counts = set()
        while importing.is_alive():
            with server.transaction():
                server.prefer("saved", True)
                [(count,)] = server.query("SELECT count(*) FROM messages")
                if count < len(LONG):
                    assert not (server.conversations("chat") or server.conversations("chat", deleted=True))
                    assert not search(server, "Message")
            counts.add(count)
            importing.join(0.01)
        assert len(counts - {0, len(LONG)}) >= 2
        [chat] = server.conversations("chat")
        assert [each.text for each in server.branch(chat.id)] == [line["mes"] for line in LONG]


def test_an_import_that_fails_midway_shows_nothing_and_can_be_repeated(store, importer):
    store.query(
        "CREATE TEMP TRIGGER full AFTER INSERT ON messages WHEN new.id = 9000 BEGIN SELECT RAISE(ABORT, 'full'); END"
    )
    with pytest.raises(StorageError, match="full"):
        importer.anything(file("Long.jsonl", LONG[:10_000]))
    assert not (store.conversations("chat") or store.conversations("chat", deleted=True))
    store.query("DROP TRIGGER full")
    assert len(store.branch(importer.anything(file("Long.jsonl", LONG[:10_000])).chat)) == 10_000


RECEIPT = Receipt("small", "abc", "float32", [1, 2], "Hi", {"seed": 2**63, "stop": ["\n"]}, [], [], (8, True), "a\r\nb")
TOKENS = [
    Token(0, 3, ScoredToken(7, "a\r\n", -0.25, "text"), [ScoredToken(8, "\\xe3", -1.5, "bytes")]),
    Token(3, 4, ScoredToken(9, "b", math.nan, "text"), [ScoredToken(0, "", -math.inf, "end")]),
]


@pytest.mark.parametrize("share", [0.25, 0], ids=["readable", "packed"])
def test_receipts_and_probabilities_go_out_and_come_back(store, tmp_path, monkeypatch, share):
    monkeypatch.setattr(transcript, "_READABLE_SHARE", share)
    chat = store.create("chat", "Odo")
    reply = store.add(chat, store.add(chat, None, "user", "Pip", "Hi"), "assistant", "Odo", RECEIPT.text)
    save_receipt(store, reply, RECEIPT, TOKENS)
    exported = export_json(store, chat)
    assert (b"-0.25" in exported) == bool(share) and json.loads(exported, parse_constant=pytest.fail)
    with closing(open_store(tmp_path / "other")) as other:
        _, copy = other.branch(Importer(other, Content(tmp_path / "other")).anything(File("x.json", exported)).chat)
        assert (copy.text, load_receipt(other, copy.id)) == (RECEIPT.text, load_receipt(store, reply))
        first, second = load_tokens(other, copy.id)
        assert first == TOKENS[0] and math.isnan(second.chosen.logprob) and math.exp(second.top[0].logprob) == 0


@pytest.mark.parametrize(
    "change",
    [{"settings": {"filters": ["x"]}}, {"prompt": {"what": 1}}, {"prompt": {"messages": 1}}, {"text": "\ud800"}],
)
def test_a_receipt_that_could_not_be_used_is_refused(store, importer, change):
    line = LINE | {"provenance": {"receipt": vars(RECEIPT) | change, "tokens": []}}
    with pytest.raises(InputError, match=r"a\.json has a mistake in messages\.0\.provenance"):
        importer.anything(file("a.json", {"format": "tokenloom-chat", "character": "a", "messages": [line]}))
