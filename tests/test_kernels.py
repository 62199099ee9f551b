import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from modules.backends.packed import Panels
from tests.servers import ROOT


@given(st.integers(1, 70), st.integers(1, 70), st.integers(0, 15), st.sampled_from([torch.bfloat16, torch.float16]))
def test_products_and_rows_match_torch_at_any_size(rows, columns, tokens, dtype):
    torch.manual_seed(0)
    weight, inputs = torch.randn(rows, columns).to(dtype), torch.randn(2, tokens, columns)
    panels = Panels(weight.clone())
    torch.testing.assert_close(panels.linear(inputs), inputs @ weight.float().T, atol=2e-5, rtol=1e-5)
    assert torch.equal(panels.gather(torch.arange(rows)), weight.float())


def test_a_token_gets_the_same_result_in_any_company():
    panels, inputs = Panels(torch.randn(64, 4096).bfloat16()), torch.randn(61, 4096)
    assert torch.equal(panels.linear(inputs), torch.cat([panels.linear(row[None]) for row in inputs]))


def test_packing_needs_no_second_copy():
    weight = torch.randn(64, 10).bfloat16()
    assert np.shares_memory(Panels(weight)._panels, weight.view(torch.uint16).numpy())


def test_a_wrong_shape_is_refused_before_memory_is_read():
    with pytest.raises(ValueError, match="cannot multiply"):
        Panels(torch.randn(16, 10).bfloat16()).linear(torch.randn(1, 11))


@pytest.mark.parametrize(
    ("lanes", "environment"), [(16, {}), (8, {"NUMBA_CPU_NAME": "generic", "NUMBA_THREADING_LAYER": "workqueue"})]
)
def test_other_processors_kernels_are_right_too(lanes, environment, tmp_path):
    code = f"""
import numpy as np
from modules.kernels import matmul as kernel
kernel.LANES, kernel.PANEL = {lanes}, {2 * lanes}
random = np.random.default_rng(0)
bits = (random.normal(size=(45, 23)).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
inputs = random.normal(size=(13, 23)).astype(np.float32)
expected = inputs @ (bits.astype(np.uint32) << 16).view(np.float32).T
np.testing.assert_allclose(kernel.matmul(kernel.pack(bits), inputs)[:, :45], expected, atol=1e-5)
"""
    environment = os.environ | environment | {"NUMBA_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", code], env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
