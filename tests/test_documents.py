import re
import sqlite3
import tempfile
import threading
from contextlib import closing, contextmanager
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modules.core.files import File, json_bytes
from modules.core.settings import Settings
from modules.errors import ContextError, InputError
from modules.extensions import Extension
from modules.importing.importer import Importer
from modules.importing.installation import import_installation
from modules.notebook.documents import import_document
from modules.notebook.edits import CONTEXT, Edit, find_place
from modules.notebook.options import StoryOptions
from modules.notebook.outline import outline
from modules.notebook.prompt import build_prompt
from modules.storage.database.schema import STEPS
from tests.scripted import eventually, last_prompt, scripted
from tests.servers import stored_text, workspace_for

PLACES = st.tuples(st.integers(0, 99), st.integers(0, 4))


class Desk:
    """One document, as a browser that is up to date would use it."""

    def __init__(self, workspace, kind, text):
        self.workspace, self.documents = workspace, workspace.documents
        self.id = import_document(workspace.store, kind, File("Story.txt", text.encode()))

    @property
    def state(self):
        with self.documents.holding(self.id):
            return self.documents.state(self.id)

    @property
    def text(self):
        return self.state.passage.text

    def type(self, start, end, text):
        return self.documents.edit(self.id, edit_of(self.state.editable, start, end, text))

    def ask(self, action, *arguments, **chosen):
        writing = getattr(self.workspace.continuations, action)(self.id, *arguments, Settings(**chosen))
        writing.join()
        assert writing.error is None
        return writing


@contextmanager
def desk_for(model, text="", kind="notebook", extensions=()):
    with tempfile.TemporaryDirectory() as folder, workspace_for(model, Path(folder), extensions) as workspace:
        yield Desk(workspace, kind, text)


@settings(max_examples=25)
@given(st.lists(st.tuples(PLACES, st.none() | st.text("ab\0\n🦉", min_size=1, max_size=40)), max_size=8))
def test_typing_and_generating_anywhere_keep_each_characters_origin_and_can_be_undone(steps):
    with scripted("X", "Y") as model, desk_for(model) as desk:
        history = [""]
        for (place, length), typed in steps:
            text = history[-1]
            start = place % (len(text) + 1)
            end = start if typed is None else min(start + length, len(text))
            desk.ask("generate", edit_of(text, start, end)) if typed is None else desk.type(start, end, typed)
            history.append(text[:start] + (typed or "XY") + text[end:])
            assert desk.text == history[-1]
            assert all(bool(span.reply) == (each in "XY") for span in desk.state.passage.spans for each in span.text)
        for move, texts in ((desk.documents.undo, history[-2::-1]), (desk.documents.redo, history[1:])):
            for text in texts:
                move(desk.id)
                assert desk.text == text


@given(st.text("ab \n", max_size=150), PLACES, PLACES)
def test_an_edit_from_a_stale_tab_never_takes_what_the_other_tab_typed(base, first, second):
    def edit(place, length, typed):
        start = place % (len(base) + 1)
        return edit_of(base, start, min(start + length, len(base)), typed)

    text = base
    for each in (edit(*first, "1"), edit(*second, "2")):
        start, end = find_place(each, text)
        assert text[start:end] in (each.removed, "")
        text = text[:start] + each.text + text[end:]
    assert (text.count("1"), text.count("2")) == (1, 1)


def test_a_word_that_was_rewritten_twice_keeps_both_wordings_in_its_place():
    seen = "The cat sat on the mat. It was a cold night, and nobody came."
    assert find_place(edit_of(seen, 4, 7, "cow"), seen.replace("cat", "elephant")) == (12, 12)


def test_stale_edits_find_their_places_and_count_once():
    base = "The ferry left at dawn. " + "Nobody spoke of it for years. " * 3 + "The end."
    with scripted() as model, desk_for(model, base) as desk:
        desk.type(0, 0, "Chapter one\n")
        desk.type(len(desk.text), len(desk.text), " Or not.")
        for _ in range(2):
            assert desk.documents.edit(desk.id, edit_of(base, 18, 22, "dusk", request_id="once"))
            assert desk.documents.edit(desk.id, edit_of(base, len(base), len(base), " More.", request_id="also"))
        assert desk.text == f"Chapter one\n{base.replace('dawn', 'dusk')} Or not. More."
        assert not desk.documents.edit(desk.id, edit_of(base, 18, 22, "noon"))
        assert "dusk" in desk.text and "noon" in desk.text


