"""Drafting with a model's own multi-token-prediction layer."""

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.modeling_layers import MtpModel

from modules.backends.contract import BatchItem
from modules.backends.transformers_loading import load_transformers
from modules.core.load_options import LoadOptions
from modules.kernels.cpu.ops import CpuOps
from tests.families import random_model
from tests.gguf_files import convert
from tests.test_engine import cold, run_random_mix
from tests.test_gguf_engine import backend_of
from tests.test_speculation import machine, speculating  # noqa: F401
from tests.test_transformers import TOKENS, assert_logits_match

LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
NAMES = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "post_norm": "norm",
    "mtp_block": "layers.0",
}


def with_mtp(folder, family="qwen3_5_text"):
    """Add a layer to a random model, under Qwen's names. Returns transformers' model and its MTP model."""
    model = AutoModelForCausalLM.from_pretrained(
        random_model(folder, family, dtype=torch.float32, **LAYERS)
    ).requires_grad_(False)
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    mtp, stored = MtpModel(model, 1).eval().requires_grad_(False), load_file(folder / "model.safetensors")
    for name, weight in mtp.layers[0].named_parameters():
        module, _, rest = name.partition(".")
        stored[f"mtp.{NAMES[module]}.{rest}"] = weight.copy_(torch.randn_like(weight) * 0.1)
    save_file(stored, folder / "model.safetensors")
    return AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False), mtp


@pytest.mark.parametrize(("family", "kind"), [("qwen3_5_text", "gguf"), ("qwen3_5_moe_text", "safetensors")])
def test_drafts_equal_transformers_mtp_model(family, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(CpuOps, "draft_head", lambda _, head: head)
    model, mtp = with_mtp(tmp_path, family)
    if kind == "gguf":
        backend = backend_of(convert(tmp_path, tmp_path / "m.gguf", Type.F32))
    else:
        backend, _ = load_transformers(tmp_path, LoadOptions(cpu=True))
    assert "MTP" in assert_logits_match(tmp_path, backend).description
    ids, cache, past = torch.tensor([TOKENS[:73]]), backend.open(), DynamicCache()
    backend.forward([BatchItem(cache, TOKENS[:50], 0)])
    backend.forward([BatchItem(cache, TOKENS[50:70], 1)])
    hidden = torch.nn.functional.pad(
        model.model(ids[:, :70]).last_hidden_state, (0, 0, 1, 0)
    )  # none precedes the first
    for start, end in [(0, 71), (71, 72), (72, 73)]:
        hidden = mtp.forward_layer(0, hidden, torch.arange(start, end)[None], past, input_ids=ids[:, start:end])[:, -1:]
        [found] = backend.self_draft.forward([BatchItem(cache, [TOKENS[end - 1]], 1)])
        np.testing.assert_allclose(found, model.lm_head(hidden)[0], atol=5e-4)


def test_it_changes_no_reply_and_is_not_loaded_without_speculation(tmp_path, machine):  # noqa: F811
    with_mtp(tmp_path / "model")
    with speculating(tmp_path, "model", "self-draft") as model, cold(tmp_path, "model") as fresh:
        draft, passes = model.backend.self_draft, []
        forward = draft.forward
        draft.forward = lambda items: passes.append(items) or forward(items)
        run_random_mix(model, fresh, seed=2, rounds=20)
        assert passes and model.drafted and "MTP" in model.description and not fresh.backend._network.has_mtp
