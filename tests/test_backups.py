"""`tokenloom backup` and `tokenloom restore`, and one server for each data folder."""

import io
import os
import shutil
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing
from itertools import count
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest

from modules.app import backup_commands as commands
from modules.errors import TokenloomError
from modules.storage.database import open_store
from modules.storage.database.schema import STEPS
from tests.servers import ROOT, ServerProcess
from tests.test_database_file import DATABASE, SAMPLES, break_pages, fill, filled_folder, messages_in, started

OWN = {"characters/Åsa 水.yaml": b"name: A", "characters/a\\b\n:.yaml": b"name: B", "settings.yaml": b"a-b: 1"}
CODE = {"extensions/mine/script.py": b"print()", "CMD_FLAGS.txt": b"--extensions mine"}
CACHES = {"models/m.pth": b"weights", "loras/a/b": b"adapter", "states/300-a.state": b"state"}


def put(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def contents(folder):
    """Folders too, but not the lock and what SQLite makes for a reader."""
    found = {path.relative_to(folder).as_posix(): path.is_dir() or path.read_bytes() for path in folder.rglob("*")}
    return {name: data for name, data in found.items() if data and not name.endswith(("-shm", ".lock"))}


def backup(data_dir, file):
    commands.backup([str(file), "--user-data-dir", str(data_dir)])
    return file


def restore(data_dir, file, *flags):
    commands.restore([str(file), "--user-data-dir", str(data_dir), *flags])


def tokenloom(*arguments):
    command = [sys.executable, ROOT / "server.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)


@pytest.fixture
def filled(tmp_path):
    return filled_folder(tmp_path / "data")


@pytest.fixture
def archive(tmp_path):
    """Of another data folder, which has three messages."""
    with closing(open_store(other := tmp_path / "other")) as store:
        fill(store, 3, "short")
        store.prefer("models", {"a/b": {"weights": "int8", "draft_model": None}})
    put(other, OWN | CACHES)
    return backup(other, tmp_path / "backup.zip")


def test_beside_a_server_only_import_and_backup_work_and_a_kill_frees_the_folder(filled, tmp_path):
    put(tmp_path / "webui", {"characters/Heron.yaml": b"name: Heron\ngreeting: Hi", "presets/a.yaml": b"top_k: 3"})
    here, file = ["--user-data-dir", filled], tmp_path / "live.zip"
    with ServerProcess(filled, "--nowebui", "--model", tmp_path / "absent") as server:
        server.wait_until_up()
        second = tokenloom("--nowebui", "--listen-port", "0", "--model", tmp_path / "absent", *here)
        advice = "Stop it, or pass another --user-data-dir."
        assert (second.returncode, second.stderr) == (1, f"Another Tokenloom is using {filled}. {advice}\n")
        assert tokenloom("import", tmp_path / "webui", *here).returncode == 0
        assert tokenloom("backup", file, *here).returncode == 0
        refused = tokenloom("restore", file, *here)
        assert refused.returncode == 1 and "Stop it first. Nothing was restored." in refused.stderr
        server.process.kill()
        server.process.wait()
    shutil.rmtree(filled / "characters")
    assert tokenloom("restore", file, *here).returncode == 0
    assert (filled / "characters/Heron.yaml").exists() and messages_in(filled / DATABASE) == 60
    with started(filled):
        pass


def test_a_backup_has_the_latest_writes_and_the_users_files_but_no_models_or_caches(filled, tmp_path):
    put(filled, OWN | CODE | CACHES | {"backups/x": b"x", "replaced/x": b"x", "extensions/mine/__pycache__/x": b"x"})
    put(tmp_path / "elsewhere", {"world.json": b"{}"})
    (filled / "lorebooks").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere" / "loop").symlink_to(filled)
    (filled / "broken").symlink_to(tmp_path / "absent")
    os.mkfifo(filled / "pipe")
    os.utime(filled / "settings.yaml", (0, 0))  # older than any date in a ZIP file
    with closing(open_store(filled)) as store, store._lock:
        fill(store, 2)
        with store.transaction():
            fill(store, 1)
            file = backup(filled, filled / "a ?#%.zip")
    with zipfile.ZipFile(file) as packed:
        assert set(packed.namelist()) == {DATABASE, "lorebooks/world.json", *OWN, *CODE}
        assert messages_in(Path(packed.extract(DATABASE, tmp_path))) == 62
    assert file.stat().st_mode & 0o077 == 0


def test_a_backup_replaces_no_file_and_leaves_none_if_it_fails(filled, tmp_path):
    (out := tmp_path / "out").mkdir()
    for folder, file, cause in [
        (filled, filled / DATABASE, "is there already"),
        (filled, out / "absent" / "b.zip", "No such file"),
        (out, out / "b.zip", "There is no tokenloom.sqlite3"),
    ]:
        with pytest.raises(TokenloomError, match=cause):
            backup(folder, file)
    break_pages(filled / DATABASE)
    with pytest.raises(TokenloomError, match="is damaged"):
        backup(filled, out / "b.zip")
    assert not list(out.iterdir())


def test_a_backup_finds_the_folder_that_saved_flags_name(filled, tmp_path, monkeypatch):
    monkeypatch.setattr("modules.app.flags.default_data_dir", lambda: tmp_path)
    (tmp_path / "CMD_FLAGS.txt").write_text(f'--user-data-dir "{filled}"')
    commands.backup([str(tmp_path / "b.zip")])
    assert zipfile.is_zipfile(tmp_path / "b.zip")


def test_a_restore_keeps_what_it_replaces_and_leaves_models_alone(filled, archive, tmp_path, capsys):
    newer = {"characters/New.yaml": b"name: New", "personas/Me.yaml": b"name: Me", "settings.yaml": b"c-d: 2"}
    put(filled, newer | CODE | CACHES | {"notes.txt": b"mine"})
    with closing(open_store(filled)) as store, store._lock:
        fill(store, 2)
        crashed = shutil.copytree(filled, tmp_path / "crashed")
    restore(crashed, archive)
    [replaced] = (crashed / "replaced").iterdir()
    assert str(replaced) in capsys.readouterr().out and newer.items() <= contents(replaced).items()
    files = {name for name, data in contents(crashed).items() if data is not True and not name.startswith("replaced")}
    assert files == {DATABASE, *OWN, *CODE, "models/m.pth", "loras/a/b", "notes.txt"}
    assert OWN.items() <= contents(crashed).items() and messages_in(crashed / DATABASE) == 3
    restore(crashed, replaced / DATABASE)
    assert messages_in(crashed / DATABASE) == 62 and OWN.items() <= contents(crashed).items()


def test_a_restore_fills_a_new_folder_and_replaces_a_damaged_database_untouched(filled, archive, tmp_path):
    restore(tmp_path / "new", archive)
    assert messages_in(tmp_path / "new" / DATABASE) == 3 and not (tmp_path / "new" / "replaced").exists()
    break_pages(filled / DATABASE)
    damaged = (filled / DATABASE).read_bytes()
    restore(filled, archive)
    assert [path.read_bytes() for path in filled.glob(f"replaced/*/{DATABASE}")] == [damaged]
    open_store(filled).close()


@pytest.mark.parametrize("version", range(1, len(STEPS) + 1))
def test_a_database_of_every_release_can_be_restored(tmp_path, version):
    restore(tmp_path, SAMPLES / f"schema-{version}.sqlite3")
    with closing(open_store(tmp_path)) as store:
        assert store.conversations("chat")[0].title == "Bread"


@pytest.mark.parametrize(
    ("typed", "flags", "is_restored"),
    [("y\n", [], True), ("\n", [], False), ("", [], False), ("", ["--code"], True), ("y\n", ["--no-code"], False)],
)
def test_code_is_restored_only_with_consent(filled, tmp_path, monkeypatch, capsys, typed, flags, is_restored):
    put(filled, CODE | {"Extensions/\x1b[2J/script.py": b"print()"})
    file = backup(filled, tmp_path / "code.zip")
    shutil.rmtree(filled / "Extensions")
    put(filled, mine := dict.fromkeys(CODE, b"# mine"))
    monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
    restore(filled, file, *flags)
    assert (CODE if is_restored else mine).items() <= contents(filled).items()
    assert (filled / "Extensions").exists() == is_restored
    said = capsys.readouterr().out
    assert ("'extensions/mine'" in said) == (not flags) and "\x1b" not in said


def test_a_restore_refuses_while_an_import_has_the_database_open(filled, archive):
    with closing(open_store(filled)), pytest.raises(TokenloomError, match="such as an import"):
        restore(filled, archive)
    assert messages_in(filled / DATABASE) == 60


def refusal(data_dir, file):
    """It must leave everything as it was, also around the data folder."""
    before = contents(data_dir.parent)
    with pytest.raises(TokenloomError, match=r"Nothing was restored\.$") as caught:
        restore(data_dir, file, "--code")
    assert contents(data_dir.parent) == before
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("../outside", "leads out"),
        ("characters/../../../outside", "leads out"),
        ("{tmp_path}/outside", "leads out"),
        (".", "leads out"),
        ("models/a.pth", "it holds 'models'"),
        ("./Backups/a", "it holds 'Backups'"),
        (f"{DATABASE}-wal", "it holds"),
        ("settings.yaml/a", "Cannot restore"),
        ("x" * 300, "Cannot restore"),
        ("x/" * 900 + "x", "more than 100 levels"),
    ],
    ids=lambda value: value[:20],
)
def test_an_archive_with_a_bad_name_is_refused(filled, archive, tmp_path, name, cause):
    with zipfile.ZipFile(archive, "a") as packed:
        packed.comment = b""
        packed.writestr(zipfile.ZipInfo(name.format(tmp_path=tmp_path)), b"x")
    assert cause in refusal(filled, archive)


