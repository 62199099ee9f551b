import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from modules.kernels.matmul import Matrix
from modules.kernels.rows import exp
from tests.servers import ROOT
from tests.small_models import random_transformer

TYPES = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])


@given(st.integers(1, 70), st.integers(1, 70), st.integers(0, 15), TYPES)
def test_products_and_rows_match_torch_at_any_size(rows, columns, tokens, dtype):
    torch.manual_seed(0)
    weight, inputs = torch.randn(rows, columns).to(dtype), torch.randn(tokens, columns)
    matrix = Matrix.of(weight.split(20))
    np.testing.assert_allclose(matrix.multiply(inputs.numpy()), inputs @ weight.float().T, atol=3e-5)
    assert np.array_equal(matrix.gather(np.arange(rows)), weight.float())


def test_a_token_gets_the_same_result_in_any_company():
    matrix, inputs = Matrix.of([torch.randn(64, 4096).bfloat16()]), torch.randn(61, 4096).numpy()
    assert np.array_equal(matrix.multiply(inputs), np.concatenate([matrix.multiply(row[None]) for row in inputs]))


def test_packing_in_place_needs_no_second_copy():
    weight = torch.randn(64, 10).bfloat16()
    assert np.shares_memory(Matrix.of([weight], None).panels, weight.view(torch.uint16).numpy())


def test_a_wrong_shape_is_refused_before_memory_is_read():
    with pytest.raises(ValueError, match="cannot multiply"):
        Matrix.of([torch.randn(16, 10).bfloat16()]).multiply(np.ones((1, 11), np.float32))


def test_exp_is_right_to_a_rounding_error():
    values = np.linspace(-86, 87, 2001, dtype=np.float32)
    np.testing.assert_allclose([exp(value) for value in values], np.exp(values.astype(np.float64)), rtol=2e-7)
    assert exp(np.float32(-1e30)) == 0


@pytest.mark.parametrize(
    ("lanes", "environment"), [(16, {}), (8, {"NUMBA_CPU_NAME": "generic", "NUMBA_THREADING_LAYER": "workqueue"})]
)
def test_other_processors_kernels_are_right_too(lanes, environment, tmp_path):
    code = f"""
import sys, pathlib, torch
from modules.kernels import vectors
vectors.LANES, vectors.PANEL = {lanes}, {2 * lanes}
from tests.test_transformers import LoadOptions, assert_logits_match, load_transformers
folder = pathlib.Path(sys.argv[1])
assert_logits_match(folder, load_transformers(folder, LoadOptions(cpu=True))[0])
"""
    command = [sys.executable, "-c", code, random_transformer(tmp_path / "model", "qwen3")]
    environment = os.environ | environment | {"NUMBA_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
