import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modules.settings import Settings
from modules.store import StorageError, Store
from tests.scripted import scripted
from tests.servers import workspace_for


def stored_texts(folder):
    with closing(sqlite3.connect(folder / "tokenloom.sqlite3")) as database:
        return [text for (text,) in database.execute("SELECT shown FROM messages ORDER BY id")]


@settings(max_examples=40)
@given(st.lists(st.tuples(st.text("ab\0\n", max_size=4), st.booleans())), st.sampled_from(["notebook", "default"]))
def test_a_document_always_reads_back_as_it_was_saved(edits, kind):
    with tempfile.TemporaryDirectory() as folder, scripted("a") as model, workspace_for(model, Path(folder)) as space:
        document, draft = getattr(space, kind), None
        for text, generate in edits:
            draft = document.save(text, draft)
            assert document.view().text == text
            if generate:
                document.generate(text, Settings()).join()
                assert document.view()[:2] == ((text + "a", "") if kind == "notebook" else (text, "a"))


def test_autosaves_replace_their_own_draft_and_nothing_else(tmp_path):
    with scripted(" grew") as model, workspace_for(model, tmp_path) as workspace:
        notebook = workspace.notebook
        notebook.save("It", notebook.save("I"))
        notebook.generate("It", Settings()).join()
        mine = notebook.save("It grew tall")
        notebook.save("It shrank, said another tab")
        notebook.save("It grew taller", mine)
    assert stored_texts(tmp_path) == ["It", " grew", " tall", " shrank, said another tab", " grew taller"]


def test_a_damaged_or_newer_database_is_left_untouched(tmp_path):
    damaged, newer = tmp_path / "damaged", tmp_path / "newer"
    damaged.write_bytes(b"not a database" * 100)
    with closing(sqlite3.connect(newer)) as database:
        database.execute("PRAGMA user_version = 999")
    for path, cause in [(damaged, "not a database"), (newer, "newer Tokenloom")]:
        before = path.read_bytes()
        with pytest.raises(StorageError, match=cause):
            Store(path)
        assert path.read_bytes() == before