@pytest.mark.parametrize("action", ["generate", "weave"])
def test_a_reply_grows_on_between_what_is_typed_and_stops_if_it_is_itself_changed(action):
    gates = threading.Event(), threading.Event()
    script = "one", " ", gates[0], "two", " ", gates[1], *["more"] * 30
    with scripted(*script, delay=0.005) as model, desk_for(model, "Count: [] done") as desk:
        cursor = edit_of(desk.text, 8, 8)
        writing = getattr(desk.workspace.continuations, action)(desk.id, cursor, Settings())
        eventually(lambda: "[one ]" in desk.text)
        desk.type(0, 5, "Numbers")
        desk.type(14, 14, "…")
        desk.type(17, 21, "over")
        gates[0].set()
        eventually(lambda: desk.text == "Numbers: [one two …] over")
        threading.Timer(0.2, gates[1].set).start()
        desk.type(10, 13, "1")
        assert writing.done and writing.reply.finish_reason == "cancelled"
        assert desk.text.replace("more", "") == "Numbers: [1 two …] over"
        for message in writing.messages:
            desk.documents.go_to(desk.id, message)
            assert re.fullmatch(r"Numbers: \[one two ?(more)*…\] over", desk.text)


def test_regenerate_adds_a_version_and_keeps_later_corrections():
    with scripted(" red") as model, desk_for(model, "Teh fox is") as desk:
        first = desk.ask("generate", None).message
        model.backend.steps[:] = list(b" tan")
        second = desk.ask("regenerate").message
        assert (desk.text, last_prompt(model)) == ("Teh fox is tan", "Teh fox is")
        desk.type(0, 3, "The")
        model.backend.steps[:] = list(b" sly")
        desk.ask("regenerate")
        assert desk.text == "The fox is sly"
        rows = outline(desk.documents.revisions.all(desk.id), desk.state.head.id)
        assert [(row.text, row.depth) for row in rows] == [
            *[("Teh fox is", 0), (" red", 1), (" tan", 0), ("The", 0), (" sly", 0)]
        ]
        desk.documents.show_version(desk.id, first)
        assert desk.text == "Teh fox is red"
        desk.documents.undo(desk.id)
        desk.documents.redo(desk.id)
        assert desk.state.head.id == first != second


def test_default_replaces_or_continues_its_output_and_typing_stays_in_the_input():
    with scripted("!") as model, desk_for(model, "In", "default") as desk:
        desk.ask("generate", None)
        desk.ask("continue_reply")
        assert (desk.text, last_prompt(model)) == ("In!!", "In!")
        desk.type(2, 2, "put")
        assert (desk.state.editable, desk.text) == ("Input", "Input!!")
        desk.ask("generate", None)
        assert (desk.text, last_prompt(model)) == ("Input!", "Input")


def test_outputs_of_an_earlier_default_tab_become_versions(tmp_path):
    with closing(sqlite3.connect(tmp_path / "tokenloom.sqlite3")) as database:
        database.executescript(f"""{STEPS[0]} {STEPS[1]} PRAGMA user_version = 2;
            INSERT INTO conversations (kind, character, head, updated) VALUES ('default', '', 4, 0);
            INSERT INTO messages (conversation, parent, role, speaker, text, shown, details, created)
            SELECT 1, column1, column2, '', column3, column3, '{{}}', 0 FROM (VALUES
                (NULL, 'user', 'In'), (1, 'assistant', 'a'), (2, 'assistant', 'b'), (3, 'assistant', 'c'))""")
    with scripted() as model, workspace_for(model, tmp_path) as workspace:
        assert (stored_text(workspace, "default"), workspace.store.children(1, 1)) == ("Inc", [2, 3, 4])