def test_a_link_in_an_archive_becomes_a_plain_file(filled, archive, tmp_path):
    link = zipfile.ZipInfo("link")
    link.external_attr = 0o120777 << 16
    with zipfile.ZipFile(archive, "a") as packed:
        packed.comment = b""
        packed.writestr(link, str(tmp_path))
    restore(filled, archive)
    assert (filled / "link").is_file() and not (filled / "link").is_symlink()


def test_an_archive_that_would_fill_the_disk_or_the_memory_is_refused(filled, archive, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=60 * 2**20))
    for packing, cause in [(zipfile.ZIP_DEFLATED, "the disk has 60 MB free"), (zipfile.ZIP_BZIP2, "not packed with")]:
        with zipfile.ZipFile(archive, "w", packing) as packed:
            packed.writestr(DATABASE, bytes(20 * 2**20))
        assert cause in refusal(filled, archive)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("PRAGMA user_version = 999", "newer Tokenloom"),
        ("PRAGMA user_version = 0", "not Tokenloom's"),
        ("""INSERT INTO preferences VALUES ('models', '{"a/b": {"trust_remote_code": true}}')""", "only flags"),
        ("INSERT INTO preferences VALUES ('models', '[1]')", "only flags"),
        ("DROP TABLE receipts", "not Tokenloom's"),
        ("CREATE TRIGGER t AFTER INSERT ON preferences BEGIN DELETE FROM messages; END", "not Tokenloom's"),
    ],
)
def test_a_database_that_a_server_could_not_trust_is_refused(filled, tmp_path, change, cause):
    with closing(sqlite3.connect(shutil.copy(filled / DATABASE, tmp_path / "copy"))) as database:
        database.executescript(change)
    assert cause in refusal(filled, tmp_path / "copy")


