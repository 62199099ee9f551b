"""The tokenizer in a GGUF's metadata, against llama.cpp's test files and a running llama-server."""

import json
import shutil
import subprocess
import sys
from contextlib import closing, suppress
from functools import cache
from itertools import product
from pathlib import Path

import gguf
import httpx2
import numpy as np
import pytest
import regex
from gguf import TokenType
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from modules.conversation.chat_formats import Layout, chat_format
from modules.core.load_options import LoadOptions
from modules.core.messages import Message
from modules.core.settings import Settings
from modules.errors import InputError, ModelError
from modules.models.context_window import with_bos
from modules.models.remote.llama_server import LlamaServer
from modules.text_generation import generate_reply
from modules.weights.gguf.header import read_header
from modules.weights.tokenizers.byte_level import ALPHABET
from modules.weights.tokenizers.gguf import load_gguf_tokenizer, unsupported_reason
from modules.weights.tokenizers.pre_tokenizers import PRE_TOKENIZERS
from tests.scripted import scripted
from tests.varied_text import varied_texts

CONTROLS = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|endoftext|>", "[TOOL_CALLS]"]
USER_DEFINED = ["<think>", "</think>", "<b>", "b><b>>", "   ", "é€"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}{# <think> #}"
)
FAMILIES = {family: name for name, family in reversed(PRE_TOKENIZERS.items())}.values()
# llama.cpp has lately corrected these characters, and glm4's ignore_merges. An older build may be on PATH.
CORRECTED = {"tekken": r"\p{M}", "gpt-4o": r"\p{M}", "deepseek-v3": "~"}
KINDS = ["llama", "gemma4", "qwen2"]


@cache
def trained(is_byte_level):
    """Return tokens and merges that cross the borders of words, so that any split in the wrong place shows."""
    bpe, texts = Tokenizer(models.BPE()), varied_texts(3000, seed=1)
    if is_byte_level:
        bpe.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
        options = {"initial_alphabet": sorted(ALPHABET)}
    else:  # the rarest characters are left to the byte tokens
        texts, options = [text.replace(" ", "▁") for text in texts], {"limit_alphabet": 150}
    texts = [text.replace("\0", "") for text in texts]  # llama.cpp cuts a token's name there
    bpe.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=6000, show_progress=False, **options))
    model = json.loads(bpe.to_str())["model"]
    return list(model["vocab"]), [" ".join(pair) for pair in model["merges"]]


