"""The engine leaves alone the cores that other programs keep busy."""

import time
from itertools import cycle
from types import SimpleNamespace

import numba
import psutil
import pytest

from modules.engine import cores, engine
from modules.engine.cores import WATCH_SECONDS, Cores
from modules.kernels.cpu import compiling
from modules.loader import load_model
from modules.text_generation import generate_reply
from tests.scripted import eventually, scripted
from tests.servers import busy_program
from tests.small_models import SMOL


@pytest.mark.skipif(not psutil.cpu_times().user, reason="this sandbox hides processor times")
def test_a_busy_program_is_noticed():
    watcher = Cores()
    everything = watcher.free()
    with busy_program():
        eventually(lambda: watcher.free() < everything)


def test_only_recent_work_of_others_on_our_cores_counts(monkeypatch):
    clock = SimpleNamespace(now=0.0, own=0.0, busy=[0.0] * 6)
    monkeypatch.setattr(cores, "time", SimpleNamespace(monotonic=lambda: clock.now, process_time=lambda: clock.own))
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: [0, 1, 2, 3], raising=False)
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: [SimpleNamespace(user=t, system=0) for t in clock.busy])

    def second(own, *busy):
        clock.now, clock.own = clock.now + 1, clock.own + own
        clock.busy = [before + more for before, more in zip(clock.busy, busy, strict=True)]

    watcher = Cores()
    for own, busy, free in [
        (4, (1, 1, 1, 1, 1, 1), 4),
        (3, (1, 1, 1, 1, 0, 0), 3),
        (1, (1, 1, 1, 0, 0, 0), 2),
        (3.8, (1, 1, 1, 1, 0, 0), 4),
    ]:
        second(own, *busy)
        assert watcher.free() == watcher.free() == free
    second(0, 1, 1, 1, 1, 0, 0)
    watcher.reset()
    assert watcher.free() == 4


def test_what_ran_while_the_model_was_idle_is_forgotten(monkeypatch):
    resets = []
    monkeypatch.setattr(engine, "Cores", lambda: SimpleNamespace(free=lambda: 1, reset=lambda: resets.append(1)))
    with scripted("a") as model:
        generate_reply(model, "Hi").result()
        resets.clear()
        time.sleep(6 * WATCH_SECONDS)
        generate_reply(model, "Hi").result()
        assert resets


@pytest.mark.skipif(numba.config.NUMBA_NUM_THREADS < 2, reason="needs two cores")
def test_threads_follow_the_free_cores_and_the_reply_stays_the_same(monkeypatch, tmp_path):
    monkeypatch.setattr(compiling, "_CONTAINER_QUOTA", tmp_path / "none")

    def reply(*free):
        threads, counts = set(), cycle(free)

        def next_free(_):
            threads.add(numba.get_num_threads())
            return next(counts)

        monkeypatch.setattr(Cores, "free", next_free)
        with load_model(SMOL, cpu=True, threads=2) as model:
            result = generate_reply(model, "Once upon a time", seed=1, max_new_tokens=24, logprobs=2).result()
        return threads, (result.text, result.logprobs)

    (quiet, first), (busy, second) = reply(64), reply(0, 2, 1, 1, 64)
    assert (quiet, busy) == ({2}, {1, 2})
    assert first == second
