import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType

from modules.kernels.cpu.matmul import PanelMatrix, stack
from modules.kernels.formats.blocks import Blocks, dense
from modules.kernels.formats.registry import BLOCK_FORMATS
from modules.weights.checkpoints import sizes
from modules.weights.gguf.file import FLOAT_TYPES

EVERY_TYPE = pytest.mark.parametrize("kind", BLOCK_FORMATS, ids=lambda kind: kind.name)


def random_blocks(kind, rows, columns=512, seed=0):
    """Random bytes, drawn again where a block's scale is not a number or is absurd."""
    (width, size), rng = gguf.GGML_QUANT_SIZES[kind], np.random.default_rng(seed)
    data = rng.integers(0, 256, (40 * rows * columns // width, size), np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(data, kind)).max(1)
    return Blocks(kind, data[(peaks > 1e-5) & (peaks < 300)][: rows * columns // width].reshape(rows, -1))


def whole_inputs(tokens, columns):
    """Inputs that 8 bits hold exactly, with another scale in each group, so that the product has no slack."""
    rng = np.random.default_rng(0)
    levels = rng.integers(-127, 128, (tokens, columns // 32, 32))
    levels[..., [3, 19]] = [-128, -128]
    return (levels * 2.0 ** rng.integers(-9, -6, (tokens, columns // 32, 1))).astype(np.float32).reshape(tokens, -1)


def assert_product(found, inputs, weights):
    slack = 1e-5 * np.abs(inputs) @ np.abs(weights).T
    assert (np.abs(found - inputs.astype(np.float64) @ weights.T) <= slack).all()


@EVERY_TYPE
def test_a_files_values_are_kept_in_about_its_size(kind):
    blocks = random_blocks(kind, 96)
    matrix, rows = stack([blocks]), np.random.default_rng(0).permutation(96)
    assert np.array_equal(matrix.gather(rows), blocks.dequantise().numpy()[rows])
    assert blocks.data.nbytes <= matrix.panels.nbytes <= 1.04 * blocks.data.nbytes


@EVERY_TYPE
def test_a_matmul_matches_the_files_values_in_any_batch(kind):
    blocks, inputs = random_blocks(kind, 45), whole_inputs(23, 512)
    matrix = stack([blocks])
    product = matrix.multiply(inputs)
    assert_product(product, inputs, blocks.dequantise().numpy())
    for count in range(1, 10):
        assert np.array_equal(matrix.multiply(inputs[-count:]), product[-count:])


@EVERY_TYPE
def test_the_largest_sums_do_not_overflow(kind):
    template, format = random_blocks(kind, 1).data, BLOCK_FORMATS[kind]
    size = gguf.GGML_QUANT_SIZES[kind][1]
    bits, places = np.unpackbits(template.reshape(-1, size), 1, bitorder="little"), np.arange(8 * size).reshape(-1, 8)
    rows = []
    for level in (0, 7, 15, 127, 128, 255):
        bits[:, format.fields(places).levels] = level >> np.arange(format.bits) & 1
        rows.append(np.packbits(bits, 1, bitorder="little").ravel())
    blocks, inputs = Blocks(kind, np.array(rows)), np.array([[127] * 512, [-127] * 512], np.float32)
    assert_product(stack([blocks]).multiply(inputs), inputs, blocks.dequantise().numpy())


def test_types_may_differ_within_a_matrix():
    kinds, inputs = (GGMLQuantizationType[name] for name in ("Q4_K", "Q4_K", "Q6_K")), whole_inputs(5, 512)
    parts = [random_blocks(kind, rows, seed=rows) for kind, rows in zip(kinds, (40, 24, 7), strict=True)]
    parts.insert(2, torch.randn(33, 512).half())
    weights, matrix = torch.cat([dense(part).float() for part in parts]).numpy(), stack(parts)
    assert_product(product := matrix.multiply(inputs), inputs, weights)
    assert np.array_equal(matrix.multiply(inputs, onto=product.copy()), 2 * product)
    assert np.array_equal(matrix.gather(np.array([103, 0, 64])), weights[[103, 0, 64]])


@pytest.mark.parametrize("name", ["IQ2_XXS", "IQ3_S", "TQ1_0"])
def test_any_other_type_runs_at_8_bits(name):
    blocks = random_blocks(GGMLQuantizationType[name], 40)
    matrix, true = stack([blocks]), blocks.dequantise().numpy()
    assert isinstance(matrix, PanelMatrix) and matrix.format.bits == 8
    assert np.linalg.norm(matrix.gather(np.arange(40)) - true) < 0.01 * np.linalg.norm(true)


def test_the_memory_check_knows_which_types_grow_to_8_bits():
    unpackable = {kind for kind in GGMLQuantizationType if kind in gguf.quants._type_traits} - FLOAT_TYPES.keys()
    assert {
        kind for kind in unpackable if kind.name.startswith(sizes._REQUANTISED)
    } == unpackable - BLOCK_FORMATS.keys()


def test_an_input_that_is_not_a_number_reaches_the_result():
    inputs = whole_inputs(2, 512)
    inputs[0, 77] = np.nan
    product = stack([random_blocks(GGMLQuantizationType.Q4_K, 32)]).multiply(inputs)
    assert np.isnan(product[0]).all() and np.isfinite(product[1]).all()


def test_inputs_are_rounded_more_closely_than_llama_cpp_rounds_them():
    kind, inputs = GGMLQuantizationType.Q8_0, np.random.default_rng(0).laplace(size=(200, 64)).astype(np.float32)
    ours = stack([Blocks(kind, gguf.quantize(127 * np.eye(64, dtype=np.float32), kind))]).multiply(inputs) / 127
    theirs = gguf.dequantize(gguf.quantize(inputs, kind), kind)
    assert np.square(ours - inputs).sum() < 0.93 * np.square(theirs - inputs).sum()
