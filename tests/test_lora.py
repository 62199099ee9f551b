"""Adapters that the real peft library wrote, against the logits that it computes with them."""

import json
from fractions import Fraction

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from modules.errors import ModelError
from modules.loader import load_model
from modules.text_generation import generate_reply
from tests.small_models import random_adapter, random_rwkv, random_transformer

PROMPT = list(range(5, 25))
ATTENTION = ["q_proj", "v_proj"]


def ours(folder, **options):
    """The log-probability of each token of the prompt."""
    with load_model(folder, cpu=True, no_speculation=True, **options) as model:
        reply = generate_reply(model, PROMPT, max_new_tokens=0, prompt_logprobs=True).result()
        return np.array([token.logprob for token in reply.prompt_logprobs[-len(PROMPT) + 1 :]]), model.description


def theirs(network):
    with torch.no_grad():
        logprobs = network.eval()(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(-1)
    return logprobs[range(len(PROMPT) - 1), PROMPT[1:]].numpy()


@pytest.mark.parametrize("general_path", [False, True])
@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("llama", {"target_modules": "all-linear"}),
        ("llama", {"target_modules": ["lm_head", "q_proj"]}),  # tied to the embedding, which must stay as it is
        ("llama", {"target_modules": ["embed_tokens"]}),
        ("llama", {"target_modules": ATTENTION, "modules_to_save": ["lm_head", "norm"]}),
        ("qwen2", {"target_modules": ATTENTION, "use_rslora": True, "bias": "all"}),
        ("qwen2", {"target_modules": ATTENTION, "lora_bias": True}),
        ("qwen3", {"target_modules": ["o_proj", "down_proj"], "use_dora": True}),
        ("mistral", {"target_modules": ATTENTION, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\..*_proj": 3}}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "lm_head"]}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_gives_what_peft_gives(architecture, config, general_path, tmp_path):
    folder = random_transformer(tmp_path / "model", architecture, torch.float32)
    expected = theirs(network := random_adapter(tmp_path / "lora", folder, **config))
    with network.disable_adapter():
        assert np.abs(theirs(network) - expected).max() > 0.05
    found, description = ours(folder, lora=tmp_path / "lora", general_path=general_path)
    assert description.startswith("general" if general_path or architecture == "gpt2" else "tuned")
    np.testing.assert_allclose(found, expected, atol=2e-3)


@pytest.mark.parametrize("general_path", [False, True])
def test_16_bit_weights_are_merged_as_peft_merges_them(general_path, tmp_path):
    folder = random_transformer(tmp_path / "model")
    random_adapter(tmp_path / "lora", folder, target_modules="all-linear").merge_and_unload().save_pretrained(
        merged := random_transformer(tmp_path / "merged")
    )
    found, _ = ours(folder, lora=["lora"], lora_dir=tmp_path, general_path=general_path)
    np.testing.assert_allclose(found, ours(merged)[0], atol=0.02)


def test_adapters_add_up_and_never_reach_the_plain_quantised_weights(tmp_path):
    folder = random_transformer(tmp_path / "model")
    for seed, name in enumerate("ab"):
        random_adapter(tmp_path / name, folder, seed, target_modules=ATTENTION)
    runs = {}
    for names in ("a", "", "b", "ab", "", "a"):
        found, _ = ours(folder, lora=list(names), lora_dir=tmp_path, weights="int8")
        np.testing.assert_array_equal(runs.setdefault(names, found), found)
        exact, _ = ours(folder, lora=list(names), lora_dir=tmp_path)
        assert all(np.abs(found - exact).mean() < np.abs(runs[other] - exact).mean() for other in runs.keys() - {names})


def test_an_old_adapter_and_a_config_saved_on_windows_equal_a_clean_one(tmp_path):
    folder, lora = random_transformer(tmp_path / "model"), tmp_path / "lora"
    random_adapter(lora, folder, target_modules=ATTENTION)
    clean, _ = ours(folder, lora=lora)
    torch.save(load_file(lora / "adapter_model.safetensors"), lora / "adapter_model.bin")
    (lora / "adapter_model.safetensors").unlink()
    (lora / "adapter_config.json").write_text('\ufeff{\r\n"PEFT_TYPE": "lora",\r\n"Lora_Alpha": "12"}', newline="")
    np.testing.assert_array_equal(ours(folder, lora=lora)[0], clean)


def test_what_cannot_be_applied_is_refused_with_the_cause(tmp_path):
    folder, lora = random_transformer(tmp_path / "model"), tmp_path / "lora"
    random_adapter(lora, folder, target_modules=ATTENTION)

    def refuses(cause, model=folder, adapter=lora, **options):
        with pytest.raises(ModelError, match=cause):
            ours(model, lora=adapter, **options)

    for general_path in (False, True):
        refuses(
            "made for .* this model's is", random_transformer(tmp_path / "a", hidden_size=64), general_path=general_path
        )
        refuses(
            "this model has no model.layers.1",
            random_transformer(tmp_path / "b", num_hidden_layers=1),
            general_path=general_path,
        )
    refuses("needs a transformers model", random_rwkv(tmp_path / "goose.pth", "7"))
    refuses("does not apply to a remote server", "http://127.0.0.1:1/v1")
    refuses("no such file", adapter=tmp_path / "absent")
    refuses("a folder with adapter_config.json", adapter=folder)
    refuses("it is a LoRA adapter", lora, ())

    weights = lora / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    save_file({name: tensor for name, tensor in tensors.items() if "lora_B" not in name}, weights)
    refuses("no pair of matrices")
    weights.write_bytes(b"cut")
    refuses("damaged")
    weights.unlink()
    torch.save(tensors | {"note": Fraction(1, 3)}, lora / "adapter_model.bin")
    refuses("could run code")
    for config, cause in [
        ({"peft_type": "IA3"}, "only LoRA"),
        ({"init_lora_weights": "pissa_niter_4"}, "convert it"),
        ({"layer_replication": [[0, 1]]}, "uses layer_replication"),
        ({"lora_alpha": None}, "cannot be None"),
        ({"lora_alpha": "1+1"}, "lora_alpha in adapter_config.json cannot be"),
    ]:
        (lora / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | config))
        refuses(cause)