def test_what_is_no_backup_is_refused(filled, tmp_path):
    break_pages(shutil.copy(filled / DATABASE, tmp_path / "damaged"))
    put(tmp_path, {"empty": b"", "cut": (filled / DATABASE).read_bytes()[:9000]})
    for name, member in {"other.zip": "a.txt", "hollow.zip": DATABASE}.items():
        with zipfile.ZipFile(tmp_path / name, "w") as packed:
            packed.writestr(member, b"")
    causes = {"damaged": "is damaged", "cut": "is damaged", "empty": "not a backup", "absent": "No such file"}
    for name, cause in (causes | {"other.zip": "has no", "hollow.zip": "not Tokenloom's", "data": "directory"}).items():
        assert cause in refusal(filled, tmp_path / name), name


def test_a_cut_or_corrupted_archive_is_restored_whole_or_not_at_all(archive, tmp_path):
    data, random, folder = archive.read_bytes(), Random(1), tmp_path / "new"
    directory = data.index(b"PK\1\2")
    flips = [*random.sample(range(directory), 40), *range(directory, len(data))]
    cuts = [*random.sample(range(len(data)), 20), *range(len(data) - 60, len(data), 4)]
    flipped = (data[:at] + bytes([data[at] ^ 1 << random.randrange(8)]) + data[at + 1 :] for at in flips)
    for broken in (*(data[:at] for at in cuts), *flipped):
        archive.write_bytes(broken)
        folder.mkdir()
        try:
            restore(folder, archive)
        except TokenloomError:
            assert contents(folder) == {}
        else:
            assert OWN.items() <= contents(folder).items() and messages_in(folder / DATABASE) == 3
        shutil.rmtree(folder)


@pytest.mark.parametrize("failure", [PermissionError(13, "Permission denied"), KeyboardInterrupt()])
def test_a_restore_that_fails_at_any_move_leaves_the_folder_as_it_was(filled, archive, monkeypatch, failure):
    put(filled, {"characters/New.yaml": b"name: New", "personas/Me.yaml": b"name: Me", "states/1-a.state": b"state"})
    before, rename = contents(filled), Path.rename

    def failing(path, target):
        if next(moves) == moment:
            raise failure
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", failing)
    for moment in count():  # noqa: B007
        moves = count()
        try:
            restore(filled, archive)
            break
        except TokenloomError:
            assert contents(filled) == before
    assert moment >= 6
