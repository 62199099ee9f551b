"""The database as a file: checkpoints, other processes, the check at start-up and the rotating backups."""

import logging
import shutil
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import date, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from modules.app.flags import parser
from modules.storage.database import StorageError, Store, backups, open_store, soundness
from modules.storage.database.schema import STEPS
from modules.workspace.maintenance import daily
from modules.workspace.workspace import open_workspace
from tests.scripted import eventually

DATABASE = "tokenloom.sqlite3"
SAMPLES = Path(__file__).with_name("samples")


def fill(store, count=60, text="words " * 200):
    chat = store.create("chat", "Owl")
    for number in range(count):
        store.add(chat, store.conversation(chat).head, "user", "Pip", f"{number} {text}")


def messages_in(path):
    """In that file alone, without its -wal."""
    with soundness.reading(path, with_wal=False) as connection:
        soundness.check_integrity(connection)
        return connection.execute("SELECT count(*) FROM messages").fetchone()[0]


def started(data_dir):
    """A server's workspace, without its model."""
    return closing(open_workspace(parser().parse_args(["--user-data-dir", str(data_dir)])))


def daily_backups(data_dir):
    return sorted((data_dir / "backups").glob("tokenloom-*"))


def break_pages(path):
    data = path.read_bytes()
    path.write_bytes(data[: 30 * 4096] + bytes(9 * 4096) + data[39 * 4096 :])


def filled_folder(data_dir):
    with closing(open_store(data_dir)) as store:
        fill(store)
    return data_dir


@pytest.fixture
def filled(tmp_path):
    return filled_folder(tmp_path / "data")


@pytest.fixture
def checks(monkeypatch):
    """The connections on which the whole database was checked at start-up."""
    made, check = [], soundness.check_integrity
    monkeypatch.setattr(soundness, "check_integrity", lambda connection: made.append(connection) or check(connection))
    return made


def test_an_idle_file_is_whole_by_itself_and_a_commit_only_appends_to_the_wal(tmp_path):
    with closing(open_store(tmp_path)) as store:
        with store._lock:  # so that no pause counts as idle
            fill(store, 20, "short")
            assert messages_in(tmp_path / DATABASE) == 0
        eventually(lambda: not (tmp_path / f"{DATABASE}-wal").stat().st_size)
        assert messages_in(tmp_path / DATABASE) == 20


def test_a_checkpoint_that_a_reader_held_up_is_made_later(tmp_path):
    with closing(open_store(tmp_path)) as store:
        with soundness.reading(tmp_path / DATABASE) as reader:
            reader.executescript("BEGIN; SELECT count(*) FROM messages;")
            fill(store, 3)
            store._checkpoint()
            assert messages_in(tmp_path / DATABASE) == 0
        eventually(lambda: not (tmp_path / f"{DATABASE}-wal").stat().st_size)
        assert messages_in(tmp_path / DATABASE) == 3


def test_saves_outwait_a_long_import_and_reading_goes_on(filled):
    with closing(open_store(filled)) as server, closing(open_store(filled)) as importer, ThreadPoolExecutor() as pool:
        with importer.transaction():
            fill(importer, 1)
            saves = [pool.submit(fill, server, 1), pool.submit(server.add, 1, None, "user", "Pip", "Hello")]
            for _ in range(12):  # longer than SQLite's usual 5 seconds
                time.sleep(0.5)
                assert len(pool.submit(server.branch, 1).result(3)) == 60
            assert not any(save.done() for save in saves)
        for save in saves:
            save.result(10)
        assert server.query("SELECT count(*) FROM messages") == [(63,)]


def test_only_a_file_that_is_not_as_we_left_it_is_checked_at_start(filled, tmp_path, checks):
    with closing(open_store(filled)) as store:
        fill(store, 1)
        eventually(lambda: not (filled / f"{DATABASE}-wal").stat().st_size)
        with store._lock:
            killed_when_idle = shutil.copytree(filled, tmp_path / "idle")
            fill(store, 1)
            killed_when_busy = shutil.copytree(filled, tmp_path / "busy")
    for folder in (filled, filled, killed_when_idle):
        open_store(folder).close()
    assert len(checks) == 0
    open_store(killed_when_busy).close()
    assert len(checks) == 1
    break_pages(filled / DATABASE)
    with pytest.raises(StorageError, match="is damaged"):
        open_store(filled)


@pytest.mark.parametrize("kind", ["plain copy", "daily backup"])
def test_a_copy_put_back_after_a_crash_does_not_meet_the_stale_wal(filled, tmp_path, kind, caplog):
    copy = tmp_path / "copy"
    (shutil.copy if kind == "plain copy" else backups.snapshot)(filled / DATABASE, copy)
    with closing(open_store(filled)) as store:
        fill(store)
    with closing(open_store(filled)) as store, store._lock:
        fill(store, 2)
        crashed = shutil.copytree(filled, tmp_path / "crashed")
    shutil.copy(copy, crashed / DATABASE)
    with closing(open_store(crashed)) as store:
        assert store.query("SELECT count(*) FROM messages") == [(60,)]
    [kept] = crashed.glob("replaced/*/*")
    assert kept.name == f"{DATABASE}-wal" and str(kept.parent) in caplog.text


def test_a_stale_wal_that_would_pass_the_check_is_not_mixed_into_a_backup(filled, tmp_path):
    backups.snapshot(filled / DATABASE, tmp_path / "copy")
    with closing(open_store(filled)) as store, store._lock:
        store.set_title(1, "Later")
        crashed = shutil.copytree(filled, tmp_path / "crashed")
    shutil.copy(tmp_path / "copy", crashed / DATABASE)
    with closing(open_store(crashed)) as store:
        assert store.conversation(1).title == ""


