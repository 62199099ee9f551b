import os
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from modules.kernels.cpu import compiling
from modules.kernels.cpu.arena import aligned_empty
from modules.kernels.cpu.maths import exp
from modules.kernels.cpu.matmul import PanelMatrix
from modules.kernels.cpu.ops import CpuOps
from modules.kernels.cpu.shortlist import SHORTLISTED
from modules.kernels.cpu.sparse import SparseMatrix
from modules.kernels.cpu.vectors import LANES, PANEL
from modules.kernels.formats.int4 import INT4
from tests.servers import ROOT
from tests.small_models import random_rwkv, random_transformer
from tests.test_quantising import logits
from tests.test_transformers import TOKENS

TYPES = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])


@given(st.integers(1, 70), st.integers(1, 70), st.integers(0, 15), TYPES)
def test_matmul_and_gather_match_torch_at_any_size(rows, columns, tokens, dtype):
    torch.manual_seed(0)
    weight, inputs = torch.randn(rows, columns).to(dtype), torch.randn(tokens, columns)
    matrix = PanelMatrix.of(weight.split(20))
    np.testing.assert_allclose(matrix.multiply(inputs.numpy()), inputs @ weight.float().T, atol=3e-5)
    assert np.array_equal(matrix.gather(np.arange(rows)), weight.float())


@given(st.integers(1, 70), st.integers(1, 300), st.integers(1, 60), TYPES)
def test_the_sparse_matmul_matches_torch_in_any_batch(rows, columns, tokens, dtype):
    torch.manual_seed(0)
    weight, inputs = torch.randn(rows, columns).to(dtype), torch.randn(tokens, columns)
    matrix = SparseMatrix(weight, aligned_empty)
    product = matrix.multiply(inputs.numpy())
    np.testing.assert_allclose(product, inputs.relu().square() @ weight.float().T, atol=2e-4)
    assert np.array_equal(product[-1:], matrix.multiply(inputs[-1:].numpy()))


@given(st.integers(1, 900), st.integers(1, 70), st.integers(0, 3), TYPES)
def test_a_self_drafts_head_scores_its_shortlist_exactly(rows, columns, tokens, dtype):
    torch.manual_seed(0)
    exact, inputs = PanelMatrix.of([torch.randn(rows, columns).to(dtype)]), torch.randn(tokens, columns).numpy()
    quantised = exact.quantised(INT4)
    drafted = CpuOps().draft_head(exact).multiply(inputs)
    for found, right, rounded in zip(drafted, exact.multiply(inputs), quantised.multiply(inputs), strict=True):
        in_whole_panels = rounded[: rows - rows % PANEL]
        favourites = np.flatnonzero((in_whole_panels[:, None] <= in_whole_panels).sum(1) <= SHORTLISTED)
        assert np.array_equal(found[favourites], right[favourites])
        assert ((found == right) | (found == rounded)).all()
        assert (found != rounded).sum() <= SHORTLISTED * PANEL


def test_the_weights_of_zeroed_inputs_are_never_read():
    weight = torch.ones(20, 90).bfloat16()
    weight[:, ::2] = torch.nan
    assert (SparseMatrix(weight, aligned_empty).multiply(np.array([[-1, 2] * 45], np.float32)) == 180).all()


@pytest.mark.parametrize("family", ["llama", "rwkv"])
def test_logits_do_not_depend_on_the_threads(family, tmp_path):
    path = random_rwkv(tmp_path / "model.pth", "7") if family == "rwkv" else random_transformer(tmp_path)
    before, found = numba.get_num_threads(), []
    for count in (1, 3):
        compiling.use_threads(count)
        found.append([logits(path, TOKENS * 3, weights=weights) for weights in ("exact", "int4")])
    compiling.use_threads(before)
    assert np.array_equal(*found)


def test_threads_keep_to_a_containers_quota(tmp_path, monkeypatch):
    monkeypatch.setattr(compiling, "_CONTAINER_QUOTA", quota := tmp_path / "cpu.max")
    before = numba.get_num_threads()
    quota.write_text("150000 100000\n")
    assert compiling.use_threads(64) == 1
    quota.write_text("max 100000\n")
    assert compiling.use_threads(64) == min(numba.config.NUMBA_NUM_THREADS, 64)
    compiling.use_threads(before)


def test_a_token_gets_the_same_result_in_any_batch():
    matrix, inputs = PanelMatrix.of([torch.randn(64, 4096).bfloat16()]), torch.randn(61, 4096).numpy()
    assert np.array_equal(matrix.multiply(inputs), np.concatenate([matrix.multiply(row[None]) for row in inputs]))


def test_packing_in_place_needs_no_second_copy():
    weight = torch.randn(64, 10).bfloat16()
    assert np.shares_memory(PanelMatrix.of([weight], None).panels, weight.view(torch.uint16).numpy())


def test_a_wrong_shape_is_refused_before_memory_is_read():
    with pytest.raises(ValueError, match="cannot multiply"):
        PanelMatrix.of([torch.randn(16, 10).bfloat16()]).multiply(np.ones((1, 11), np.float32))


def test_exp_is_right_to_a_rounding_error():
    values = np.linspace(-86, 87, 2001, dtype=np.float32)
    np.testing.assert_allclose([exp(value) for value in values], np.exp(values.astype(np.float64)), rtol=2e-7)
    assert exp(np.float32(-1e30)) == 0


def test_other_processors_kernels_are_right_too(tmp_path):
    """The vector width that this one lacks, and no instructions but the portable ones, as on ARM."""
    code = """
import sys, pathlib, torch
from modules.kernels.cpu import vectors
vectors.LANES, vectors.PANEL = int(sys.argv[2]), 2 * int(sys.argv[2])
from tests import test_blocks, test_kernels, test_quantising
from tests.test_transformers import LoadOptions, assert_logits_match, load_transformers
folder = pathlib.Path(sys.argv[1])
assert_logits_match(folder, load_transformers(folder, LoadOptions(cpu=True, no_speculation=True))[0])
test_kernels.test_the_sparse_matmul_matches_torch_in_any_batch.hypothesis.inner_test(50, 90, 3, torch.bfloat16)
for format in test_quantising.QUANTISED_FORMATS.values():
    test_quantising.test_a_matmul_matches_the_dequantised_weights_in_any_batch.hypothesis.inner_test(50, 90, 8, format)
    test_quantising.test_the_largest_sums_do_not_overflow_and_zeros_stay_zeros(format)
for kind in test_blocks.BLOCK_FORMATS:
    if kind.name in ("Q8_0", "Q5_1", "Q2_K", "Q4_K", "Q6_K", "IQ4_XS"):  # together they take every branch
        test_blocks.test_a_matmul_matches_the_files_values_in_any_batch(kind)
        test_blocks.test_the_largest_sums_do_not_overflow(kind)
"""
    command, runs = [sys.executable, "-c", code, random_transformer(tmp_path / "model", "qwen3")], []
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    portable = {"NUMBA_CPU_NAME": "generic", "NUMBA_THREADING_LAYER": "workqueue"}
    for lanes, target in [("8", avx2) if LANES == 16 else ("16", {}), ("8", portable)]:
        environment = os.environ | target | {"NUMBA_CACHE_DIR": str(tmp_path / str(len(runs)))}
        runs.append(subprocess.Popen([*command, lanes], env=environment, cwd=ROOT, stderr=subprocess.PIPE, text=True))
    for run in runs:
        _, errors = run.communicate()
        assert run.returncode == 0, errors