@pytest.mark.parametrize("words", [["word ", "and ", "so.\n"], ["水獭", "游泳"]])
def test_a_long_story_keeps_its_memory_and_newest_text_and_seldom_moves_its_cut(smol, words):
    chosen, options = Settings(truncation_length=600, max_new_tokens=80), StoryOptions(memory="Mira rows.")
    whole, cuts = "".join(Random(1).choices(words, k=2400)), []
    for length in range(0, len(whole), len(whole) // 200):
        story = build_prompt(smol, whole[:length], options, [], chosen)
        assert story.prompt == f"Mira rows.\n\n{whole[story.cut : length]}"
        assert story.tokens == len(smol.tokenizer.encode(story.prompt)) <= 520
        assert story.tokens > 200 or not story.cut
        cuts.append(story.cut)
    assert cuts == sorted(cuts)
    assert 5 < len(set(cuts)) < len(smol.tokenizer.encode(whole)) / 100
    with pytest.raises(ContextError, match="because the memory has 601"):
        build_prompt(smol, whole, StoryOptions(memory="long " * 600), [], chosen)


def test_the_note_stands_among_the_last_lines_and_lore_comes_when_it_is_named():
    entries = [{"keys": ["mill"], "content": "The mill burned."}, {"keys": ["dragon"], "content": "It sleeps."}]
    with scripted("!") as model, desk_for(model, "One.\n\nTwo, by the mill.\nThree") as desk:
        desk.workspace.content.add("lorebook", "World", ".json", json_bytes({"entries": entries}))
        options = {"memory": "A tale.", "note": "[Be dark.]", "note_depth": 2, "lorebooks": ["World", "Lost"]}
        desk.documents.set_options(desk.id, options)
        desk.ask("generate", None)
        assert last_prompt(model) == "A tale.\n\nThe mill burned.\n\nOne.\n\n[Be dark.]\nTwo, by the mill.\nThree"
        desk.ask("generate", edit_of(desk.text, 4, 4))
        assert last_prompt(model) == "A tale.\n\n[Be dark.]\nOne."
        with pytest.raises(InputError, match="The number of continuations should be less than or equal to 8"):
            desk.documents.set_options(desk.id, {"weave_count": 99})


def test_imported_text_is_the_same_with_a_bom_or_crlf_and_other_bytes_are_refused(tmp_path):
    (notebooks := tmp_path / "old" / "logs" / "notebook").mkdir(parents=True)
    (notebooks / "Tale.txt").write_bytes("\ufeffCafé\r\n\r\nEnd\r\n".encode())
    with scripted() as model, workspace_for(model, tmp_path / "data") as workspace:
        importer = Importer(workspace.store, workspace.content)
        for is_new in (True, False):
            assert [outcome.is_new for _, outcome in import_installation(tmp_path / "old", importer)] == [is_new]
        assert stored_text(workspace) == "Café\n\nEnd\n"
        for encoding in ("utf-16-le", "latin-1"):
            with pytest.raises(InputError, match=r"Bad\.txt is not UTF-8"):
                import_document(workspace.store, "notebook", File("Bad.txt", "Café".encode(encoding)))
        assert [each.title for each in workspace.store.conversations("notebook")] == ["Tale"]


def test_a_switch_ends_a_reply_and_keeps_its_text():
    with scripted(*"x" * 500, delay=0.01) as model, desk_for(model, "Go") as desk:
        writing = desk.workspace.continuations.generate(desk.id, None, Settings())
        eventually(lambda: "xx" in desk.text)
        desk.workspace.host.switch(None)
        writing.join()
        stored = desk.workspace.last_reply(desk.id)
        assert stored.text.startswith("xx") and stored.details["unloaded"]


def edit_of(text, start, end, new="", request_id=""):
    """As the browser sends it."""
    return Edit(
        start, text[max(start - CONTEXT, 0) : start], text[start:end], text[end : end + CONTEXT], new, request_id
    )


@pytest.mark.parametrize("kind", ["notebook", "default"])
def test_continuing_regenerating_and_branching_keep_to_the_constraint(smol, kind):
    shape = {"regex": "=[0-9]{12};", "temperature": 0}
    with desk_for(smol, "Pi", kind) as desk:
        first = desk.ask("generate", None, max_new_tokens=4, **shape).message
        desk.ask("continue_reply", max_new_tokens=4, **shape)
        last = desk.ask("continue_reply", **shape).message
        assert re.fullmatch("Pi" + shape["regex"], whole := desk.text)
        for action in (("branch", last, 2, None), ("regenerate",), ("branch", first, 2, None)):
            desk.ask(*action, **shape)
            assert desk.text == whole


def test_a_constraint_goes_on_from_the_raw_text_and_refuses_a_token_that_breaks_it(smol):
    shape = {"regex": "=[0-9]{12};", "temperature": 0}
    renaming = Extension(SimpleNamespace(output_modifier=lambda text: text.replace("=", ":=").replace("3", "three")))
    with desk_for(smol, "Pi", extensions=[renaming]) as desk:
        first = desk.ask("generate", None, max_new_tokens=4, **shape)
        assert re.fullmatch(shape["regex"], first.content().text + desk.ask("continue_reply", **shape).content().text)
    with desk_for(smol, "Pi") as desk:
        reply = desk.ask("generate", None, **shape)
        rank = next(rank for rank, choice in enumerate(reply.tokens(0)[2].top) if not choice.text.isdigit())
        refused = desk.workspace.continuations.branch(desk.id, reply.message, 2, rank, Settings(**shape))
        refused.join()
        assert "does not allow that token" in refused.error