@pytest.mark.parametrize("version", range(1, len(STEPS)))
def test_a_migration_is_backed_up_first_and_runs_once_for_programs_that_start_together(tmp_path, version):
    shutil.copy(sample := SAMPLES / f"schema-{version}.sqlite3", tmp_path / DATABASE)
    with ThreadPoolExecutor() as pool:
        for store in list(pool.map(open_store, [tmp_path] * 3)):
            store.close()
    [backup] = daily_backups(tmp_path)
    with soundness.reading(backup) as kept, soundness.reading(sample, with_wal=False) as original:
        for select in ("PRAGMA user_version", "SELECT * FROM messages", "SELECT * FROM preferences ORDER BY 1"):
            assert kept.execute(select).fetchall() == original.execute(select).fetchall()


def test_there_is_no_migration_without_its_backup(tmp_path):
    shutil.copy(SAMPLES / "schema-1.sqlite3", tmp_path / DATABASE)
    (tmp_path / "backups").write_text("in the way")
    with pytest.raises(StorageError, match="Cannot back up the database"):
        open_store(tmp_path)
    with closing(sqlite3.connect(tmp_path / DATABASE)) as database:
        assert database.execute("PRAGMA user_version").fetchall() == [(1,)]


def test_a_server_backs_up_each_day_and_keeps_the_last_seven(filled, monkeypatch):
    days = [date(2031, 1, 1) + timedelta(days=40 * number) for number in range(9)]
    today = days[0]
    for module in (daily, backups):
        monkeypatch.setattr(module, "date", SimpleNamespace(today=lambda: today))
    monkeypatch.setattr(daily, "_POLL_SECONDS", 0.01)
    (filled / "backups").mkdir()
    (mine := filled / "backups" / "mine.sqlite3").touch()
    (filled / "backups" / "tokenloom-2030-01-01-schema-2.sqlite3").touch()
    with started(filled) as workspace:
        for day in days:
            today = day
            eventually((filled / "backups" / f"tokenloom-{day}.sqlite3").exists)
            fill(workspace.store, 1)
    assert [path.name for path in daily_backups(filled)] == [f"tokenloom-{day}.sqlite3" for day in days[2:]]
    assert list(map(messages_in, daily_backups(filled))) == list(range(62, 69))
    assert mine.exists()


def test_an_empty_database_makes_no_backup(tmp_path):
    with started(tmp_path):
        pass
    assert not (tmp_path / "backups").exists()


def test_a_slow_backup_holds_up_neither_the_start_nor_saves_nor_the_exit(filled, monkeypatch, caplog):
    reading, cancelled = threading.Event(), threading.Event()

    def endless_check(connection):
        connection.create_function("begun", 0, reading.set)
        try:
            connection.execute(
                "WITH RECURSIVE n(i) AS (SELECT begun() FROM messages UNION ALL SELECT i FROM n) SELECT count(*) FROM n"
            )
        finally:
            cancelled.set()

    monkeypatch.setattr(backups, "check_integrity", endless_check)
    with started(filled) as workspace:
        assert reading.wait(10)
        fill(workspace.store, 5)
        assert not cancelled.is_set()
    assert (list((filled / "backups").iterdir()), caplog.text) == ([], "")
    assert messages_in(filled / DATABASE) == 65


def test_a_backup_does_not_fill_the_disk(filled, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**20))
    with started(filled) as workspace:
        eventually(lambda: "the disk has 1 MB free" in caplog.text)
        fill(workspace.store, 1)
    assert not daily_backups(filled)


def test_the_daily_backup_finds_silent_damage_and_the_newest_backup_is_offered(filled, caplog):
    (filled / "backups").mkdir()
    for day in range(1, 8):
        backups.snapshot(filled / DATABASE, newest := filled / "backups" / f"tokenloom-2020-01-0{day}.sqlite3")
    before = daily_backups(filled)
    break_pages(filled / DATABASE)
    soundness.stamp(filled / DATABASE)  # a failing disk changes no file's time
    with caplog.at_level(logging.ERROR), started(filled) as workspace:
        eventually(lambda: f'tokenloom restore "{newest}"' in caplog.text)
        with pytest.raises(StorageError, match="is damaged"):
            workspace.store.create("chat")
    assert daily_backups(filled) == before
    with pytest.raises(StorageError, match=f'the newest, of 2020-01-07, with `tokenloom restore "{newest}"'):
        open_store(filled)


def test_a_first_start_that_was_cut_short_is_rolled_back(tmp_path):
    (live := tmp_path / "live").mkdir()
    with closing(sqlite3.connect(live / DATABASE, isolation_level=None)) as database:
        database.executescript("PRAGMA cache_size = 1; BEGIN; CREATE TABLE t AS SELECT zeroblob(999999);")
        cut = shutil.copytree(live, tmp_path / "cut")
    with closing(open_store(cut)) as store:
        fill(store, 1)


def test_a_linked_database_is_made_whole_where_it_lies(filled, tmp_path):
    (tmp_path / DATABASE).symlink_to(filled / DATABASE)
    with closing(open_store(tmp_path)) as store:
        fill(store, 1)
        eventually(lambda: not (filled / f"{DATABASE}-wal").stat().st_size)
        assert messages_in(filled / DATABASE) == 61


def test_a_database_in_memory_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(Store(Path(":memory:"))) as store:
        fill(store, 1)
    assert not list(tmp_path.iterdir())
