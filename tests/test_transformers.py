import hashlib
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from modules.backends.contract import BatchItem
from modules.backends.general.packed import PackedLinear, PackedWeight
from modules.backends.transformers_loading import load_transformers
from modules.core.load_options import LoadOptions
from modules.loader import load_model
from modules.text_generation import generate_reply
from modules.weights.download.hub import fetch_model
from tests.small_models import ARCHITECTURES, GPT2, SMOL, random_transformer

TOKENS = np.random.default_rng(0).integers(3, 261, 150).tolist()
LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def reference_logits(folder, tokens=TOKENS):
    with torch.inference_mode():
        # Only the eager attention applies Gemma 2's soft cap.
        network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        return network(torch.tensor([tokens])).logits[0]


def general(folder):
    return load_transformers(folder, LoadOptions(cpu=True, general_path=True))[0]


def model_of(backend):
    return backend._network._model if backend.batches else backend._network


def assert_logits_match(folder, backend=None):
    """In chunks and then a token at a time, as the engine runs them."""
    backend = backend or general(folder)
    sequence = backend.open()
    chunks = [TOKENS[:12], TOKENS[12:-4], *([token] for token in TOKENS[-4:])]
    logits = np.concatenate([backend.forward([BatchItem(sequence, chunk, len(chunk))])[0] for chunk in chunks])
    np.testing.assert_allclose(logits, reference_logits(folder), atol=5e-4)
    return backend


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_greedy_text_equals_transformers_in_float32(name):
    prompts = ["The three primary colours are", "def fibonacci(n):\n", "Über den Wolken 🦉 " * 30]
    with load_model(name, cpu=True) as model:
        assert model.description.startswith("tuned") == (name == SMOL)
        texts = [generate_reply(model, prompt, temperature=0, max_new_tokens=24).result().text for prompt in prompts]
    tokenizer = AutoTokenizer.from_pretrained(name)
    reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for prompt, text in zip(prompts, texts, strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        tokens = reference.generate(**inputs, do_sample=False, max_new_tokens=24)[0, inputs.input_ids.shape[1] :]
        expected = tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        assert text == expected.rstrip("\ufffd")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_is_exact_with_packed_weights(architecture, tmp_path):
    backend = assert_logits_match(random_transformer(tmp_path, architecture))
    assert backend.batches == (architecture not in ("bloom", "lfm2", "mamba", "rwkv"))
    network = model_of(backend)
    assert isinstance(network.get_output_embeddings(), PackedLinear)
    assert not any(type(module) is torch.nn.Linear for module in network.modules())


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True, "dtype": torch.float16}),
        ("llama", {"hidden_size": 42, "num_attention_heads": 7, "num_key_value_heads": 1, "intermediate_size": 37}),
        ("llama", {"head_dim": 130, "num_key_value_heads": 4, "dtype": torch.float32}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
        ("llama", {"rope_parameters": LLAMA_3}),
        ("mistral", {}),
        ("mistral", {"sliding_window": 70}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}}),
        ("qwen3", {"attention_bias": True}),
    ],
)
def test_the_tuned_forward_matches_transformers(architecture, config, tmp_path):
    backend, _ = load_transformers(random_transformer(tmp_path, architecture, **config), LoadOptions(cpu=True))
    assert backend.description.startswith("tuned")
    assert_logits_match(tmp_path, backend)


def test_the_tuned_forward_matches_the_general_path_on_a_real_model():
    folder = fetch_model(SMOL, lambda _: None)
    backends = [load_transformers(folder, LoadOptions(cpu=True))[0], general(folder)]
    tuned, plain = (backend.forward([BatchItem(backend.open(), TOKENS, 20)])[0] for backend in backends)
    np.testing.assert_allclose(tuned, plain, atol=2e-3)


