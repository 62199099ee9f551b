import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from modules.backends.contract import BatchItem
from modules.backends.rwkv_loading import load_rwkv
from modules.core.load_options import LoadOptions
from modules.errors import ModelError
from modules.loader import load_model
from modules.text_generation import generate_reply
from tests.small_models import random_rwkv

TOKENS = list(b"Twenty tokens, or so")
PACKAGE = """
import sys, numpy
from rwkv.model import RWKV
for path in sys.argv[2:]:
    numpy.save(path, RWKV(path.removesuffix(".pth"), "cpu fp32").forward(list(sys.argv[1].encode()), None, True)[0])
"""


def logits_of(backend):
    sequence = backend.open()
    chunks = [TOKENS[:9], TOKENS[9:10], TOKENS[10:]]
    return np.concatenate([backend.forward([BatchItem(sequence, chunk, len(chunk))])[0] for chunk in chunks])


def test_greedy_text_equals_the_packages_on_trained_checkpoints(shared_data):
    expected = json.loads((shared_data / "rwkv-tiny" / "expected.json").read_text())
    cases = list(expected["models"].values())
    assert {case["file"] for case in cases} == {path.name for path in (shared_data / "rwkv-tiny").glob("*.pth")}
    models = [load_model(shared_data / "rwkv-tiny" / case["file"], cpu=True) for case in cases]
    for case, model in zip(cases, models, strict=True):
        with model:
            reply = generate_reply(model, expected["prompt"], temperature=0, max_new_tokens=len(case["greedy_ids"]))
            assert reply.result().text == case["greedy_text"]


def test_every_version_matches_the_package_while_all_are_loaded(tmp_path):
    paths = {v: random_rwkv(tmp_path / f"model-{v}.pth", v) for v in ("7", "4", "7a", "5", "5.1", "5.2", "6")}
    backends = {v: load_rwkv(path, LoadOptions(cpu=True, general_path=True))[0] for v, path in paths.items()}
    load_rwkv(paths["7"], LoadOptions(rwkv_strategy="cpu bf16"))  # the package keeps this type in a global
    for versions, switches in [
        (["4", "5", "5.1", "5.2", "6"], {}),
        (["7"], {"RWKV_V7_ON": "1"}),
        (["7a"], {"RWKV_V7_ON": "1", "RWKV_DE_VERSION": "1"}),
    ]:
        command = [sys.executable, "-c", PACKAGE, bytes(TOKENS).decode(), *(paths[version] for version in versions)]
        subprocess.run(command, env=os.environ | switches, check=True, capture_output=True)
    for version, backend in backends.items():
        assert f"RWKV-{version} " in backend.description
        np.testing.assert_allclose(logits_of(backend), np.load(f"{paths[version]}.npy"), atol=1e-3, err_msg=version)
    assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize("version", ["4", "6", "7"])
@pytest.mark.parametrize("shape", [{}, {"width": 42, "heads": 3, "vocabulary": 256, "layers": 3}])
def test_the_tuned_forward_matches_the_package(version, shape, tmp_path):
    path = random_rwkv(tmp_path / "model.pth", version, **shape)
    tuned, general = (load_rwkv(path, LoadOptions(cpu=True, general_path=plain))[0] for plain in (False, True))
    assert tuned.description == f"tuned RWKV-{version} forward on the CPU, bfloat16 weights"
    np.testing.assert_allclose(logits_of(tuned), logits_of(general), atol=1e-3)
    _, together = tuned.forward([BatchItem(tuned.open(), [5, 6], 2), BatchItem(tuned.open(), TOKENS, len(TOKENS))])
    assert np.array_equal(together, logits_of(tuned))


def test_tuned_logits_match_the_packages_on_trained_checkpoints(shared_data):
    for version in "467":
        path = shared_data / "rwkv-tiny" / f"rwkv{version}.pth"
        tuned, general = (load_rwkv(path, LoadOptions(cpu=True, general_path=plain))[0] for plain in (False, True))
        assert tuned.description.startswith("tuned")
        np.testing.assert_allclose(logits_of(tuned), logits_of(general), atol=1e-3)


def test_every_slot_is_freed(tmp_path):
    backend, _ = load_rwkv(random_rwkv(tmp_path / "model.pth", "7"), LoadOptions(cpu=True, cache_size=1e-9))
    free = len(backend.cache._states._free)
    for _ in range(9):
        logits_of(backend)
    assert len(backend.cache._states._free) == free < 40


@pytest.mark.parametrize("version", ["6", "7"])
def test_a_merged_tuned_state_is_used_and_stays_intact(version, tmp_path):
    states = {f"blocks.{layer}.att.time_state": torch.randn(2, 32, 32) for layer in range(2)}
    plain, tuned = (
        load_rwkv(random_rwkv(tmp_path / f"{len(extra)}.pth", version, extra=extra), LoadOptions(cpu=True))[0]
        for extra in ({}, states)
    )
    first = logits_of(tuned)
    assert np.abs(first - logits_of(plain)).max() > 0.05
    np.testing.assert_allclose(logits_of(tuned), first, atol=1e-5)


def test_a_state_file_equals_the_package_with_that_state_merged(tmp_path):
    states = {f"blocks.{layer}.att.time_state": torch.randn(2, 32, 32) for layer in range(2)}
    torch.save(states, tmp_path / "state.pth")
    options = LoadOptions(cpu=True, rwkv_state=tmp_path / "state.pth")
    merged = random_rwkv(tmp_path / "merged.pth", "6", extra=states)
    subprocess.run([sys.executable, "-c", PACKAGE, bytes(TOKENS).decode(), merged], check=True, capture_output=True)
    backend, _ = load_rwkv(random_rwkv(tmp_path / "6.pth", "6"), options)
    np.testing.assert_allclose(logits_of(backend), np.load(f"{merged}.npy"), atol=1e-3)

    seven, _ = load_rwkv(random_rwkv(tmp_path / "7.pth", "7"), replace(options, general_path=True))
    np.testing.assert_allclose(logits_of(load_rwkv(tmp_path / "7.pth", options)[0]), logits_of(seven), atol=1e-3)
    assert torch.equal(seven.open().initial[4], states["blocks.1.att.time_state"])  # not transposed
    with pytest.raises(ModelError, match="not a state for this model, which has 3 layers of 2 heads"):
        load_rwkv(random_rwkv(tmp_path / "other.pth", "7", layers=3), options)


def test_a_recurrent_model_has_no_context_limit(rwkv):
    assert generate_reply(rwkv, "word " * 9000, max_new_tokens=1).result().prompt_tokens > 9000


@pytest.mark.parametrize(
    ("version", "strategy"), [("7", "cpu fp32i8"), ("7", "cpu fp32 *1 -> cpu bf16"), ("4", "cpu fp32i4"), ("4", "fast")]
)
def test_a_strategy_that_the_package_would_ignore_is_refused(version, strategy, tmp_path):
    with pytest.raises(ModelError, match="does not suit"):
        load_model(random_rwkv(tmp_path / "model.pth", version), rwkv_strategy=strategy)


def test_a_split_and_quantised_strategy_runs(tmp_path):
    with load_model(random_rwkv(tmp_path / "model.pth", "4"), rwkv_strategy="CPU fp32i8 *1 -> cpu fp32") as model:
        assert "fp32i8" in model.description
        assert generate_reply(model, "hello", max_new_tokens=3).result().completion_tokens == 3