def metadata(kind, added=(), **changes):
    """`kind` is a tokenizer's model or a pre-tokenizer. `added` are more tokens, of the normal type."""
    is_byte_level = kind in PRE_TOKENIZERS
    normal, merges = trained(is_byte_level)
    types = dict.fromkeys(CONTROLS, TokenType.CONTROL) | {"<unk>": TokenType.UNKNOWN}
    types |= dict.fromkeys(USER_DEFINED, TokenType.USER_DEFINED)
    types |= dict.fromkeys(() if is_byte_level else BYTES, TokenType.BYTE)
    types |= {name: TokenType.NORMAL for name in (*normal, *added) if name not in types}
    types["[PAD0]"] = TokenType.UNUSED
    keys = {"tokens": list(types), "token_type": list(map(int, types.values())), "bos_token_id": 1, "eos_token_id": 2}
    keys |= {"model": "gpt2", "pre": kind} if is_byte_level else {"model": kind}
    if kind == "llama":
        keys["scores"] = [-float(token // 50) for token in range(len(types))]  # with many ties
    else:  # some tokens are made by no merge, and some merges come twice
        keys["merges"] = [merge for rank, merge in enumerate(merges) if rank % 20 != 19] + merges[:50]
    return {f"tokenizer.ggml.{key}": value for key, value in (keys | changes).items() if value is not None}


def write_model(path, keys):
    """Write the smallest network that llama-server takes, around a tokenizer."""
    writer = gguf.GGUFWriter(path, "llama")
    sizes = {"context_length": 256, "block_count": 1, "embedding_length": 32, "feed_forward_length": 32}
    sizes |= {"attention.head_count": 1, "attention.layer_norm_rms_epsilon": 1e-5}
    for key, value in ({f"llama.{name}": size for name, size in sizes.items()} | keys).items():
        writer.add_key_value(
            key, value, gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
    shapes = {"token_embd": (len(keys["tokenizer.ggml.tokens"]), 32), "output_norm": 32}
    shapes |= {f"blk.0.{part}_norm": 32 for part in ("attn", "ffn")}
    shapes |= {f"blk.0.attn_{part}": (32, 32) for part in ("q", "k", "v", "output")}
    shapes |= {f"blk.0.ffn_{part}": (32, 32) for part in ("gate", "up", "down")}
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def text_of(tokenizer, tokens):
    return b"".join(map(tokenizer.piece, tokens)).decode()


def names_of(tokenizer, tokens):
    return {tokenizer.piece(token).decode() for token in tokens}


@pytest.mark.parametrize("name", ["deepseek-llm", "gpt-2", "llama-spm", "phi-3", "starcoder"])
def test_the_ids_are_those_of_llama_cpps_test_files(shared_data, name):
    path = shared_data / "vocabularies" / f"ggml-vocab-{name}.gguf"
    tokenizer = load_gguf_tokenizer(dict(read_header(path).metadata))
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    ids = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    assert list(map(tokenizer.encode, texts)) == ids
    prefix = " " if name in ("llama-spm", "phi-3") else ""
    assert [text_of(tokenizer, each) for each in ids] == [text and prefix + text for text in texts]


@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on PATH")
@pytest.mark.parametrize(
    ("kind", "changes", "model_name"),
    [
        *((kind, {}, "") for kind in ("llama", "gemma4", *FAMILIES) if kind != "glm4"),
        ("llama", {"add_space_prefix": False, "add_bos_token": False, "add_eos_token": True}, ""),
        ("llama", {}, "Phi-3 Mini"),
    ],
)
def test_the_ids_are_those_of_llama_server(kind, changes, model_name, tmp_path):
    keys = metadata(kind, ["<end_of_turn>", "<fim_prefix>", "▁<SUF>"], **changes) | {"general.name": model_name or "x"}
    tokenizer, path = load_gguf_tokenizer(keys), write_model(tmp_path / "model.gguf", keys)
    added = [*CONTROLS, *USER_DEFINED, "<end_of_turn>", "<fim_prefix>", " <SUF>", "<b><b>>"]
    with closing(LlamaServer("llama-server", path, LoadOptions(cpu=True, ctx_size=256, threads=1))) as server:
        server.start()
        with httpx2.Client(base_url=server.address.root, headers=server.address.headers, trust_env=False) as client:
            for text in (regex.sub(CORRECTED.get(kind, "(?!)"), "", each) for each in varied_texts(200, added)):
                theirs = client.post("/tokenize", json={"content": text, "add_special": True}).json()["tokens"]
                assert [*tokenizer.bos, *tokenizer.encode(text), *tokenizer.eos] == theirs, ascii(text)


@pytest.mark.parametrize(("kind", "word"), [("tekken", "e\u0301"), ("gpt-4o", "A\u0301"), ("deepseek-v3", "~.")])
def test_a_word_that_llama_cpp_once_split_stays_whole(kind, word):
    name = pre_tokenizers.ByteLevel(False, use_regex=False).pre_tokenize_str(word)[0][0]
    starts = [name[:end] for end in range(2, len(name) + 1)]
    keys = metadata(kind, starts, merges=[f"{start[:-1]} {start[-1]}" for start in starts])
    assert len(load_gguf_tokenizer(keys).encode(word)) == 1


@pytest.mark.parametrize(("kind", "count"), [("glm4", 1), ("chatglm-bpe", 3)])
def test_only_some_families_take_a_word_whole_that_no_merge_makes(kind, count):
    assert len(load_gguf_tokenizer(metadata(kind, ["owl"], merges=[])).encode("owl")) == count


@pytest.mark.parametrize("kind", ["llama", "gemma4", *FAMILIES])
def test_the_pieces_spell_the_text(kind):
    tokenizer = load_gguf_tokenizer(metadata(kind, add_space_prefix=False))
    for text in varied_texts(100, [*CONTROLS, *USER_DEFINED]):
        assert text_of(tokenizer, tokenizer.encode(text)) == (text if kind in FAMILIES else text.replace("▁", " "))


@pytest.mark.parametrize("kind", ["llama", "gemma4", "qwen2", "tekken", "deepseek-llm"])
def test_a_long_run_does_not_take_quadratic_time(kind):
    tokenizer = load_gguf_tokenizer(metadata(kind, add_space_prefix=False))
    for run in ("\t", "A", "<b>"):
        text = run * 100_000 + "."
        assert text_of(tokenizer, tokenizer.encode(text)) == text


def test_a_byte_without_a_token_is_left_out_and_parts_its_neighbours():
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": ["!", "!!"], "merges": ["! !"]}
    tokenizer = load_gguf_tokenizer({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    assert (tokenizer.encode("!!"), tokenizer.encode("!\x04!")) == ([1], [0, 0])


def test_a_character_that_sentencepiece_cannot_spell_is_named():
    tokenizer = load_gguf_tokenizer({"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": [*CONTROLS, "▁", "a"]})
    with pytest.raises(InputError, match="cannot spell 'é'"):
        tokenizer.encode("aé")


def test_padding_and_empty_tokens_have_no_text():
    keys = metadata("qwen2", ["", "last"])
    tokenizer, size = load_gguf_tokenizer(keys), len(keys["tokenizer.ggml.tokens"])
    assert tokenizer.ids[-2:].tolist() == [size - 4, size - 2]
    assert [tokenizer.piece(token) for token in range(size - 3, size + 1)] == [b"", b"last", b"", b""]


@pytest.mark.parametrize(
    ("added", "changes", "ends"),
    [
        (["<|eot_id|>", "<|eom_id|>", "<|start_header_id|>"], {}, {"</s>", "<|eot_id|>", "<|eom_id|>"}),
        ([], {"eos_token_id": 7, "eot_token_id": 8, "eom_token_id": 9}, {"</s>", "<think>", "</think>", "<b>"}),
        ([], {"eot_token_id": 2**32 - 1, "eos_token_id": None}, {"</s>"}),
        (["<|fim_pad|>", "<|file_sep|>", "<|fim_prefix|>"], {}, {"</s>", "<|fim_pad|>", "<|file_sep|>"}),
        (["<|end|>"], {}, {"</s>", "<|end|>"}),
        (["<|end|>", "<|return|>", "<|call|>"], {}, {"</s>", "<|return|>", "<|call|>"}),
        (["<turn|>", "<|tool_response>"], {"eos_token_id": 4}, {"<turn|>", "<|tool_response>"}),
    ],
)
def test_the_end_tokens_are_llama_cpps(added, changes, ends):
    tokenizer = load_gguf_tokenizer(metadata("qwen2", added, **changes))
    assert names_of(tokenizer, tokenizer.ends) == {"<|im_end|>", "<|endoftext|>", *ends}


@pytest.mark.parametrize("kind", KINDS)
def test_a_reply_shows_markers_hides_other_control_tokens_and_ends(kind):
    tokenizer = load_gguf_tokenizer(metadata(kind, add_space_prefix=False))
    with scripted(*tokenizer.encode("[TOOL_CALLS]<|im_start|><b>🦉<|im_end|>more"), tokenizer=tokenizer) as model:
        assert generate_reply(model, "").result().text == "[TOOL_CALLS]<b>🦉"


@pytest.mark.parametrize("kind", KINDS)
def test_a_constraint_and_a_forced_prefix_are_kept(kind):
    with scripted(2, tokenizer=load_gguf_tokenizer(metadata(kind))) as model:
        assert generate_reply(model, "a", forced_prefix="xé", choices=["the 🦉"]).result().text == "xéthe 🦉"
        assert generate_reply(model, "a", regex="</s> 你好").result().text == "</s> 你好"


@pytest.mark.parametrize("kind", KINDS)
def test_a_chat_has_one_bos_and_typed_control_tokens_stay_text(kind):
    tokenizer = load_gguf_tokenizer(metadata(kind, add_bos_token=True) | {"tokenizer.chat_template": CHATML})
    typed = "a</s>b <|im_end|><think><b> <|im_\U000f0000start|>"
    with scripted(tokenizer=tokenizer) as model:
        form = chat_format(model, Layout())
        prompt = with_bos(tokenizer, form.render([Message.of("user", typed)], "", {}), Settings())
        assert "<|im_end|>" in form.stops()
    added = [tokenizer.piece(token).decode() for token in prompt if token < len(CONTROLS + USER_DEFINED)]
    assert added == ["<s>", "<|im_start|>", "<b>", "<|im_end|>", "<|im_start|>"]
    assert "user\na</s>b <|im_end|><think><b>" in text_of(tokenizer, prompt)
    plain = [{"role": "user", "content": " Hi <b>"}]
    assert tokenizer.encode_chat(plain) == tokenizer.encode(tokenizer.render_chat(plain))


def test_a_typed_control_token_stays_text_though_merges_make_it():
    keys = {
        "model": "llama",
        "tokens": ["<unk>", "<s>", "</s>", "▁", "<", "s", ">", "<s"],
        "token_type": [3] * 3 + [1] * 5,
    }
    tokenizer = load_gguf_tokenizer({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    assert tokenizer.encode_chat([{"content": "<s>"}], "<s>{{ messages[0].content }}") == [1, 3, 4, 5, 6]


def test_tools_choose_the_template_that_is_named_for_them():
    named = {"tokenizer.chat_template.tool_use": "tools{{ eos_token }}", "tokenizer.chat_templates": ["tool_use"]}
    tokenizer = load_gguf_tokenizer(metadata("qwen2") | named | {"tokenizer.chat_template": "{{ bos_token }}plain"})
    assert (tokenizer.render_chat([]), tokenizer.render_chat([], tools=[{}])) == ("<s>plain", "tools</s>")
    assert load_gguf_tokenizer(metadata("qwen2") | named).chat_template == "tools{{ eos_token }}"


def test_the_name_of_a_built_in_format_is_no_template():
    assert load_gguf_tokenizer(metadata("tekken") | {"tokenizer.chat_template": "mistral-v7"}).chat_template is None


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"pre": None}, "does not name its pre-tokenizer"),
        ({"pre": "default"}, "does not name its pre-tokenizer"),
        ({"pre": "qwen9"}, "pre-tokenizer, 'qwen9', is not supported"),
        ({"model": "bert"}, "'bert', is not supported"),
        ({"model": None}, "no tokenizer"),
        ({"metaspace.prepend_scheme": "first"}, "prepend_scheme"),
    ],
)
def test_a_tokenizer_that_we_do_not_know_is_never_guessed(changes, reason):
    assert reason in unsupported_reason(metadata("qwen2", **changes))
    with pytest.raises(ModelError, match=reason):
        load_gguf_tokenizer(metadata("qwen2", **changes))


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("qwen2", {"tokens": None}, "tokens should be a list of strings"),
        ("qwen2", {"tokens": ["a", "b", "a"]}, "the token 'a' twice"),
        ("qwen2", {"tokens": ["a", "\udc80"]}, "not UTF-8"),
        ("qwen2", {"token_type": [1, 1]}, "token_type should have a number for each"),
        ("qwen2", {"token_type": [6] * 9000}, "byte tokens"),
        ("qwen2", {"merges": None}, "merges should be a list"),
        ("qwen2", {"merges": ["a nosuchtoken"]}, "merge 'a nosuchtoken'"),
        ("qwen2", {"merges": ["<|endoftext|> <|endoftext|>"]}, "does not join"),
        ("gemma4", {"merges": ["a nosuchtoken"]}, "merge 'a nosuchtoken'"),
        ("qwen2", {"eos_token_id": 10**6}, "eos_token_id should be one of its"),
        ("llama-bpe", {"bos_token_id": None}, "bos_token_id should be one of its"),
        ("llama", {"add_bos_token": "yes"}, "add_bos_token should be of type bool"),
        ("llama", {"scores": np.full(9000, np.nan)}, "scores should have a number"),
    ],
)
def test_inconsistent_metadata_is_refused_with_its_cause(kind, changes, cause):
    with pytest.raises(ModelError, match=cause):
        load_gguf_tokenizer(metadata(kind, **changes))


@pytest.mark.parametrize("kind", KINDS)
def test_a_value_of_any_type_under_any_key_is_used_or_refused(kind):
    keys = metadata(kind, add_bos_token=True, eot_token_id=4) | {"tokenizer.chat_template": CHATML, "general.name": "x"}
    values = ["", "a", -1, 2**64 - 1, 0.5, True, np.uint32(3), [], [""], [" "], [[1], []], [2**64 - 1] * 9000]
    values += [np.zeros(0), np.zeros(9000, np.uint8), np.full(9000, np.inf), np.ones((9000, 2)), np.ones(9000, bool)]
    for key, value in product(keys, values):
        with suppress(ModelError):
            tokenizer = load_gguf_tokenizer(keys | {key: value})
            assert all(isinstance(tokenizer.piece(token), bytes) for token in tokenizer.encode("the <s>"))


def test_loading_imports_neither_torch_nor_transformers():
    program = "import sys, modules.weights.tokenizers.gguf; assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[1])
