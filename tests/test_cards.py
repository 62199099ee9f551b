import json
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from io import BytesIO

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from modules.conversation.context.characters import card_macros, card_notes, resolve_character
from modules.conversation.context.lore import recall
from modules.conversation.context.macros import Macros
from modules.errors import InputError
from modules.storage.content import Content
from modules.storage.library import png
from modules.storage.library.card_files import load_card, read_card, write_card
from modules.storage.library.card_lore import card_lorebooks
from modules.storage.library.comma_lists import join_list, split_list
from modules.storage.library.forms import read_form, replaced_entries, save_form, set_picture
from modules.storage.library.lorebooks import parse_lorebook
from modules.storage.library.merging import ConflictError
from tests.cards import context_of, file, lay_out, load_character, picture, png_card, v2, v3, world, zipped

RICH = v3(
    name="Odo",
    description="A lamplighter. 🦉 \ud83d",
    first_mes="Hi",
    group_only_greetings=[],
    extensions={"other_tool": {"n": [1, None]}},
    unheard_of={"kept": True},
    character_book={"entries": [{"keys": ["lamp"], "content": "Brass.", "enabled": True, "theirs": 1}], "more": 2},
) | {"name": "Odo", "talkativeness": "0.5"}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["entries", "keys", "a"]), inner),
    max_leaves=6,
)


def met(name, data, user="Pip"):
    card = read_card(file(name, data))
    return resolve_character(card, card_macros(card, user))


def test_a_card_with_an_empty_name_and_null_fields_takes_its_files_name():
    odo = met("Odo.json", v2(name="", first_mes="Hi {{user}}", scenario=None, extensions={"n": ""}))
    assert (odo.name, odo.greeting, context_of(odo)) == ("Odo", "Hi Pip", "")


FLAT = {"name": "Odo", "description": "{{char}} helps <USER>.", "first_mes": "Hi", "scenario": "Dusk"}


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.json", FLAT),
        ("a.JSON", b"\xef\xbb\xbf" + json.dumps(v2(**FLAT), indent=1).replace("\n", "\r\n").encode()),
        ("a.png", png_card(chara=FLAT)),
        ("a.png", png_card(Chara=v2(**FLAT))),
        ("a.png", png_card(ccv3=v3(**FLAT))),
        ("a.png", png_card(ccv3=v3(**FLAT), chara=v2(name="Older"))),
        ("a.charx", zipped({"card.json": json.dumps(v3(**FLAT | {"name": "Odo the Third", "nickname": "Odo"}))})),
        ("a.yaml", "name: Odo\ngreeting: Hi\ncontext: |\n  <bot> helps {{User}}.\n\n  Scenario: Dusk"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 9 else "",
)
def test_every_form_of_a_card_gives_the_same_character(name, data):
    odo = met(name, data)
    assert (odo.name, odo.greeting, context_of(odo)) == ("Odo", "Hi", "Odo helps Pip.\n\nScenario: Dusk")


