"""A cache on disk that is damaged is built again, and one that cannot be written is done without."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from modules.loader import load_model
from tests.servers import ROOT
from tests.small_models import random_transformer
from tests.test_quantising import logits

KERNEL = """
from modules.kernels.cpu.compiling import compiled

@compiled()
def affine(x):
    return x * 1234567 + 1

print(affine(2), affine(0.5), sum(affine.stats.cache_hits.values()))
"""


def zeroed(data):
    middle = len(data) // 2
    return data[:middle] + bytes(len(data[middle : middle + 4096])) + data[middle + 4096 :]


DAMAGE = {
    "zeros": zeroed,
    "empty": lambda data: b"",
    "header": lambda data: data[:20] + b"(" + data[21:],
    "one bit": lambda data: data[:-200] + bytes([data[-200] ^ 64]) + data[-199:],
}


def damage(folder, change):
    for path in filter(lambda path: path.is_file(), list(folder.rglob("*"))):
        path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize("change", DAMAGE.values(), ids=DAMAGE)
def test_damaged_quantised_weights_are_quantised_again(change, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache := tmp_path / "cache"))
    folder = random_transformer(tmp_path / "model", hidden_size=256)
    first = logits(folder, weights="int8")
    sound = {path: path.read_bytes() for path in cache.rglob("*") if path.is_file()}
    damage(cache, change)
    assert np.array_equal(logits(folder, weights="int8"), first)
    assert all(path.read_bytes() == data for path, data in sound.items())


def run_kernel(folder, **environment):
    (folder / "kernel.py").write_text(KERNEL)
    environment = os.environ | {"PYTHONPATH": str(ROOT), "NUMBA_CACHE_DIR": ""} | environment
    *results, hits = subprocess.check_output([sys.executable, folder / "kernel.py"], env=environment).split()
    assert results == [b"2469135", b"617284.5"]
    return int(hits)


@pytest.mark.parametrize(
    "change",
    [DAMAGE["empty"], lambda data: data.replace((1234567).to_bytes(3, "little"), bytes(3))],
    ids=["empty", "machine code"],
)
def test_a_damaged_kernel_is_compiled_again(change, tmp_path):
    assert run_kernel(tmp_path) == 0
    damage(tmp_path / "__pycache__", change)
    assert run_kernel(tmp_path) < 2
    assert run_kernel(tmp_path) == 2


def test_kernels_run_where_no_cache_can_be_written(tmp_path):
    run_kernel(tmp_path)
    for path in (cache := tmp_path / "__pycache__").iterdir():
        path.unlink()
        path.mkdir()  # even root cannot write a file there
    assert run_kernel(tmp_path) == 0
    shutil.rmtree(cache)
    cache.touch()
    assert run_kernel(tmp_path, HOME=str(cache), XDG_CACHE_HOME=str(cache)) == 0


def test_a_model_is_spread_without_a_cache_folder(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with load_model(random_transformer(tmp_path / "model"), cpu=True, cpu_memory="100KB") as model:
        assert "disk" in model.description
