"""Checkpoints whose only tokenizer file is SentencePiece's `tokenizer.model`."""

import json

import gguf
import pytest
from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

from modules.errors import ModelError
from modules.loader import load_model
from modules.text_generation import generate_reply
from tests.small_models import random_transformer

CODE = "def f(x):\n     if x:\n             return  'é🚀'   # a      gap"


@pytest.fixture(scope="module")
def vocabulary(shared_data):
    return shared_data / "vocabularies" / "ggml-vocab-llama-spm.gguf"


@pytest.fixture(scope="module")
def llama_2(vocabulary):
    """Llama 2's tokenizer.model, put together again from a GGUF."""
    fields, proto = gguf.GGUFReader(vocabulary).fields, sentencepiece_model_pb2.ModelProto()
    columns = (fields[f"tokenizer.ggml.{name}"].contents() for name in ("tokens", "scores", "token_type"))
    for piece, score, kind in zip(*columns, strict=True):
        proto.pieces.add(piece=piece, score=score, type=kind)
    proto.trainer_spec.model_type, proto.trainer_spec.byte_fallback = proto.trainer_spec.BPE, True
    proto.normalizer_spec.remove_extra_whitespaces = False
    return proto.SerializeToString()


def checkpoint(folder, model, config=None):
    for path in random_transformer(folder, vocab_size=32000).glob("tokenizer*"):
        path.unlink()
    (folder / "tokenizer.model").write_bytes(model)
    if config:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("config", "bos"),
    [
        (None, (1,)),
        ({"tokenizer_class": "LlamaTokenizer"}, (1,)),
        ({"tokenizer_class": "LlamaTokenizer", "add_bos_token": False}, ()),
    ],
)
def test_the_ids_are_those_of_sentencepiece_and_llama_cpp(llama_2, vocabulary, config, bos, tmp_path):
    texts = vocabulary.with_suffix(".gguf.inp").read_text(encoding="utf-8").split("\n__ggml_vocab_test__\n")[:-1]
    ids = [list(map(int, line.split())) for line in vocabulary.with_suffix(".gguf.out").read_text().splitlines()]
    with load_model(checkpoint(tmp_path, llama_2, config), cpu=True) as model:
        tokenizer = model.tokenizer
        assert list(map(tokenizer.encode, texts)) == ids
        assert tokenizer.encode(CODE) == SentencePieceProcessor(model_proto=llama_2).encode(CODE)
        assert b"".join(map(tokenizer.piece, tokenizer.encode(CODE))).decode() == f" {CODE}"
        assert (tokenizer.bos, tokenizer.ends) == (bos, {2})
        assert generate_reply(model, "Hello world", max_new_tokens=1).result().prompt_tokens == len(bos) + 2


def test_a_chat_template_and_added_tokens_are_kept(llama_2, tmp_path):
    added = {"32000": {"content": "<|user|>", "special": True}}
    config = {"chat_template": "{{ bos_token }}<|user|>{{ messages[0].content }}", "added_tokens_decoder": added}
    with load_model(checkpoint(tmp_path, llama_2, config), cpu=True) as model:
        tokens = model.tokenizer.encode_chat([{"role": "user", "content": "Hello </s>"}])
    assert tokens[:3] == [1, 32000, 15043]
    assert 2 not in tokens


@pytest.mark.parametrize("kept", [0, 5000])
def test_a_damaged_tokenizer_is_named(llama_2, kept, tmp_path):
    with pytest.raises(ModelError, match=r"tokenizer\.model is damaged"):
        load_model(checkpoint(tmp_path, llama_2[:kept]), cpu=True)
