"""The tuned families beyond Llama's own layers: against transformers, from GGUF files, and in the engine."""

import json
import shutil

import numpy as np
import psutil
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from platformdirs import user_cache_path
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from modules.backends.architectures.registry import RWKV_VERSIONS
from modules.backends.architectures.rwkv import Rwkv
from modules.backends.contract import BatchItem
from modules.backends.packer import Packer
from modules.backends.transformers_loading import load_transformers
from modules.backends.tuned import TunedBackend
from modules.core.load_options import LoadOptions
from modules.errors import ModelError
from modules.kernels.cpu.ops import CpuOps
from modules.loader import load_model
from modules.text_generation import generate_reply
from modules.weights.checkpoints import sizes
from modules.weights.gguf.file import GgufFile
from modules.weights.rwkv_checkpoint import RwkvCheckpoint, inspect_checkpoint
from tests.families import FAMILIES, LONG_ROPE, YARN, random_model
from tests.gguf_files import convert, convert_rwkv
from tests.small_models import random_rwkv
from tests.test_engine import cold, run_random_mix, write
from tests.test_gguf_engine import backend_of, logits_of
from tests.test_quantising import error
from tests.test_speculation import machine, speculating  # noqa: F401
from tests.test_transformers import TOKENS, assert_logits_match, reference_logits

EVERY_FAMILY = pytest.mark.parametrize("family", FAMILIES)


def tuned(folder, **options):
    backend, _ = load_transformers(folder, LoadOptions(cpu=True, no_speculation=True, **options))
    assert backend.path == "tuned", backend.description
    return backend


@pytest.mark.parametrize(
    ("family", "config"),
    [
        *((family, {}) for family in FAMILIES),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 9, "no_rope_layer_interval": 2}),
        ("gemma3_text", {"query_pre_attn_scalar": 7, "attention_bias": True}),
        ("gemma3_text", {"final_logit_softcapping": 3.0}),
        ("phi3", {"partial_rotary_factor": 0.5}),
        ("gpt_oss", {"swiglu_limit": 0.5}),
        ("qwen3_5_text", {"linear_key_head_dim": 20, "linear_value_head_dim": 64, "attention_bias": True}),
        ("lfm2", {"block_auto_adjust_ff_dim": False, "conv_L_cache": 20}),
        ("lfm3", {"use_sandwich_norm": False, "use_attention_gate": False}),
        ("mixtral", {"sliding_window": 9, "num_experts_per_tok": 5}),
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 9}),
    ],
)
def test_the_tuned_forward_matches_transformers(family, config, tmp_path):
    assert_logits_match(tmp_path, tuned(random_model(tmp_path, family, **config)))


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "qwen3_moe"])
def test_experts_load_from_the_layout_that_transformers_has_in_memory(family, tmp_path):
    folder = random_model(tmp_path, family)
    expected = logits_of(tuned(folder))
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(folder, save_original_format=False)
    assert np.array_equal(logits_of(tuned(folder)), expected)


@EVERY_FAMILY
def test_a_gguf_matches_the_checkpoint_that_was_converted(family, tmp_path):
    path = convert(random_model(tmp_path, family), tmp_path / "m.gguf", Type.BF16)
    assert assert_logits_match(tmp_path, backend_of(path, no_speculation=True)).path == "tuned"


def test_experts_keep_their_block_types_even_where_those_differ(tmp_path):
    folder = random_model(tmp_path, "granitemoe", initializer_range=0.05)
    path = convert(folder, tmp_path / "m.gguf", lambda name: Type.Q5_1 if "up_exps" in name else Type.Q8_0)
    backend = backend_of(path)
    assert [matrix.format.name for matrix in backend._network._layers[0].rest[0].block.experts[:3]] == [
        "Q8_0",
        "Q5_1",
        "Q8_0",
    ]
    assert 0 < error(logits_of(backend), logits_of(tuned(folder))) < 0.1


@pytest.mark.parametrize("weights", ["exact", "int8"])
def test_a_tokens_experts_do_not_depend_on_its_batch(weights, tmp_path):
    backend = tuned(random_model(tmp_path, "qwen3_moe"), weights=weights)
    [whole], cache = backend.forward([BatchItem(backend.open(), TOKENS, len(TOKENS))]), backend.open()
    backend.forward([BatchItem(cache, TOKENS[:-9], 0)])
    assert np.array_equal([backend.forward([BatchItem(cache, [token], 1)])[0][0] for token in TOKENS[-9:]], whole[-9:])


def test_experts_that_were_not_chosen_are_never_read(tmp_path):
    backend = tuned(random_model(tmp_path, "qwen3_moe", dtype=torch.float32))
    [expected], needed = backend.forward([BatchItem(backend.open(), [7], 1)]), 0
    for panels in backend._network._layers[0].rest[0].block.experts.down.panels.reshape(40, -1):
        kept, panels[:] = panels.copy(), np.nan
        if not np.array_equal(backend.forward([BatchItem(backend.open(), [7], 1)])[0], expected):
            panels[:], needed = kept, needed + 1
    assert needed == 3


