import hashlib
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from modules.backends.contract import Feed, LoadOptions
from modules.backends.packed import PackedLinear, PackedWeight
from modules.backends.transformers_backend import TransformersBackend
from modules.backends.transformers_loading import load_network
from modules.loader import load_model
from modules.text_generation import generate_reply
from tests.small_models import ARCHITECTURES, GPT2, SMOL, random_transformer

TOKENS = np.random.default_rng(0).integers(3, 261, 30).tolist()


def reference_logits(folder):
    with torch.inference_mode():
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([TOKENS])).logits[0]


def assert_logits_match(folder):
    """In chunks and then a token at a time, as the engine feeds them."""
    network, description = load_network(folder, LoadOptions(cpu=True))
    backend = TransformersBackend(network, description)
    sequence = backend.open()
    chunks = [TOKENS[:12], TOKENS[12:26], *([token] for token in TOKENS[26:])]
    logits = np.concatenate([backend.forward([Feed(sequence, chunk, len(chunk))])[0] for chunk in chunks])
    np.testing.assert_allclose(logits, reference_logits(folder), atol=3e-4)
    return network


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_greedy_text_equals_transformers_in_float32(name):
    prompts = ["The three primary colours are", "def fibonacci(n):\n", "Über den Wolken 🦉 " * 30]
    with load_model(name, cpu=True) as model:
        assert ("tuned" in model.description) == (name == SMOL)
        texts = [generate_reply(model, prompt, temperature=0, max_new_tokens=24).result().text for prompt in prompts]
    tokenizer = AutoTokenizer.from_pretrained(name)
    reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for prompt, text in zip(prompts, texts, strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        tokens = reference.generate(**inputs, do_sample=False, max_new_tokens=24)[0, inputs.input_ids.shape[1] :]
        expected = tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        assert text == expected.rstrip("\ufffd")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_is_exact_on_the_tuned_path(architecture, tmp_path):
    network = assert_logits_match(random_transformer(tmp_path, architecture))
    assert isinstance(network.get_output_embeddings(), PackedLinear)
    assert not any(type(module) is torch.nn.Linear for module in network.modules())


def test_a_reply_stays_right_past_longropes_switch(tmp_path):
    factors = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [4.0] * 6}
    random_transformer(tmp_path, "phi3", rope_parameters=factors, original_max_position_embeddings=16)
    backend = TransformersBackend(*load_network(tmp_path, LoadOptions(cpu=True)))
    sequence = backend.open()
    *_, logits = backend.forward([Feed(sequence, TOKENS[start : start + 10], 1) for start in (0, 10, 20)])
    np.testing.assert_allclose(logits[0], reference_logits(tmp_path)[-1], atol=3e-4)


def test_experts_stay_in_16_bits(tmp_path):
    network, _ = load_network(random_transformer(tmp_path, "mixtral"), LoadOptions(cpu=True))
    assert isinstance(network.model.layers[0].mlp.experts.down_proj[1], PackedWeight)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_types_keep_their_values_even_if_the_config_is_wrong(dtype, tmp_path):
    path = random_transformer(tmp_path, dtype=dtype) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"dtype": "bfloat16"}))
    assert_logits_match(tmp_path)


def test_float32_parts_of_a_16_bit_checkpoint_are_not_rounded(tmp_path):
    path = random_transformer(tmp_path) / "model.safetensors"
    weights = {name: w.float() * 1.003 if "norm" in name else w.clone() for name, w in load_file(path).items()}
    save_file(weights, path)
    assert_logits_match(tmp_path)


def test_packing_in_place_leaves_the_file_alone(tmp_path):
    path = random_transformer(tmp_path) / "model.safetensors"
    before = hashlib.sha256(path.read_bytes()).digest()
    load_model(tmp_path, cpu=True).close()
    assert hashlib.sha256(path.read_bytes()).digest() == before


def test_every_declared_end_token_ends_a_reply(tmp_path):
    first = int(reference_logits(random_transformer(tmp_path))[-1].argmax())
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, first], "top_k": 1}))
    with load_model(tmp_path, cpu=True) as model:
        reply = generate_reply(model, TOKENS, temperature=0).result()
    assert (reply.text, reply.finish_reason, reply.completion_tokens) == ("", "stop", 1)
