"""GGUF files on our own engine, and the choice between it, llama-server and transformers."""

import logging
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from transformers import AutoModelForCausalLM

from modules.backends import gguf_runner
from modules.backends.contract import BatchItem
from modules.backends.gguf_runner import choose_runner
from modules.backends.load_errors import DraftError
from modules.backends.loading import ModelFiles, add_draft, load_backend
from modules.core.load_options import LoadOptions
from modules.core.memory import Usage
from modules.errors import ModelError
from modules.loader import check_model, load_model
from modules.text_generation import generate_reply
from tests.gguf_files import convert
from tests.small_models import random_transformer
from tests.test_transformers import TOKENS, assert_logits_match

WIDE = {"hidden_size": 64, "intermediate_size": 256}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
LLAMA_3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "tied": ("llama", {}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False, "head_dim": 20}),
    "llama 3": ("llama", {"rope_parameters": LLAMA_3}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 5e5, "factor": 2.0}}),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen 2": ("qwen2", {}),
    "qwen 2 yarn": ("qwen2", {"rope_parameters": YARN}),
    "qwen 3": ("qwen3", {}),
    "qwen 3 yarn": ("qwen3", {"rope_parameters": YARN | {"rope_theta": 1e6}, "tie_word_embeddings": True}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return random_transformer(tmp_path_factory.mktemp("llama"), **WIDE, initializer_range=0.05)


@pytest.fixture(scope="module")
def q4(folder):
    return convert(folder, folder / "q4.gguf", Type.Q4_0)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Leaves no llama-server on PATH, and returns a function that adds one which only lists the given devices."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(*devices):
        listing = "\n".join(["Available devices:", *(f"  {device}" for device in devices)])
        (tmp_path / "llama-server").write_text(f"#!{sys.executable}\nprint({listing!r})")
        (tmp_path / "llama-server").chmod(0o700)

    return install


def backend_of(path, draft=None, **options):
    options = LoadOptions.parse({"cpu": True, "draft_model": draft and draft.path} | options)
    backend, tokenizer = load_backend(ModelFiles("gguf", path), options, ())
    if draft:
        add_draft(backend, tokenizer, draft, options)
    return backend


def logits_of(backend):
    return np.asarray(backend.forward([BatchItem(backend.open(), TOKENS, len(TOKENS))])[0])


def assert_near_the_unpacked_model(path, logits):
    """Rounding activations to 8 bits costs a few percent, and rows in the wrong order about a hundred."""
    reference = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    with torch.inference_mode():
        expected = reference(torch.tensor([TOKENS])).logits[0].numpy()
    assert np.linalg.norm(logits - expected) < 0.1 * np.linalg.norm(expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_equal_transformers_on_the_checkpoint_that_was_converted(family, tmp_path):
    architecture, config = FAMILIES[family]
    path = convert(random_transformer(tmp_path, architecture, **config), tmp_path / "m.gguf", Type.BF16)
    assert assert_logits_match(tmp_path, backend_of(path, no_speculation=True)).path == "tuned"


def test_a_bias_that_the_file_leaves_out_is_zero(tmp_path):
    folder, name = random_transformer(tmp_path, attention_bias=True), "blk.1.attn_output.bias"
    paths = [convert(folder, tmp_path / f"{n}.gguf", tensors={name: b}) for n, b in enumerate([None, torch.zeros(48)])]
    np.testing.assert_array_equal(*(logits_of(backend_of(path, no_speculation=True)) for path in paths))


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama-quantize is not on PATH")
def test_llama_cpps_own_q4_k_m_runs_whole_and_split(tmp_path):
    config = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.02, "tie_word_embeddings": False}
    exact, path = convert(random_transformer(tmp_path, **config), tmp_path / "f16.gguf"), tmp_path / "q.gguf"
    subprocess.run(["llama-quantize", exact, path, "Q4_K_M", "1"], check=True, capture_output=True)
    subprocess.run(["llama-gguf-split", "--split-max-tensors", "8", path, tmp_path / "s"], check=True)
    backend = backend_of(path)
    assert backend.description == "tuned Llama forward on the CPU, Q4_K_M weights"
    assert_near_the_unpacked_model(path, logits := logits_of(backend))
    np.testing.assert_array_equal(logits_of(backend_of(tmp_path / "s-00001-of-00003.gguf")), logits)


def test_a_type_without_a_kernel_runs_and_the_log_says_so_once(folder, tmp_path, caplog):
    path = convert(folder, tmp_path / "m.gguf", lambda name: Type.TQ2_0 if "down" in name else Type.Q8_0)
    assert_near_the_unpacked_model(path, logits_of(backend_of(path)))
    assert caplog.text.count("TQ2_0, for which there is no kernel. They run at 8 bits") == 1


def test_a_quantised_file_keeps_its_values_with_a_half_cache_and_no_self_draft(q4, caplog, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    plain, asked, wide = backend_of(q4), backend_of(q4, weights="int8"), backend_of(q4, cache_type="float32")
    assert (plain.self_draft, plain.speculates) == (None, True)
    assert 2 * plain.cache_bytes(1000) == pytest.approx(wide.cache_bytes(1000), rel=1e-5)
    assert asked.description.endswith("Q4_0 weights") and "--weights int8 is not used" in caplog.text
    np.testing.assert_array_equal(logits_of(asked), logits_of(plain))
    assert not any(tmp_path.iterdir())


def test_a_16_bit_file_is_quantised_and_drafts_for_itself_as_safetensors_do(folder, tmp_path):
    path = convert(folder, tmp_path / "m.gguf", Type.BF16)
    assert backend_of(path).self_draft
    for weights in ("exact", "int4"):
        same, _ = load_backend(ModelFiles("transformers", folder), LoadOptions(cpu=True, weights=weights), ())
        np.testing.assert_array_equal(logits_of(backend_of(path, weights=weights)), logits_of(same))


def test_a_file_drafts_with_its_own_values_and_only_on_a_tuned_forward(folder, q4, tmp_path, caplog):
    exact = convert(folder, tmp_path / "f16.gguf")
    for draft, weights in ((q4, "Q4_0"), (exact, "int5")):
        assert backend_of(q4, ModelFiles("gguf", draft)).draft_model.description.endswith(f"{weights} weights")
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    other = convert(folder, tmp_path / "other.gguf", metadata={"general.architecture": "other"})
    with pytest.raises(DraftError, match=r"the architecture other has no tuned forward\.$"):
        backend_of(q4, ModelFiles("gguf", other))


def test_a_file_with_no_suffix_loads_and_its_template_can_be_replaced(q4, tmp_path):
    blob = shutil.copy(q4, tmp_path / "sha256-0123")
    with load_model(blob, cpu=True) as model:
        assert generate_reply(model, "a", max_new_tokens=3, ban_eos_token=True).result().completion_tokens == 3
    _, tokenizer = load_backend(ModelFiles("gguf", blob, "{{ bos_token }}!"), LoadOptions(cpu=True), ())
    assert tokenizer.render_chat([{"role": "user", "content": "a"}]) == "<s>!"


@pytest.mark.parametrize(
    ("metadata", "tensor", "named"),
    [
        ({"llama.expert_count": 8}, None, "llama.expert_count"),
        ({"llama.rope.dimension_count": 8}, None, "llama.rope.dimension_count"),
        ({"llama.attention.value_length": 8}, None, "llama.attention.value_length"),
        ({"llama.attention.head_count_kv": [2, 1]}, None, "llama.attention.head_count_kv"),
        ({"llama.attention.causal": False}, None, "llama.attention.causal"),
        ({"llama.rope.scaling.type": "longrope"}, None, "longrope"),
        ({"llama.rope.scaling.yarn_beta_fast": 16.0}, None, "yarn_beta_fast"),
        ({"llama.from_the_future": 1}, None, "llama.from_the_future"),
        ({"prism.hadamard.version": 1}, None, "prism.hadamard.version"),
        ({}, "blk.0.attn_q_norm.weight", "blk.0.attn_q_norm.weight"),
        ({}, "blk.0.attn_norm.bias", "blk.0.attn_norm.bias"),
        ({}, "output.bias", "output.bias"),
        ({"llama.expert_count": 0, "llama.attention.causal": True, "someone.quantised_on": "x"}, None, None),
    ],
)
def test_what_could_change_the_result_is_never_guessed(metadata, tensor, named, folder, tmp_path, install):
    path = convert(folder, tmp_path / "m.gguf", metadata=metadata, tensors={tensor: torch.ones(16)} if tensor else {})
    without = choose_runner(path, LoadOptions())
    install()
    chosen = choose_runner(path, LoadOptions())
    assert (without.kind, chosen.kind) == (("general", "llama.cpp") if named else ("tuned", "tuned"))
    assert (named or "") in chosen.reason


BLAS, CUDA = "BLAS: Accelerate (0 MiB, 0 MiB free)", "CUDA0: NVIDIA RTX 4090 (24080 MiB, 23686 MiB free)"


@pytest.mark.skipif(os.name == "nt", reason="the stand-in for llama-server is a script")
@pytest.mark.parametrize(
    ("devices", "options", "kind", "reason"),
    [
        (None, {}, "tuned", "the default unless"),
        (None, {"gpu_layers": 9}, "tuned", "the default unless"),
        (None, {"loader": "llama.cpp"}, "none", "on PATH"),
        (["(none)"], {}, "tuned", "no GPU"),
        ([BLAS], {}, "tuned", "no GPU"),
        ([BLAS], {"gpu_layers": 0}, "llama.cpp", "--gpu-layers"),
        ([BLAS], {"extra_flags": "--mlock"}, "llama.cpp", "--extra-flags"),
        ([BLAS], {"loader": "llama.cpp", "cpu": True}, "llama.cpp", "--loader"),
        ([CUDA], {}, "llama.cpp", "GPU"),
        (["MTL0: Apple M2 (10922 MiB, 10922 MiB free)", BLAS], {}, "llama.cpp", "GPU"),
        ([CUDA], {"cpu": True}, "tuned", "CPU"),
        ([CUDA], {"loader": "tokenloom", "gpu_layers": 9}, "tuned", "--loader"),
        ([CUDA], {"general_path": True}, "general", "--general-path"),
    ],
)
def test_the_runner_follows_the_options_and_the_machine(devices, options, kind, reason, q4, install):
    if devices:
        install(*devices)
    runner = choose_runner(q4, LoadOptions(**options))
    assert runner.kind == kind and reason in runner.reason


def test_llama_server_runs_from_the_disk_a_file_that_is_larger_than_the_memory(q4, install, monkeypatch):
    install()
    monkeypatch.setattr(gguf_runner, "main_memory", lambda: Usage(0, 0, q4.stat().st_size - 1))
    assert choose_runner(q4, LoadOptions()).kind == "llama.cpp"


def test_an_unknown_pre_tokenizer_needs_llama_server(folder, tmp_path, install):
    path = convert(folder, tmp_path / "m.gguf", metadata={"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "new"})
    for options, way in (({}, "put llama-server on PATH"), ({"general_path": True}, "leave out --general-path")):
        with pytest.raises(ModelError, match=f"pre-tokenizer, 'new'.*{way}"):
            load_model(path, **options)
        with pytest.raises(ModelError, match="pre-tokenizer"):
            check_model(str(path), LoadOptions(**options))
    install()
    assert choose_runner(path, LoadOptions()).kind == "llama.cpp"


def test_with_a_gpu_and_no_llama_server_the_cpu_runs_it_and_the_log_says_why(q4, install, monkeypatch, caplog):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    with caplog.at_level(logging.INFO), load_model(q4, gpu_layers=99) as model:
        assert "on the CPU" in model.description
    assert (
        "Tokenloom's engine runs q4.gguf: it is the default unless a GPU build of llama-server is on PATH. "
        "It does not use --gpu-layers." in caplog.text
    )
    assert caplog.text.count(" runs q4.gguf") == 1
    assert "To use the GPU, put a GPU build" in caplog.text


def test_transformers_unpacks_an_architecture_that_we_lack_when_there_is_no_llama_server(tmp_path, install, caplog):
    folder = random_transformer(tmp_path, **WIDE)
    path = convert(folder, tmp_path / "sha256-0123", Type.F32, {"llama.from_the_future": 1})
    with caplog.at_level(logging.INFO):
        assert assert_logits_match(folder, backend_of(path)).path == "general"
    assert "transformers runs sha256-0123: the tuned forward does not know its llama.from_the_future" in caplog.text


def test_what_transformers_cannot_unpack_is_refused_with_the_way_out(folder, tmp_path, install):
    with pytest.raises(ModelError, match=r"reads no split files.*leave out --general-path"):
        load_model(convert(folder, tmp_path / "split.gguf", split_max_tensors=8), general_path=True)
    with pytest.raises(ModelError, match=r"architecture new.*llama-server may run it"):
        load_model(convert(folder, tmp_path / "new.gguf", metadata={"general.architecture": "new"}))


def test_the_tuned_gpu_runs_a_file_when_asked(folder, tmp_path, install):
    path = convert(folder, tmp_path / "m.gguf", Type.F32)
    backend = backend_of(path, cpu=False, tuned_gpu=True, no_speculation=True, cache_size=0.01)
    assert backend.description == "tuned Llama forward on the GPU, F32 weights"
