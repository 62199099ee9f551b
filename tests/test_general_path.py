"""transformers' own code on our kernels and cache, and checkpoints that wrap a language model."""

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from transformers import AutoConfig, AutoModelForMultimodalLM
from transformers.models.llama.modeling_llama import LlamaMLP

from modules.backends.contract import BatchItem
from modules.backends.general.transformers_backend import TransformersBackend
from modules.backends.transformers_loading import load_transformers
from modules.core.load_options import LoadOptions
from modules.kernels.cpu.ops import CpuOps
from modules.loader import load_model
from modules.weights.checkpoints.sizes import footprint
from tests.families import FAMILIES, random_model
from tests.gguf_files import convert
from tests.small_models import random_transformer, sentencepiece_tokenizer
from tests.test_engine import write
from tests.test_gguf_engine import backend_of, logits_of
from tests.test_quantising import error
from tests.test_transformers import TOKENS, assert_logits_match, general, model_of, reference_logits

TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_on_our_cache_unless_it_has_a_state_that_we_cannot_keep(family, tmp_path):
    backend = assert_logits_match(random_model(tmp_path, family))
    assert backend.path == "general" and backend.batches == (not family.startswith("lfm"))


@pytest.mark.parametrize(
    "family", ["smollm3", "granitemoe", "gemma4_text", "gemma4-moe", "qwen3_5_moe_text", "mixtral"]
)
def test_a_gguf_keeps_its_blocks_and_computes_what_the_tuned_forward_does(family, tmp_path):
    path = convert(random_model(tmp_path, family, initializer_range=0.05), tmp_path / "m.gguf", Type.Q8_0)
    backend = backend_of(path, general_path=True)
    assert model_of(backend).lm_head.weight.matrices[0].format.name == "Q8_0" and backend.batches
    assert footprint(path, on_cpu=True, general_path=True).exact < path.stat().st_size
    assert error(logits_of(backend), logits_of(backend_of(path))) < 0.05


def test_a_gguf_that_only_transformers_can_read_keeps_its_blocks_too(tmp_path):
    folder = random_transformer(tmp_path, hidden_size=64, intermediate_size=96, initializer_range=0.05)
    backend = backend_of(
        convert(folder, tmp_path / "m.gguf", Type.Q8_0, {"llama.from_the_future": 1}), loader="tokenloom"
    )
    assert model_of(backend).model.layers[0].self_attn.q_proj.weight.matrices[0].format.name == "Q8_0"
    assert (
        0 < error(backend.forward([BatchItem(backend.open(), TOKENS, 150)])[0], reference_logits(folder).numpy()) < 0.05
    )


def test_layers_that_share_a_cache_multiply_only_the_rows_whose_logits_are_wanted(tmp_path, monkeypatch):
    path = convert(random_model(tmp_path, "gemma4_text", initializer_range=0.05), tmp_path / "m.gguf", Type.Q8_0)
    backend, rows, linear = backend_of(path, general_path=True), [], CpuOps.linear
    monkeypatch.setattr(CpuOps, "linear", lambda ops, x, *rest: rows.append(len(x)) or linear(ops, x, *rest))
    [expected] = backend.forward([BatchItem(backend.open(), TOKENS[:70], 70)])
    rows.clear()
    [found] = backend.forward([BatchItem(backend.open(), TOKENS[:70], 2)])
    np.testing.assert_allclose(found, expected[-2:], atol=1e-4)
    assert set(rows) == {2, 70} and rows.count(2) > 12
    for count in (3, 3, 4):  # short passes after a cached prefix
        backend.forward([BatchItem(cache := backend.open(), TOKENS[: 70 - count], 0)])
        [found] = backend.forward([BatchItem(cache, TOKENS[70 - count : 70], 2)])
        np.testing.assert_allclose(found, expected[-2:], atol=1e-4)


