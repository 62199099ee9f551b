"""The GGUF reader on whole, split, damaged and hostile files."""

import random
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from modules.backends.gguf_runner import choose_runner
from modules.core.load_options import LoadOptions
from modules.errors import ModelError
from modules.kernels.formats.registry import BLOCK_FORMATS
from modules.loader import load_model
from modules.models.stores.entry import Entry
from modules.ui.models.listing import _fit
from modules.weights.checkpoints.sizes import footprint
from modules.weights.gguf.checkpoint import GgufCheckpoint
from modules.weights.gguf.file import FLOAT_TYPES, GgufFile, can_dequantise
from modules.weights.gguf.header import read_header
from tests.gguf_files import convert
from tests.servers import ROOT
from tests.small_models import random_transformer

OURS = LoadOptions(loader="tokenloom", cpu=True)
LAST = b"output_norm.weight"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return random_transformer(tmp_path_factory.mktemp("llama"), hidden_size=64, intermediate_size=256)


@pytest.fixture(scope="module")
def whole(folder):
    return convert(folder, folder / "whole.gguf", Type.Q4_0)


def after(name, skip, layout, *values):
    """Returns an edit that writes values at some bytes past the end of a key's or a tensor's name."""

    def edit(data):
        start = data.index(name) + len(name) + skip
        return data[:start] + struct.pack(layout, *values) + data[start + struct.calcsize(layout) :]

    return edit


def test_metadata_and_tensors_equal_the_gguf_packages(folder, tmp_path):
    extra = {"general.tags": ["é", "", "🦉"], "notes.scores": [0.5, -1.5], "notes.flags": [True, False], "notes.n": -3}
    path = convert(folder, tmp_path / "m.gguf", Type.Q5_1, extra)
    theirs, ours = gguf.GGUFReader(path), GgufFile(path)
    expected = {key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    assert {key: each.tolist() if hasattr(each, "tolist") else each for key, each in ours.metadata.items()} == expected
    assert isinstance(ours.metadata["notes.scores"], np.ndarray)
    assert {name: (each.type, each.shape, ours.read(name).tobytes()) for name, each in ours.tensors.items()} == {
        each.name: (each.tensor_type, tuple(each.shape[::-1]), each.data.tobytes()) for each in theirs.tensors
    }


def test_the_parts_of_a_split_file_are_one_model_and_each_must_be_its_own(folder, whole, tmp_path):
    first = convert(folder, tmp_path / "m.gguf", Type.Q4_0, split_max_tensors=8, small_first_shard=True)
    split, one = GgufFile(first), GgufFile(whole)
    _, second, third, _ = split.paths
    assert {name: split.read(name).tobytes() for name in split.tensors} == {
        name: one.read(name).tobytes() for name in one.tensors
    }
    (renamed := tmp_path / "renamed.gguf").write_bytes(first.read_bytes())
    third.write_bytes(second.read_bytes())
    for path, cause in [(renamed, "part 1 of 4"), (second, "part 2 of 4"), (first, f"{third.name} is part 2 of 4")]:
        with pytest.raises(ModelError, match=cause):
            GgufFile(path)
    third.unlink()
    with pytest.raises(ModelError, match=f"{third.name} is missing"):
        GgufFile(first)


DAMAGE = {
    "ends before its header": lambda data: data[:300],
    "ends before the tensor output_norm": lambda data: data[:-1],
    "version 1,": after(b"GGUF", 0, "<I", 1),
    "version 4,": after(b"GGUF", 0, "<I", 4),
    "big-endian": after(b"GGUF", 0, ">I", 3),
    "claims 18,446,744,073,709,551,615 tensors": after(b"GGUF", 4, "<Q", 2**64 - 1),
    "4,294,967,296 metadata keys": after(b"GGUF", 12, "<Q", 2**32),
    "the file ends before its header does": after(b"general.architecture", 4, "<Q", 2**63),
    "a list of 1,099,511,627,776 strings": after(b"ggml.tokens", 8, "<Q", 2**40),
    "unknown type 9": after(b"ggml.tokens", 4, "<I", 9),  # lists within lists
    "unknown type 77": after(b"general.architecture", 0, "<I", 77),
    "has 1,000 dimensions": after(LAST, 0, "<I", 1000),
    "ends before the tensor token_embd": after(b"token_embd.weight", 4, "<QQ", 2**62, 2**62),
    "not whole blocks": after(b"token_embd.weight", 4, "<Q", 63),
    "has an unknown type": after(LAST, 12, "<I", 200),
    "has the type I32": after(LAST, 12, "<I", Type.I32),
    "overlap": after(LAST, 16, "<Q", 32),
    "not aligned": after(LAST, 16, "<Q", 1),
    "ends before the tensor": after(LAST, 16, "<Q", 2**64 - 32),
    "has blk.0.ffn_up.weight twice": lambda data: data.replace(b"blk.1.ffn_up", b"blk.0.ffn_up"),
    "claims 4,000,000,000 layers": after(b"block_count", 4, "<I", 4_000_000_000),
    "lacks the tensor blk.2.attn_norm": after(b"block_count", 4, "<I", 3),
    "claims only 1 layers": after(b"block_count", 4, "<I", 1),
    "attention.head_count is 0": after(b"head_count", 4, "<I", 0),
    "cannot share 3 KV heads": after(b"head_count_kv", 4, "<I", 3),
    "metadata calls for": after(b"feed_forward_length", 4, "<I", 2**31 - 1),
    "rms_epsilon is nan": after(b"rms_epsilon", 4, "<f", float("nan")),
    "freq_base is 1.": after(b"freq_base", 4, "<f", 1),
    "has no context_length": lambda data: data.replace(b"llama.context_length", b"other.context_length"),
    "261 tokens, and embeddings for 100": after(b"token_embd.weight", 12, "<Q", 100),
    "names no architecture": lambda data: data.replace(b"general.architecture", b"general.architectur\n"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named_by_the_listing_and_by_a_load(cause, whole, tmp_path):
    (path := tmp_path / "m.gguf").write_bytes(DAMAGE[cause](whole.read_bytes()))
    assert cause in _fit(Entry("model", path), OURS, 10**9)["damage"]
    with pytest.raises(ModelError, match=cause):
        load_model(path, loader="tokenloom")


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"general.alignment": 0}, "alignment is 0"),
        ({"general.alignment": "32"}, "alignment is 32"),
        ({"general.type": "adapter"}, "not a language model"),
        ({"general.architecture": "clip"}, "not a language model"),
        ({"split.tensors.count": 21}, "should have 21"),
    ],
)
def test_a_file_that_no_runner_could_use_is_refused_before_any_starts(metadata, cause, folder, tmp_path):
    with pytest.raises(ModelError, match=cause):
        choose_runner(convert(folder, tmp_path / "m.gguf", metadata=metadata), LoadOptions(loader="llama.cpp"))


