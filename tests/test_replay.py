import threading

import numpy as np
import pytest

from modules.backends.contract import BatchItem
from modules.backends.rwkv_loading import load_rwkv
from modules.backends.transformers_loading import load_transformers
from modules.core.load_options import LoadOptions
from modules.kernels.cpu import replays, tape
from modules.kernels.cpu.steps import bind, run_steps, step
from modules.kernels.cpu.tape import EAGER, Scratch, Tape
from tests.small_models import random_rwkv, random_transformer


@step()
def mirror(task, source, target):
    """Each task reads what another wrote in the step before."""
    target[task] += source[len(source) - 1 - task] + 1


@step()
def allocate(task, size, out):
    out[task] = len(np.zeros(size))


def load(kind, folder):
    options = LoadOptions(cpu=True, no_speculation=True)
    if kind.isdigit():
        return load_rwkv(random_rwkv(folder / "model.pth", kind), options)[0]
    return load_transformers(random_transformer(folder, kind), options)[0]


def passes(backend):
    """Return the logits of prefills, decodes and batches, in which shapes come back with other tokens."""
    rng, caches = np.random.default_rng(0), [backend.open() for _ in range(3)]
    batches = [[(cache, int(rng.choice([1, 1, 3, 40]))) for cache in caches[: rng.integers(1, 4)]] for _ in range(25)]
    items = (
        [BatchItem(cache, rng.integers(0, 250, size).tolist(), size % 4) for cache, size in each] for each in batches
    )
    logits = [rows for batch in items for rows in backend.forward(batch)]
    for cache in caches:
        backend.free(cache)
    return np.concatenate(logits)


@pytest.mark.parametrize("kind", ["qwen2", "4", "6", "7"])
def test_a_replayed_pass_equals_one_that_runs_op_by_op(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(replays, "MOST_TAPES", 5)
    backend = load(kind, tmp_path)
    replayed = passes(backend)
    monkeypatch.setattr(replays.Replays, "run", lambda self, forward, batch, pool: forward(batch, pool))
    assert np.array_equal(replayed, passes(backend))


def test_a_decode_step_is_one_compiled_call(tmp_path, monkeypatch):
    backend, calls = load("llama", tmp_path), []
    monkeypatch.setattr(tape, "bind", lambda *_: pytest.fail("it was recorded again"))
    monkeypatch.setattr(tape, "run_steps", lambda *arguments: calls.append(1) or run_steps(*arguments))
    cache = backend.open()
    for token in range(150):
        backend.forward([BatchItem(cache, [token], 1)])
    assert len(calls) == 150


@pytest.mark.parametrize("shares", [1, 2, 7, 64])
@pytest.mark.parametrize("tasks", [1, 5, 200])
def test_each_task_runs_once_and_in_its_turn_however_few_threads_come(shares, tasks):
    rows = np.zeros((301, tasks), np.int64)
    bound = [bind(mirror, tasks, None, (rows[index], rows[index + 1])) for index in range(300)]
    assert run_steps(np.concatenate(bound), np.arange(300) * len(bound[0]), shares)
    assert (rows == np.arange(301)[:, None]).all()


def test_a_buffer_is_reused_only_once_no_view_of_it_is_left():
    recording = Tape(Scratch())
    view = recording.empty((4, 8))[2:, 1]
    address, other = view.base.ctypes.data, recording.empty((4, 8))
    assert not np.shares_memory(view, other)
    del view
    assert recording.empty((30,)).ctypes.data == address


def test_a_task_that_cannot_allocate_raises():
    with pytest.raises(MemoryError):
        EAGER.launch(allocate, 3, 1 << 55, np.zeros(3))


def test_two_models_record_and_replay_at_once(tmp_path):
    backends, found = [load("llama", tmp_path / name) for name in "ab"], {}
    threads = [threading.Thread(target=lambda each=each: found.update({each: passes(each)})) for each in backends]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(np.array_equal(found[each], passes(each)) for each in backends)