@EVERY_FAMILY
def test_batched_warm_and_speculating_it_writes_what_cold_runs_do(family, tmp_path, machine):  # noqa: F811
    random_model(tmp_path / "model", family)
    with speculating(tmp_path, "model", "self-draft") as model, cold(tmp_path, "model") as fresh:
        run_random_mix(model, fresh, seed=len(family), rounds=12)
        assert model.backend.path == "tuned" and model.drafted


@pytest.mark.parametrize(
    ("family", "config", "reason"),
    [
        ("mixtral", {"intermediate_size": 72}, "multiples of 32"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("qwen3_5_text", {"linear_value_head_dim": 20}, "multiples of 32"),
        ("gemma3_text", {"hidden_activation": "gelu"}, "gelu"),
    ],
)
def test_what_a_family_does_not_know_takes_the_general_path(family, config, reason, tmp_path):
    backend, _ = load_transformers(random_model(tmp_path, family, **config), LoadOptions(cpu=True))
    assert backend.path == "general"
    assert any(words in backend.description for words in reason.split("|"))


def test_a_gguf_may_state_which_of_smollm3s_layers_have_rope(tmp_path):
    folder, pattern = random_model(tmp_path, "smollm3", no_rope_layer_interval=2), [True, False] * 2 + [True]
    path = convert(folder, tmp_path / "m.gguf", Type.BF16, {"smollm3.attention.rope_pattern": pattern})
    assert assert_logits_match(folder, backend_of(path, no_speculation=True)).path == "tuned"


@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on PATH")
@EVERY_FAMILY
def test_llama_cpp_agrees_on_the_same_file(family, tmp_path):
    # llama.cpp ignores Phi 3's sliding window, and always truncates YaRN's ramp.
    changes = {"phi3": {"sliding_window": None}, "gpt_oss": {"rope_parameters": dict(YARN)}}.get(family, {})
    folder = random_model(tmp_path / "m", family, **changes)
    assert_llama_cpp_agrees(
        convert(folder, tmp_path / "m.gguf", Type.F32, {"gpt-oss.rope.scaling.yarn_truncate": True})
    )


def assert_llama_cpp_agrees(path, prompt=TOKENS):
    found = []
    for loader in ("tokenloom", "llama.cpp"):
        try:
            model = load_model(path, loader=loader, cpu=True, ctx_size=256, no_speculation=True)
        except ModelError as error:
            if "unknown model architecture" in str(error):
                pytest.skip("this llama-server is older than the family")
            raise
        with model:
            only_letters = dict.fromkeys(range(128, 3 + 256), -100)  # llama-server holds back part of a character
            reply = generate_reply(model, prompt, temperature=0, max_new_tokens=1, logprobs=0, logit_bias=only_letters)
            found += reply.result().logprobs
    assert found[0].id == found[1].id
    assert found[0].logprob == pytest.approx(found[1].logprob, abs=0.02)


def test_longrope_from_a_gguf_matches_on_both_sides_of_its_switch(tmp_path):
    folder = random_model(tmp_path, "phi3", rope_parameters=dict(LONG_ROPE), original_max_position_embeddings=64)
    backend = backend_of(convert(folder, tmp_path / "m.gguf", Type.BF16), no_speculation=True)
    items = [
        BatchItem(backend.open(), TOKENS[:length], 9, long_rope=length > backend.rope_switch) for length in (64, 65)
    ]
    for item, logits in zip(items, backend.forward(items), strict=True):
        np.testing.assert_allclose(logits, reference_logits(folder, item.tokens)[-9:], atol=5e-4)


def test_layers_that_read_anothers_cache_skip_the_tokens_that_need_no_logits(tmp_path, monkeypatch):
    backend, rows = tuned(random_model(tmp_path, "gemma4_text")), []
    attend = CpuOps.attend
    monkeypatch.setattr(CpuOps, "attend", lambda ops, qkv, *more: rows.append(len(qkv)) or attend(ops, qkv, *more))
    found = backend.forward(
        [BatchItem(backend.open(), TOKENS[:length], count) for length, count in [(90, 2), (9, 0), (30, 1)]]
    )
    np.testing.assert_allclose(np.concatenate(found), reference_logits(tmp_path)[[88, 89, 29]], atol=5e-4)
    assert rows == [129, 129, 3, 3]


def test_qwens_merged_projections_load_on_both_paths(tmp_path):
    folder = random_model(tmp_path, "qwen3_5_text")
    apart, merged = GgufFile(convert(folder, tmp_path / "apart.gguf", Type.F32)), {}
    for layer in (0, 2):
        for both, names in {
            "attn_qkv_gate": ("attn_qkv", "attn_gate"),
            "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
        }.items():
            stored = [f"blk.{layer}.{name}.weight" for name in names]
            joined = np.concatenate([apart.read(name) for name in stored]).view(np.float32)
            merged |= {f"blk.{layer}.{both}.weight": torch.from_numpy(joined), **dict.fromkeys(stored)}
    path = convert(folder, tmp_path / "merged.gguf", Type.F32, tensors=merged)
    for general_path in (False, True):
        assert_logits_match(folder, backend_of(path, no_speculation=True, general_path=general_path))


def test_gpt_oss_keeps_mxfp4_as_it_is(tmp_path):
    path = random_model(tmp_path, "gpt_oss") / "model.safetensors"
    plain, packed = load_file(path), {}
    for name, weight in plain.items():
        packed[name] = weight
        if name.endswith("_proj") and "experts" in name:
            shape = (len(weight), weight.shape[2], weight.shape[1] // 32)
            blocks, scales = (
                torch.randint(256, (*shape, 16), dtype=torch.uint8),
                torch.randint(121, 124, shape, dtype=torch.uint8),
            )
            del packed[name]
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            plain[name] = convert_moe_packed_tensors(blocks, scales).contiguous()
    save_file(plain, path)
    expected, config = reference_logits(tmp_path).numpy(), tmp_path / "config.json"
    save_file(packed, path)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}))
    backend = tuned(tmp_path, weights="int4")
    assert (
        backend._network._layers[0].rest[0].block.experts.up.format.name == "MXFP4" and "MXFP4" in backend.description
    )
    assert (
        np.median(np.abs(backend.forward([BatchItem(backend.open(), TOKENS, 150)])[0] - expected))
        < 0.05 * expected.std()
    )
    with load_model(tmp_path, cpu=True) as model:
        assert model.path == "tuned"