def test_a_huge_length_is_refused_although_the_file_is_that_long(whole, tmp_path):
    with (path := tmp_path / "sparse.gguf").open("wb") as file:
        file.write(after(b"general.architecture", 4, "<Q", 2**29)(whole.read_bytes()))
        file.truncate(2**30)
    with pytest.raises(ModelError, match="header is too large"):
        read_header(path)


def test_a_file_that_is_cut_while_it_loads_is_refused(whole, tmp_path):
    (path := tmp_path / "m.gguf").write_bytes(whole.read_bytes())
    file = GgufFile(path)
    path.write_bytes(whole.read_bytes()[:-1])
    with pytest.raises(ModelError, match="ends before"):
        file.read(LAST.decode())


def test_a_fuzzed_header_is_refused_in_one_line_or_gives_readable_tensors(whole, tmp_path):
    original, generator, outcomes = whole.read_bytes(), random.Random(0), set()
    end = min(tensor.offset for tensor in read_header(whole).tensors.values())
    tokens = range(original.index(b"<0x01>"), original.index(b"<0xFE>"))  # most of the header, and all alike
    places = [place for place in range(end) if place not in tokens]
    for case in range(1500):
        data = bytearray(original)
        for place in generator.sample(places, generator.randint(1, 3)):
            width = generator.choice((1, 1, 4, 8))
            value = generator.choice((0, 1, 9, 2 ** (8 * width - 1), 256**width - 1, generator.getrandbits(8 * width)))
            data[place : place + width] = value.to_bytes(width, "little")
        (path := tmp_path / f"{case}.gguf").write_bytes(data if case % 20 else data[: generator.randrange(end)])
        try:
            kind, message, _ = choose_runner(path, OURS)
            assert footprint(path, on_cpu=True).exact < 40 * len(data)
            if kind == "tuned":
                checkpoint = GgufCheckpoint(GgufFile(path))
                assert all(checkpoint.read(name).shape == shape for name, shape in checkpoint.shapes.items())
        except ModelError as error:
            kind, message = "refused", str(error)
        assert message.isprintable() and len(message) < 300
        outcomes.add(kind)
        path.unlink()
    assert outcomes == {"refused", "none", "general", "tuned"}


def test_the_footprint_is_the_files_size_but_for_types_without_a_kernel(folder, whole, tmp_path):
    plain = footprint(whole, on_cpu=True)
    assert 0.85 < plain.exact / whole.stat().st_size < 1
    assert plain.size("int8") == plain.exact
    assert footprint(whole, on_cpu=True, general_path=True).exact == plain.exact
    assert footprint(whole, on_cpu=False, general_path=True).exact == 2 * GgufFile(whole).count
    for type in set(filter(can_dequantise, Type)) - FLOAT_TYPES.keys():
        blocks = np.zeros(gguf.quant_shape_to_byte_shape((64, 256), type), np.uint8)
        path = convert(folder, tmp_path / type.name, Type.Q4_0, tensors={"blk.0.ffn_down.weight": (blocks, type)})
        expected = blocks.size if type in BLOCK_FORMATS else 64 * 256 * 8.5 / 8
        assert footprint(path, on_cpu=True).exact - plain.exact == expected - 64 * 256 * 4.5 / 8, type.name


def test_choosing_a_runner_imports_no_torch_and_a_tuned_load_no_transformers(whole):
    code = f"""
import sys, pathlib
from modules.ui.models.listing import _fit, Entry, LoadOptions
assert _fit(Entry("model", pathlib.Path({str(whole)!r})), LoadOptions(), 10**9)["fits_as"] == "exact"
assert "torch" not in sys.modules
from tokenloom import load_model
load_model({str(whole)!r}, cpu=True).close()
assert "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_quantised_rows_come_back_in_transformers_order_with_their_own_bytes(folder, tmp_path):
    from safetensors.torch import load_file

    def mixed(name):
        return Type.Q8_0 if "attn_k" in name else Type.BF16 if "attn_v" in name else Type.Q4_1

    checkpoint = GgufCheckpoint(GgufFile(convert(folder, tmp_path / "m.gguf", mixed)))
    for name, tensor in load_file(folder / "model.safetensors").items():
        part = checkpoint.read(name, tuple(tensor.shape))
        if isinstance(part, torch.Tensor):
            assert (tensor.ndim == 1 or "v_proj" in name) and part.to(tensor.dtype).equal(tensor)
        else:
            assert part.data.flags.c_contiguous
            np.testing.assert_array_equal(part.data, gguf.quantize(tensor.float().numpy(), part.type))
