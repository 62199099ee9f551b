"""Which path a model takes on which machine, spreading it, and running out of memory."""

import gc
import sys
import weakref
from unittest.mock import Mock

import pytest
import torch

from modules.app.flags import parser
from modules.backends import devices
from modules.backends.transformers_loading import load_transformers
from modules.core.load_options import LoadOptions, load_options
from modules.core.memory import parse_amount
from modules.errors import InputError, ModelError
from modules.kernels.cpu.ops import CpuOps
from modules.loader import load_model
from modules.text_generation import generate_reply
from tests.small_models import random_transformer
from tests.test_transformers import assert_logits_match

AMPERE = {"cuda": True, "capability": (8, 6), "triton": True, "compiler": True}


@pytest.mark.parametrize(
    ("machine", "flags", "reason"),
    [
        ({}, "", "--tuned-gpu selects"),
        ({"compiler": False}, "--tuned-gpu", "C compiler"),
        ({}, "--tuned-gpu", None),
        ({}, "--load-in-4bit", None),
        ({}, "--cpu --auto-devices", None),
        ({}, "--tuned-gpu --gpu-memory 10 5", "spread as asked"),
        ({}, "--tuned-gpu --auto-devices", "spread as asked"),
        ({"free": 10**10}, "--tuned-gpu", "does not fit"),
        ({"triton": False}, "--tuned-gpu", "need Triton"),
        ({"capability": (7, 5)}, "--tuned-gpu", "NVIDIA GPU from 2020"),
        ({"cuda": False}, "--tuned-gpu", "NVIDIA GPU"),
    ],
)
def test_the_path_suits_the_gpu_and_the_flags(machine, flags, reason, monkeypatch):
    machine = AMPERE | {"free": 24 * 10**9} | machine
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: machine["cuda"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: machine["capability"])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (machine["free"], 0))
    monkeypatch.setattr(devices, "find_spec", lambda _: machine["triton"])
    driver = Mock(**{"active.get_current_target.side_effect": None if machine["compiler"] else RuntimeError("no cc")})
    monkeypatch.setitem(sys.modules, "triton.runtime", Mock(driver=driver))
    options = LoadOptions(**load_options(parser().parse_args(flags.split())))
    found = devices.unsupported_reason(options, 16 * 10**9)
    assert reason in found if reason else found is None
    assert devices.cache_budget(options, torch.device("cuda")) == machine["free"] // 2


def test_amounts_of_memory_are_read_as_people_write_them():
    assert [*map(parse_amount, (10, "1.5", "3500MiB", " 2 gb"))] == [10 << 30, 3 << 29, 3500 << 20, 2 * 10**9]
    with pytest.raises(InputError, match="'lots' is not an amount"):
        load_model("any", gpu_memory="lots")


def test_a_model_that_is_partly_on_disk_computes_the_same(tmp_path):
    options = LoadOptions(cpu=True, cpu_memory="200KiB")
    backend, _ = load_transformers(random_transformer(tmp_path, num_hidden_layers=4), options)
    assert "on cpu and disk" in assert_logits_match(tmp_path, backend).description


def run_out_of_memory(monkeypatch, op):
    taken = []

    def fail(*_):
        tensor = torch.ones(9)
        taken.append(weakref.ref(tensor))
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr(CpuOps, op, fail)
    return taken


def test_a_load_that_runs_out_of_memory_gives_advice_and_keeps_nothing(tmp_path, monkeypatch):
    taken = run_out_of_memory(monkeypatch, "kv_pool")
    with pytest.raises(ModelError, match=r"not enough memory.*--weights int8") as held:
        load_model(random_transformer(tmp_path), cpu=True)
    assert held.value.__cause__ and taken[0]() is None


def test_a_job_that_runs_out_of_memory_fails_alone_and_keeps_nothing(tmp_path, monkeypatch):
    with load_model(random_transformer(tmp_path), cpu=True) as model:
        taken = run_out_of_memory(monkeypatch, "attend")
        with pytest.raises(ModelError, match=r"ran out of memory.*--cache-size") as held:
            generate_reply(model, "a").result()
        gc.collect()
        assert held.value.__cause__ and taken[0]() is None
        monkeypatch.undo()
        assert generate_reply(model, "a", max_new_tokens=2, ban_eos_token=True).result().completion_tokens == 2


def test_the_general_path_takes_no_kernels_from_the_hub(tmp_path):
    backend, _ = load_transformers(random_transformer(tmp_path), LoadOptions(cpu=True, general_path=True))
    assert not backend._network._model.use_kernels