def test_tuned_logits_do_not_depend_on_chunks_or_the_batch(tmp_path):
    backend, _ = load_transformers(random_transformer(tmp_path, "mistral", sliding_window=70), LoadOptions(cpu=True))
    [alone] = backend.forward([BatchItem(backend.open(), TOKENS, 1)])
    sequence, other = backend.open(), backend.open()
    for chunk in (TOKENS[:63], TOKENS[63:64], TOKENS[64:149], TOKENS[149:]):
        _, logits = backend.forward([BatchItem(other, [5, 6], 2), BatchItem(sequence, chunk, 1)])
    assert np.array_equal(logits, alone)


@pytest.mark.parametrize(
    ("config", "reason"), [({"attention_chunk_size": 2}, "attention_chunk_size"), ({"hidden_act": "gelu"}, "gelu")]
)
def test_a_config_that_the_tuned_forward_does_not_know_takes_the_general_path(config, reason, tmp_path):
    with load_model(random_transformer(tmp_path, **config), cpu=True) as model:
        assert model.description.startswith("general path")
        assert reason in model.description


@pytest.mark.parametrize(("weights", "format"), [("exact", "bfloat16"), ("int4", "int4")])
def test_experts_run_on_our_kernel_in_their_format(weights, format, tmp_path):
    folder = random_transformer(tmp_path, "mixtral", hidden_size=64, intermediate_size=96)
    backend, _ = load_transformers(folder, LoadOptions(cpu=True, general_path=True, weights=weights))
    assert model_of(backend).model.layers[0].mlp.experts.kernel[1].down.format.name == format and backend.batches


def test_experts_of_other_sizes_stay_in_16_bits(tmp_path):
    network = model_of(general(random_transformer(tmp_path, "mixtral")))
    assert isinstance(network.model.layers[0].mlp.experts.down_proj[1], PackedWeight)


def test_keys_that_transformers_does_not_read_leave_the_tuned_path_alone(tmp_path):
    path = random_transformer(tmp_path) / "config.json"
    notes = {"model_name": "x", "gradient_checkpointing": True, "_from_model_config": True, "trained_by": {"steps": 3}}
    path.write_text(json.dumps(json.loads(path.read_text()) | notes))
    assert load_transformers(tmp_path, LoadOptions(cpu=True))[0].path == "tuned"


@pytest.mark.parametrize("general_path", [False, True])
def test_qwens_yarn_edit_lengthens_the_context(general_path, tmp_path):
    path = random_transformer(tmp_path, "qwen3", max_position_embeddings=80) / "config.json"
    config = {key: value for key, value in json.loads(path.read_text()).items() if key != "rope_parameters"}
    edit = {
        "rope_theta": 1e4,
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
    }
    path.write_text(json.dumps(config | edit))
    backend, _ = load_transformers(tmp_path, LoadOptions(cpu=True, general_path=general_path))
    assert assert_logits_match(tmp_path, backend).context_size == 256


def test_an_old_mistral_checkpoint_gets_tekkens_regex(tmp_path):
    path = (
        random_transformer(tmp_path, "mistral", vocab_size=131072, hidden_size=8, num_hidden_layers=1) / "config.json"
    )
    path.write_text(json.dumps(json.loads(path.read_text()) | {"transformers_version": "4.50.0"}))
    names = [*pre_tokenizers.ByteLevel.alphabet(), "'T", "Th", "The", "'The", *map(str, range(10, 110_000))]
    tokenizer = Tokenizer(models.BPE({name: at for at, name in enumerate(names)}, [], ignore_merges=True))
    split = pre_tokenizers.Split(Regex(r"(?i:'t)|\p{L}+|."), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    _, ours = load_transformers(tmp_path, LoadOptions(cpu=True, no_speculation=True))
    assert [*map(ours.piece, ours.encode("'The"))] == [b"'The"]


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
    general(tmp_path)
    assert hashlib.sha256(path.read_bytes()).digest() == before


def test_every_declared_end_token_ends_a_reply(tmp_path):
    first = int(reference_logits(random_transformer(tmp_path))[-1].argmax())
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, first], "top_k": 1}))
    with load_model(tmp_path, cpu=True) as model:
        reply = generate_reply(model, TOKENS, temperature=0).result()
    assert (reply.text, reply.finish_reason, reply.completion_tokens) == ("", "stop", 1)
