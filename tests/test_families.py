"""The tuned families beyond Llama's own layers: against transformers, from GGUF files, and in the engine."""

import shutil

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from transformers import AutoModelForCausalLM

from modules.backends.contract import BatchItem
from modules.backends.transformers_loading import load_transformers
from modules.core.load_options import LoadOptions
from modules.loader import load_model
from modules.text_generation import generate_reply
from tests.families import FAMILIES, random_model
from tests.gguf_files import convert
from tests.test_engine import cold, run_random_mix
from tests.test_gguf_engine import backend_of, logits_of
from tests.test_quantising import error
from tests.test_speculation import machine, speculating  # noqa: F401
from tests.test_transformers import TOKENS, assert_logits_match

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
    # llama.cpp ignores Phi 3's sliding window.
    folder, found = random_model(tmp_path / "m", family, **{"sliding_window": None} if family == "phi3" else {}), []
    path = convert(folder, tmp_path / "m.gguf", Type.F32)
    for loader in ("tokenloom", "llama.cpp"):
        with load_model(path, loader=loader, cpu=True, ctx_size=256, no_speculation=True) as model:
            only_letters = dict.fromkeys(range(3 + 128, 3 + 256), -100)  # llama-server holds back part of a character
            reply = generate_reply(model, TOKENS, temperature=0, max_new_tokens=1, logprobs=0, logit_bias=only_letters)
            found += reply.result().logprobs
    assert found[0].id == found[1].id
    assert found[0].logprob == pytest.approx(found[1].logprob, abs=0.02)
