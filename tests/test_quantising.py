import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from modules.backends.contract import BatchItem
from modules.backends.rwkv_loading import load_rwkv
from modules.backends.transformers_loading import load_transformers
from modules.core.load_options import LoadOptions
from modules.engine.logprobs import log_softmax
from modules.errors import InputError, ModelError
from modules.kernels.cpu.matmul import PanelMatrix
from modules.kernels.formats.int4 import INT4
from modules.kernels.formats.registry import QUANTISED_FORMATS
from modules.loader import load_model
from modules.weights.download.hub import fetch_model
from modules.weights.safetensors_reader import Weights
from tests.small_models import SMOL, random_rwkv, random_transformer
from tests.test_transformers import TOKENS

FORMATS = st.sampled_from(list(QUANTISED_FORMATS.values()))
EVERY_FORMAT = pytest.mark.parametrize("format", QUANTISED_FORMATS.values(), ids=QUANTISED_FORMATS)


def logits(path, tokens=TOKENS[:40], **options):
    load = load_rwkv if path.is_file() else load_transformers
    backend, _ = load(path, LoadOptions(cpu=True, no_speculation=True, **options))
    return backend.forward([BatchItem(backend.open(), [token % 256 for token in tokens], len(tokens))])[0]


def error(found, true):
    return np.linalg.norm(found - true) / np.linalg.norm(true)


@given(st.integers(1, 70), st.integers(1, 100), st.integers(1, 15), FORMATS)
def test_a_matmul_matches_the_dequantised_weights_in_any_batch(rows, columns, tokens, format):
    torch.manual_seed(0)
    weight, inputs = torch.randn(rows, columns).bfloat16(), torch.randn(tokens, columns).numpy()
    matrix = PanelMatrix.of([weight]).quantised(format)
    rounded, product = matrix.gather(np.arange(rows)), matrix.multiply(inputs)
    assert np.abs(rounded - weight.float().numpy()).max() <= weight.abs().max().item() * 4.8 / 2**format.bits
    slack = (
        np.abs(rounded / matrix.column_scales).sum(1)
        * np.abs(inputs * matrix.column_scales).max()
        / {12: 4000, 8: 200}[format.input_bits]
    )  # half a step of the inputs
    assert (np.abs(product - inputs @ rounded.T) <= slack + 1e-5).all()
    assert np.array_equal(product, np.concatenate([matrix.multiply(row[None]) for row in inputs]))


@EVERY_FORMAT
def test_the_largest_sums_do_not_overflow_and_zeros_stay_zeros(format):
    weight = torch.tensor([[1.0] * 64, [-1.0] * 64, [0.0] * 64, [-1.0] + [0.88] * 63]).bfloat16()
    inputs = np.array([[3.0] * 64, [-3.0] * 64, [0.0] * 64, [3.0, 3.0, -3.0, -3.0] * 16], np.float32)
    matrix = PanelMatrix.of([weight]).quantised(format)
    np.testing.assert_allclose(matrix.multiply(inputs), inputs @ weight.float().numpy().T, atol=2)


@EVERY_FORMAT
def test_the_weights_are_closer_than_llama_cpps_rounding(format):
    from gguf import GGMLQuantizationType, quants

    weight, kind = torch.randn(64, 512).bfloat16(), GGMLQuantizationType[f"Q{format.bits}_0"]
    true = weight.float().numpy()
    theirs = quants.dequantize(quants.quantize(true, kind), kind)
    assert error(PanelMatrix.of([weight]).quantised(format).gather(np.arange(64)), true) < error(theirs, true)


def test_small_columns_with_large_inputs_keep_their_precision():
    sizes = torch.tensor([1.0, 0.01] * 32)
    weight, inputs = (torch.randn(64, 64) * sizes).bfloat16(), (torch.randn(8, 64) / sizes).numpy()
    assert error(PanelMatrix.of([weight]).quantised(INT4).multiply(inputs), inputs @ weight.float().numpy().T) < 0.1


def test_a_real_model_loses_little():
    folder, found = fetch_model(SMOL, lambda _: None), []
    for weights in ("exact", "int8", "int5", "int4"):
        backend, tokenizer = load_transformers(folder, LoadOptions(cpu=True, weights=weights, no_speculation=True))
        tokens = tokenizer.encode("The ferry left at dawn, and nobody on board knew how wide the river had grown. " * 2)
        found.append(
            np.array(list(map(log_softmax, backend.forward([BatchItem(backend.open(), tokens, len(tokens))])[0])))
        )
    int8, int5, int4 = ((np.exp(found[0]) * (found[0] - near)).sum(1).mean() for near in found[1:])
    assert 0 < int8 < 0.005 < int5 < int4 / 2 < 0.2


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt_neox", "mixtral", "4", "6", "7"])
def test_every_path_quantises(kind, tmp_path):
    path = random_rwkv(tmp_path / "model.pth", kind) if kind.isdigit() else random_transformer(tmp_path, kind)
    exact = logits(path)
    assert 0 < 4 * error(logits(path, weights="int8"), exact) < error(logits(path, weights="int4"), exact) < 0.75


def test_a_float16_cache_is_half_the_size_and_nearly_the_same(tmp_path):
    random_transformer(tmp_path)
    cases = ({}, {"cache_type": "float16"}, {"weights": "int8"}, {"weights": "int8", "cache_type": "float32"})
    sizes = [load_transformers(tmp_path, LoadOptions(cpu=True, **case))[0].cache_bytes(1) for case in cases]
    assert sizes == pytest.approx([sizes[0], sizes[0] / 2, sizes[0] / 2, sizes[0]], rel=0.01)
    assert 0 < error(logits(tmp_path, TOKENS, cache_type="float16"), logits(tmp_path, TOKENS)) < 0.005


def test_quantised_weights_are_kept_until_the_checkpoint_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache := tmp_path / "cache"))
    folder, read, names = random_transformer(tmp_path / "model"), Weights.read, []
    monkeypatch.setattr(Weights, "read", lambda self, name, shape: names.append(name) or read(self, name, shape))
    first = logits(folder, weights="int4")
    files = [path for path in cache.rglob("*") if path.is_file()]
    names.clear()
    assert np.array_equal(logits(folder, weights="int4"), first)
    assert all("norm" in name for name in names)

    for path, size in zip(files, (0, 50, 200), strict=False):
        os.truncate(path, size)
    assert np.array_equal(logits(folder, weights="int4"), first)

    random_transformer(folder, initializer_range=0.3)
    assert not np.allclose(logits(folder, weights="int4"), first)
    assert sum(path.is_file() for path in cache.rglob("*")) == len(files)


def test_a_cache_that_cannot_be_written_costs_one_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert np.isfinite(logits(random_transformer(tmp_path / "model"), weights="int8")).all()
    assert caplog.text.count("cannot be kept") == 1


def test_weights_that_cannot_be_honoured_are_refused(tmp_path):
    with pytest.raises(InputError, match="weights must be one of: exact, int8, int5, int4"):
        load_model(SMOL, weights="int3")
    with pytest.raises(ModelError, match="needs the tuned forward"):
        load_model(random_rwkv(tmp_path / "model.pth", "5.2"), weights="int8")