def test_a_pygmalion_character():
    fields = {"char_name": "Odo", "char_persona": "Shy", "char_greeting": "Oh", "world_scenario": "Dusk"}
    odo = met("a.json", fields | {"example_dialogue": "<START>\n{{char}}: Hm."})
    assert (odo.greeting, context_of(odo)) == ("Oh", "Odo's Persona: Shy\n\nScenario: Dusk\n\nOdo: Hm.")


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.png", picture(), "holds no character card"),
        ("a.png", picture(form="WEBP"), "it is not a PNG"),
        ("a.png", png_card(chara=FLAT)[:-40], "cut short"),
        ("a.png", png_card(chara=[1]), "The card in a.png should hold"),
        ("a.json", '{"name": "x",}', "line 1"),
        ("a.json", {"spec": "chara_card_v2", "data": "x"}, "without its `data`"),
        ("a.json", "[" * 100_000, "cannot be read"),
        ("a.yaml", "context: &a [x]\n" + "".join(f"k{n}: [*a, *a]\n" for n in range(9)), "aliases"),
        ("a.yaml", "", "is empty"),
        ("a.charx", b"PK", "damaged archive"),
        ("a.charx", zipped({"other": ""}), "no card.json"),
        ("a.charx", zipped({str(number): "" for number in range(10_001)}), "more than 10,000 files"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_broken_card_is_named_with_its_cause(name, data, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        read_card(file(name, data))
    assert name in str(refusal.value)


def test_an_archive_that_unpacks_past_the_limit_is_refused_unread():
    data = bytearray(zipped({"card.json": "{}"}))
    size_in_directory = data.index(b"PK\x01\x02") + 24
    data[size_in_directory : size_in_directory + 4] = (2**31).to_bytes(4, "little")
    with pytest.raises(InputError, match="limit of 256 MB"):
        read_card(file("a.charx", bytes(data)))


@settings(max_examples=100)
@given(st.dictionaries(st.sampled_from([*RICH["data"], "alternate_greetings", "tags", "nickname", "assets"]), JSON))
def test_a_card_with_any_types_is_read_or_refused_and_then_exports_whole(data):
    try:
        card = read_card(file("a.json", v3(**data)))
    except InputError as error:
        assert "should be text" in str(error)
        return
    assert resolve_character(card, card_macros(card, "")).name
    recall([parse_lorebook(card.data.get("character_book"), "a")], ["text"], Macros("a", "b"), len, 99)
    assert read_card(file("a.charx", write_card(card, ".charx"))).data.items() >= card.data.items()


@pytest.mark.parametrize("suffix", [".json", ".png", ".charx"])
def test_an_exported_card_loses_nothing(suffix):
    assert read_card(file(f"b{suffix}", write_card(read_card(file("a.json", RICH)), suffix))).document == RICH


def test_a_picture_goes_with_its_card_through_every_container():
    card = replace(read_card(file("a.json", RICH)), picture=picture("blue", "JPEG"))
    for suffix in (".png", ".charx", ".png"):
        card = read_card(file(f"a{suffix}", exported := write_card(card, suffix)))
        assert Image.open(BytesIO(card.picture)).getpixel((0, 0))[2] > 250
    assert {"chara", "ccv3"} <= Image.open(BytesIO(exported)).info.keys()


def test_an_edit_changes_its_fields_and_keeps_the_rest(tmp_path):
    content = Content(lay_out(tmp_path, {"characters/Odo.charx": zipped({"card.json": json.dumps(RICH), "a/b": "x"})}))
    entries = [{"index": 0, "content": "Tin.", "position": "0"}, {"keys": "wick, oil", "content": "New."}]
    save_form(content, "character", "odo", {"name": "Oda", "alternate_greetings": ["Ho", ""], "entries": entries})
    set_picture(content, "Odo", picture(form="JPEG"))
    card = load_card(path := content.find("character", "Odo"))
    assert (card.document["name"], card.text("name"), card.data["alternate_greetings"]) == ("Oda", "Oda", ["Ho"])
    assert all(card.data[key] == RICH["data"][key] for key in ("description", "extensions", "unheard_of"))
    assert (card.data["character_book"]["more"], card.data["character_book"]["entries"][0]["theirs"]) == (2, 1)
    read = read_form(content, "character", "Odo")
    assert [(each["keys"], each["position"]) for each in read["entries"]] == [(["lamp"], 0), (["wick", "oil"], 1)]
    assert read["has_picture"] and zipfile.ZipFile(path).read("a/b") == b"x"


def test_a_replaced_or_deleted_file_waits_in_the_trash(tmp_path):
    files = {"characters/Odo.yaml": "# mine\ncontext: Old", "characters/Odo.jpg": picture(form="JPEG")}
    content = Content(lay_out(tmp_path, files))
    save_form(content, "character", "Odo", {"description": "New"})
    assert [path.read_text() for path in tmp_path.glob("trash/**/*.yaml")] == [files["characters/Odo.yaml"]]
    trash_id = content.remove("character", "Odo")
    assert "Odo" not in content.listing("character")
    content.restore("character", trash_id)
    assert context_of(load_character("Odo", content)) == "New" and load_card(content.find("character", "Odo")).picture
    with pytest.raises(InputError, match="comes with Tokenloom"):
        content.remove("character", "Tutor")


@pytest.mark.parametrize("kind", ["character", "lorebook", "persona", "prompt", "template"])
def test_no_name_leaves_its_folder(tmp_path, kind):
    markers = {f"marker{suffix}": "{}" for suffix in (".json", ".yaml", ".txt", ".jinja")}
    content = Content(lay_out(tmp_path, markers) / "data")
    for name in ("../../marker", "..\\..\\marker", str(tmp_path / "marker"), "..", "CON", "a\0b", "é" * 300):
        for attempt, more in ((read_form, ()), (save_form, ({"text": "x"},)), (Content.remove, ())):
            with pytest.raises(InputError, match=f"no {kind} named"):
                attempt(content, kind, name, *more)
        saved = save_form(content, kind, None, {"name": name, "text": "{{ messages[0].content }}"})
        assert content.find(kind, saved).parent == content.data_dir / f"{kind}s"
    assert {path.name: path.read_text() for path in tmp_path.iterdir() if path.is_file()} == markers


@pytest.mark.parametrize(
    ("text", "filled"),
    [
        ("{{Char}} <BOT> <char> {{USER}} <user>", "Odo Odo Odo {{char}} {{char}}"),
        ("a{{// note}}{{comment: x}}{{hidden_key:y}}b", "ab"),
        ("{{reverse:{{char}}!}} {{roll:d1}} {{roll:3d1+2}} {{roll:1}}", "!odO 1 5 1"),
        (r"{{random:a\,b}} {{pick::{{char}}}}", "a,b Odo"),
        ("{{unknown}} {{roll:x}} {{original}} {{", "{{unknown}} {{roll:x}} mine {{"),
    ],
)
def test_macros(text, filled):
    assert Macros("Odo", "{{char}}").fill(text, "mine") == filled


def test_a_pick_is_stable_in_a_chat_and_a_random_one_is_not():
    def drawn(macro, **varying):
        [(name, values)] = varying.items()
        return {Macros("a", "b", **{name: value}).fill("{{" + macro + ":x, y}}") for value in values}

    assert len(drawn("pick", turn=range(20))) == 1
    assert drawn("pick", chat=range(20)) == drawn("random", turn=range(20)) == {"x", "y"}


def recalled(entries, *texts, budget=999, **book):
    entries = [{"content": str(index)} | entry for index, entry in enumerate(entries)]
    book = parse_lorebook(book | {"entries": entries}, "book")
    return [entry.content for entry in recall([book], texts, Macros("Odo", "Pip"), len, budget).entries]


TAVERN = {"use_regex": True, "extensions": {"selectiveLogic": 0}}


@pytest.mark.parametrize(
    ("entry", "is_called"),
    [
        ({"keys": ["LAMP"]}, True),
        ({"keys": ["LAMP"], "case_sensitive": True}, False),
        ({"keys": ["lamp"], "enabled": False}, False),
        ({"key": ["lamp"], "disable": True}, False),
        ({"keys": ["", " "]}, False),
        ({"keys": ["{{char}}"], "insertion_order": "", "position": None}, True),
        ({"constant": True, **TAVERN}, True),
        ({"keys": ["lamp"], "selective": True, "secondary_keys": ["oil"], **TAVERN}, False),
        ({"keys": ["lamp"], "selective": True, "secondary_keys": ["oil", "lit"]}, True),
        ({"keys": ["lamp"], "selective": True, "secondary_keys": []}, True),
        ({"key": ["lamp"], "selective": True, "keysecondary": ["lit"], "selectiveLogic": 2}, False),
        ({"key": ["lamp"], "selective": True, "keysecondary": ["lit", "oil"], "selectiveLogic": 3}, False),
        ({"key": ["amp"], "matchWholeWords": True}, False),
        ({"key": ["amp"], "matchWholeWords": None}, True),
        ({"key": ["the lam"], "matchWholeWords": True}, True),
        ({"keys": ["l.mp"], "use_regex": True}, True),
        ({"keys": ["l.mp"], **TAVERN}, False),
        ({"keys": ["/L[aeiou]MP/i"]}, True),
        ({"keys": ["/(/"]}, False),
        ({"key": ["lamp"], "probability": 0}, False),
    ],
)
def test_when_an_entry_is_called(entry, is_called):
    assert recalled([entry], "Odo lit the lamp.") == ["0"] * is_called


def test_a_books_depth_order_recursion_and_budget():
    entries = [{"keys": ["lamp"], "content": "@@depth 2\nIt burns oil."}, {"keys": ["oil"], "insertion_order": 1}]
    assert recalled(entries, "lamp", "a", scan_depth=1) == []
    assert recalled(entries, "lamp", "a", scan_depth=2) == ["It burns oil."]
    assert recalled(entries, "lamp", recursive_scanning=True) == ["1", "It burns oil."]
    ranked = [{"keys": ["a"], "priority": priority} for priority in (2, 1, 3)]
    assert recalled(ranked, "a", token_budget=2) == recalled(ranked, "a", budget=2) == ["0", "2"]


def test_a_key_that_would_never_finish_is_named(monkeypatch):
    monkeypatch.setattr("modules.conversation.context.lore.LORE_SECONDS", 0)
    with pytest.raises(InputError, match="takes too long"):
        recalled([{"keys": [r"/(a|aa)+\1b$/"]}], "a" * 200 + "bc")


def test_a_world_file_stays_one_when_it_is_edited(tmp_path):
    world = {"entries": {"7": {"uid": 7, "key": ["a"], "content": "A", "sticky": 3, "disable": False}}}
    content = Content(lay_out(tmp_path, {"lorebooks/W.json": world}))
    save_form(content, "lorebook", "W", {"entries": [{"index": 0, "keys": "b, c", "enabled": False}]})
    entry = json.loads(content.find("lorebook", "W").read_text())["entries"]["0"]
    assert entry == {"uid": 0, "key": ["b", "c"], "content": "A", "sticky": 3, "disable": True}


def lore_of(content, name, *chosen):
    warnings = []
    books = card_lorebooks(content, load_card(content.find("character", name)), warnings, chosen)
    return [entry.content for book in books for entry in book.entries] + warnings


PIER, GULL = {"keys": ["pier"], "content": "Old pier."}, {"keys": ["gull"], "content": "Old gull."}
TAVERN_COPY = {"name": "Harbour", "entries": [PIER | {"id": 0}, GULL | {"id": 1}]}


@pytest.mark.parametrize(
    ("book", "own"),
    [
        (None, []),
        (TAVERN_COPY, []),
        ({"entries": [PIER]}, []),
        ({"name": "Harbour", "entries": [PIER | {"id": 0}, GULL]}, ["Old gull."]),
        ({"name": "Birds", "entries": [GULL | {"id": 0}]}, ["Old gull."]),
    ],
)
def test_a_linked_world_replaces_its_copy_in_a_card_and_joins_the_cards_own_entries(tmp_path, book, own):
    card = v2(name="Odo", extensions={"world": "Harbour"}, character_book=book)
    content = Content(lay_out(tmp_path, {"characters/Odo.json": card, "lorebooks/Harbour.json": world(pier="New.")}))
    assert lore_of(content, "Odo") == lore_of(content, "Odo", "harbour") == [*own, "New."]
    kept = [{"index": index} for index in range(len(book["entries"]) if book else 0)]
    save_form(content, "character", "Odo", {"entries": [*kept, {"keys": ["pier"], "content": "Mine."}]})
    assert lore_of(content, "Odo") == [*own, "Mine.", "New."]


def test_a_cards_copy_stands_in_for_a_world_that_is_gone_or_broken(tmp_path):
    card = v2(name="Odo", extensions={"world": "Harbour"}, character_book=TAVERN_COPY)
    content = Content(lay_out(tmp_path, {"characters/Odo.json": card}))
    assert lore_of(content, "Odo") == ["Old pier.", "Old gull."]
    lay_out(tmp_path, {"lorebooks/Harbour.json": "{"})
    *entries, warning = lore_of(content, "Odo")
    assert entries == ["Old pier.", "Old gull."] and "Harbour.json is not valid JSON" in warning


@pytest.mark.parametrize(("given", "depth"), [(0, 0), ("2", 2), (2.0, 2), (None, 4), (-1, 4), ("9" * 5000, 4)])
def test_a_cards_notes_come_with_their_depths(given, depth):
    note = {"depth_prompt": {"prompt": "{{char}} is shy.", "depth": given}}
    card = read_card(file("a.json", v2(name="Odo", post_history_instructions="Be brief.", extensions=note)))
    assert card_notes(card, Macros("Odo", "Pip")) == [(depth, "Odo is shy."), (0, "Be brief.")]
    assert card_notes(read_card(file("a.json", v2(name="Odo"))), Macros("Odo", "Pip")) == []


@pytest.mark.parametrize(
    ("key", "text", "is_called"),
    [
        ("ash", "I wash.", False),
        ("ash", "(Ash's)", True),
        ("caf", "café", False),
        ("灯塔", "我们去灯塔吧", True),
        ("Odo", "我们找Odo吧", True),
        ("タワー", "あのタワーへ", True),
        ("등대", "등대에 가자", True),
        ("灯塔", "A灯塔B", True),
    ],
)
def test_a_whole_word_ends_where_its_script_lets_it(key, text, is_called):
    assert bool(recalled([{"key": [key], "matchWholeWords": True}], text)) == is_called


@pytest.mark.parametrize("kind", ["character", "lorebook"])
def test_a_new_entry_matches_whole_words_and_a_stored_one_as_it_did(tmp_path, kind):
    old = v2(character_book={"entries": [{"keys": ["ash"]}]}) if kind == "character" else world(ash="Old")
    content = Content(lay_out(tmp_path, {f"{kind}s/W.json": old}))

    def switches(*edits):
        save_form(content, kind, "W", {"entries": list(edits)})
        return [entry["whole_words"] for entry in read_form(content, kind, "W")["entries"]]

    assert switches({"index": 0, "content": "Edited"}, {"keys": "oil"}) == [False, True]
    assert switches({"index": 0, "whole_words": True}, {"index": 1, "whole_words": False}) == [True, False]
    assert ("matchWholeWords" if kind == "lorebook" else "match_whole_words") in content.find(kind, "W").read_text()


def test_typed_keys_keep_the_commas_of_a_pattern_or_a_quoted_name():
    typed = r' lamp,/a{1,2}/i , "Smith, John", /help, /a\/b,c/, 5" nail,,'
    assert split_list(typed) == ["lamp", "/a{1,2}/i", "Smith, John", "/help", r"/a\/b,c/", '5" nail']


@given(st.lists(st.text('ai/\\", ', min_size=1, max_size=6).map(str.strip).filter(bool), max_size=4))
def test_any_keys_come_back_from_the_line_that_shows_them(keys):
    assert split_list(join_list(keys)) == keys


def test_the_editor_shows_and_changes_a_cards_link(tmp_path):
    card = v2(name="Odo", extensions={"world": "Harbour", "fav": True}, character_book=TAVERN_COPY)
    content = Content(lay_out(tmp_path, {"characters/Odo.json": card, "lorebooks/Harbour.json": world(pier="New.")}))
    assert (read_form(content, "character", "Odo")["world"], replaced_entries(content, "Odo")) == ("Harbour", [0, 1])
    save_form(content, "character", "Odo", {"world": ""})
    assert (lore_of(content, "Odo"), replaced_entries(content, "Odo")) == (["Old pier.", "Old gull."], [])
    assert load_card(content.find("character", "Odo")).extensions["fav"]


def test_a_new_picture_keeps_a_cards_assets(tmp_path):
    smile = {"type": "emotion", "uri": "__asset:1", "name": "smile", "ext": "png"}
    icon = {"type": "icon", "uri": "embeded://assets/icon/images/main.png", "name": "night", "ext": "png"}
    files = {
        "characters/Odo.png": png_card(ccv3=v3(name="Odo", assets=[smile]), **{"chara-ext-asset_:1": "mine"}),
        "characters/Ida.charx": zipped({"card.json": json.dumps(v3(assets=[icon])), icon["uri"][10:]: picture()}),
    }
    content = Content(lay_out(tmp_path, files))
    for name in ("Odo", "Ida", "Ida"):
        set_picture(content, name, png_card(chara=FLAT, **{"chara-ext-asset_:1": "another card's"}))
    odo, ida = (load_card(content.find("character", name)) for name in ("Odo", "Ida"))
    assert odo.data["assets"] == [smile]
    assert (
        png.read_texts(odo.picture)["chara-ext-asset_:1"]
        == png.read_texts(files["characters/Odo.png"])["chara-ext-asset_:1"]
    )
    assert (ida.data["assets"][1:], ida.assets[icon["uri"][10:]]) == ([icon], picture())


@pytest.fixture(params=["character", "lorebook"])
def two_tabs(request, tmp_path):
    """Saves from editors that all opened the entries A, B and C. Each returns what the file then holds."""
    kind, content = request.param, Content(tmp_path)
    save_form(content, kind, None, {"name": "W", "entries": [{"keys": key, "content": key} for key in "ABC"]})
    seen = json.loads(json.dumps(read_form(content, kind, "W")))

    def save(*edits, insist=False):
        entries = [{"index": edit} if isinstance(edit, int) else edit for edit in edits]
        save_form(content, kind, "W", {"entries": entries}, seen, insist)
        return [entry["content"] for entry in read_form(content, kind, "W")["entries"]]

    return save


def test_two_tabs_keep_each_others_entries(two_tabs):
    assert two_tabs(1, 2, {"content": "First"}) == ["B", "C", "First"]
    second = 0, {"index": 1, "content": "B2"}, {"keys": "a, b", "content": "Second", "depth": "2"}
    assert two_tabs(*second) == ["B2", "First", "Second"]
    assert two_tabs(*second) == ["B2", "First", "Second"]  # as when its answer was lost


def test_an_entry_that_two_tabs_changed_is_asked_about_and_then_kept_twice(two_tabs):
    two_tabs({"index": 0, "content": "First"}, 1, 2)
    with pytest.raises(ConflictError, match="“A” was changed or removed elsewhere"):
        two_tabs({"index": 0, "content": "Second"}, 1, 2)
    assert two_tabs({"index": 0, "content": "Second"}, 1, 2, insist=True) == ["First", "B", "C", "Second"]


def test_saves_at_the_same_moment_all_count(two_tabs):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda text: two_tabs(0, 1, 2, {"content": text}), "12345678"))
    assert sorted(two_tabs(0, 1, 2)) == list("12345678ABC")


@pytest.mark.parametrize(
    ("kind", "field"),
    [("character", "description"), ("persona", "description"), ("prompt", "text"), ("template", "text")],
)
def test_a_stale_tab_asks_before_it_undoes_a_save_or_a_deletion(tmp_path, kind, field):
    content = Content(tmp_path)
    old, first, second = ({field: word + "{{ messages[0].content }}"} for word in ("Old", "First", "Second"))
    assert [save_form(content, kind, None, {"name": "W"} | old) for _ in range(2)] == ["W", "W"]
    for _ in range(2):
        save_form(content, kind, "W", first, old)
    with pytest.raises(ConflictError, match="also changed elsewhere"):
        save_form(content, kind, "W", second, old)
    assert read_form(content, kind, "W")[field] == first[field]
    content.remove(kind, "W")
    with pytest.raises(ConflictError, match="W was deleted elsewhere"):
        save_form(content, kind, "W", second, old)
    save_form(content, kind, "W", second, old, insist=True)
    assert read_form(content, kind, "W")[field] == second[field]