@pytest.mark.parametrize("kind", ["gguf", "safetensors", "int8"])
def test_a_mixture_that_is_larger_than_the_memory_runs_from_the_disk(kind, tmp_path, monkeypatch):
    path, options = random_model(tmp_path / "m", "qwen3_moe"), {"weights": "int8"} if kind == "int8" else {}
    path = convert(path, tmp_path / "m.gguf", Type.Q8_0) if kind == "gguf" else path
    with load_model(path, cpu=True, **options) as model:
        expected = write(model, TOKENS).logprobs
    monkeypatch.setattr(sizes, "room_for_weights", lambda on_cpu: sizes.size_on_disk(path) // 3)
    for is_damaged in (False, False, True):
        for file in user_cache_path("tokenloom").glob("weights/*/*/*.mapped") if is_damaged else ():
            file.write_bytes(file.read_bytes()[:200] + bytes(99) + file.read_bytes()[299:])
        with load_model(path, cpu=True, **options) as model:
            assert "from the disk" in model.description and write(model, TOKENS).logprobs == expected
            assert any(mapped.path.endswith(".mapped") for mapped in psutil.Process().memory_maps())
    monkeypatch.setattr(sizes, "room_for_weights", lambda on_cpu: 999)
    with pytest.raises(ModelError, match="too large"):
        load_model(path, cpu=True, **options)


@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss", "smollm3"])
def test_an_int8_cache_is_near_float32_and_does_not_depend_on_chunks(family, tmp_path):
    half, small = (tuned(random_model(tmp_path, family), cache_type=each) for each in ("float16", "int8"))
    [whole], cache = small.forward([BatchItem(small.open(), TOKENS, 150)]), small.open()
    parts = [small.forward([BatchItem(cache, TOKENS[at : at + 50], 50)])[0] for at in (0, 50, 100)]
    assert np.array_equal(np.concatenate(parts), whole) and 0 < error(whole, reference_logits(tmp_path).numpy()) < 0.1
    assert small.cache.kv[0].array[0].nbytes <= 0.57 * half.cache.kv[0].array[0].nbytes


@pytest.mark.parametrize(("version", "halves_every"), [("6", 0), ("6", 1), ("7", 0)])
def test_rwkv_runs_from_a_gguf(version, halves_every, tmp_path):
    source = random_rwkv(tmp_path / "m.pth", version, vocabulary=288, dtype=torch.float32)
    config = inspect_checkpoint(source)
    network = Rwkv(RWKV_VERSIONS[version], RwkvCheckpoint(config), Packer(CpuOps(), "exact", [source]))
    expected = logits_of(TunedBackend(network, 1, "", LoadOptions(cpu=True, no_speculation=True)))
    exact, small = (
        convert_rwkv(source, tmp_path / f"{each}.gguf", version, each, halves_every) for each in (Type.F32, Type.Q8_0)
    )
    np.testing.assert_allclose(logits_of(backend_of(exact, no_speculation=True)), expected, atol=2e-3)
    assert 0 < error(logits_of(backend_of(small)), expected) < 0.2
    with load_model(small, cpu=True, loader="tokenloom") as model:
        assert (model.path, model.tokenizer.kind) == ("tuned", "world")
        assert model.encode("a\n\né'\\\0")[-4:] == [98, 257, 258, 1]
    if shutil.which("llama-server"):
        assert_llama_cpp_agrees(exact, [token % 128 + 1 for token in TOKENS])