def test_decoding_replays_a_trace_and_norms_run_on_our_kernel(tmp_path, monkeypatch):
    backend, norms = general(random_transformer(tmp_path)), []
    rms_norm = CpuOps.rms_norm
    monkeypatch.setattr(CpuOps, "rms_norm", lambda *arguments: norms.append(1) or rms_norm(*arguments))
    backend.forward([BatchItem(cache := backend.open(), TOKENS[:-2], 0)])
    monkeypatch.setattr(LlamaMLP, "forward", None)
    found = [backend.forward([BatchItem(cache, [token], 1)])[0][0] for token in TOKENS[-2:]]
    monkeypatch.undo()
    np.testing.assert_allclose(found, reference_logits(tmp_path)[-2:], atol=5e-4)
    assert len(norms) == 5


@pytest.mark.parametrize("read", [float, torch.Tensor.tolist], ids=["item", "tolist"])
def test_code_that_branches_on_values_is_not_replayed(read, tmp_path, monkeypatch):
    forward = LlamaMLP.forward

    def branching(self, rows):
        return forward(self, rows) * torch.tensor([[1 + (read(row[0]) > 0)] for row in rows[0]]).view(1, -1, 1)

    monkeypatch.setattr(LlamaMLP, "forward", branching)
    assert assert_logits_match(random_transformer(tmp_path)).batches


def test_the_check_at_load_finds_a_layer_that_mixes_tokens(tmp_path, monkeypatch):
    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, rows: forward(self, rows.cumsum(1)))
    backend = general(random_transformer(tmp_path))
    assert not backend.batches
    np.testing.assert_allclose(
        backend.forward([BatchItem(backend.open(), TOKENS, 150)])[0], reference_logits(tmp_path), atol=1e-2, rtol=1e-3
    )


def test_a_hybrid_in_bfloat16_keeps_its_cache(tmp_path):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(random_model(tmp_path, "qwen3_5_text"), dtype=torch.bfloat16)
    backend = TransformersBackend(model.eval(), "", LoadOptions(cpu=True))
    backend.forward([BatchItem(cache := backend.open(), TOKENS, 0, snapshots=[100])])
    assert backend.rewind(cache, 120) == 100


def wrapped(folder, wrapper, family, tower):
    text = AutoConfig.from_pretrained(random_model(folder, family)) if family in FAMILIES else family
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        wrapper, text_config=text.to_dict(), tie_word_embeddings=text.tie_word_embeddings, **tower
    )
    model = AutoModelForMultimodalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) * 0.1
    model.save_pretrained(folder)
    sentencepiece_tokenizer().save_pretrained(folder)
    return model(input_ids=torch.tensor([TOKENS])).logits[0]


@pytest.mark.parametrize(
    ("wrapper", "family", "tower"),
    [
        (
            "gemma3",
            "gemma3_text",
            {"vision_config": TOWER | {"image_size": 28, "patch_size": 14}, "mm_tokens_per_image": 4},
        ),
        ("gemma4", "gemma4_text", {"vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 16}}),
        ("mistral3", "ministral3", {"vision_config": TOWER | {"model_type": "pixtral"}, "image_token_index": 0}),
        (
            "qwen3_5",
            "qwen3_5_text",
            {"vision_config": {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}},
        ),
        ("voxtral", "smollm3", {"audio_config": TOWER}),
    ],
)
def test_the_language_model_within_a_wrapper_runs_on_both_paths(wrapper, family, tower, tmp_path):
    expected = wrapped(tmp_path, wrapper, family, tower)
    for general_path in (False, True):
        backend, _ = load_transformers(tmp_path, LoadOptions(cpu=True, general_path=general_path, no_speculation=True))
        assert (backend.path == "general", backend.batches) == (general_path, True)
        np.testing.assert_allclose(backend.forward([BatchItem(backend.open(), TOKENS, 150)])[0], expected, atol=2e-3)
    assert not any("tower" in name or "visual" in name for name, _ in model_of(backend).named_parameters())
    with load_model(tmp_path, cpu=True) as model:
        assert write(model, "a").completion_tokens == 6
