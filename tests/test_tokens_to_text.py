from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from modules.text_generation import generate_reply
from modules.weights.tokenizers.hugging_face import TransformersTokenizer
from modules.weights.tokenizers.rwkv import rwkv_tokenizer
from tests.scripted import scripted
from tests.small_models import sentencepiece_tokenizer


@pytest.fixture(scope="module")
def world():
    return rwkv_tokenizer(65536, Path("model.pth"))


@pytest.fixture(params=["world", "byte-level", "sentencepiece"], scope="module")
def tokenizer(request, world, smol):
    pieces = TransformersTokenizer(sentencepiece_tokenizer())
    return {"world": world, "byte-level": smol.tokenizer, "sentencepiece": pieces}[request.param]


def deltas(tokenizer, data):
    """Stream the bytes, one a token."""
    single = {tokenizer.piece(token): token for token in tokenizer.ids[:400].tolist()}
    with scripted(*(single[bytes([byte])] for byte in data), tokenizer=tokenizer) as model:
        return [reply.delta for reply in generate_reply(model, "a", max_new_tokens=len(data))]


def test_a_character_split_over_tokens_arrives_whole(tokenizer):
    assert deltas(tokenizer, "🦉鬱".encode()) == ["", "", "", "🦉", "", "", "鬱"]


def test_a_reply_cut_inside_a_character_ends_before_it(tokenizer):
    assert deltas(tokenizer, "a🦉".encode()[:3]) == ["a", "", ""]


def test_a_bad_byte_does_not_stall_the_stream(tokenizer):
    assert deltas(tokenizer, "é".encode() + b"\x80ok") == ["", "é", "\ufffd", "o", "k"]
    with scripted(b"\xff", "ok", "!") as model:
        assert [reply.delta for reply in generate_reply(model, "a")] == ["\ufffd", "ok", "!", ""]


@pytest.mark.parametrize(
    ("prompt", "token", "whole"),
    [("The cat", "▁sat", "The cat sat"), ("unbeliev", "able", "unbelievable"), ("4,", "5", "4,5")],
)
def test_no_space_is_guessed_or_lost(prompt, token, whole):
    source = sentencepiece_tokenizer([token])
    with scripted(source.convert_tokens_to_ids(token), 2, tokenizer=TransformersTokenizer(source)) as model:
        assert prompt + generate_reply(model, prompt).result().text == whole


def test_id_0_ends_a_world_reply(world):
    with scripted(*world.encode("Hi"), 0, 33, tokenizer=world) as model:
        reply = generate_reply(model, "a").result()
    assert (reply.text, reply.finish_reason) == ("Hi", "stop")


@pytest.mark.parametrize("temperature", [0, 1])
def test_an_id_without_text_is_never_sampled(world, temperature):
    logits = np.zeros(65536, np.float32)
    logits[[65533, *world.encode("Hi")]] = 200, 100
    with scripted(logits, 0, tokenizer=world, width=65536) as model:
        assert generate_reply(model, "a", temperature=temperature).result().text == "Hi"


@given(st.text(st.characters(codec="utf-8", min_codepoint=32), max_size=30))
def test_pieces_spell_the_text(world, smol, text):
    for tokenizer in (world, smol.tokenizer):
        known = "".join(character for character in text if ord(character) < 0x40000)  # SmolLM2 lacks some lead bytes
        assert b"".join(map(tokenizer.piece, tokenizer.encode(known))).decode() == known


def test_world_tokens_equal_the_packages(world):
    from importlib.resources import files

    from rwkv.rwkv_tokenizer import TRIE_TOKENIZER

    reference = TRIE_TOKENIZER(str(files("rwkv") / "rwkv_vocab_v20230424.txt"))
    assert {token: world.piece(token) for token in reference.idx2token} == reference.idx2token
    for text in (Path(__file__).read_text(encoding="utf-8"), "終わり。\n\n  x", "t", "th", "the"):
        assert world.encode(text) == reference.encode(text)


def test_the_pile_tokenizer_is_found_beside_the_checkpoint(shared_data):
    pile = rwkv_tokenizer(50304, shared_data / "model.pth")
    assert (pile.ends, pile.bos, pile.ids[-1]) == ({0}, (), 50276)
    for script in ([535], [187, 187]):
        with scripted(*pile.encode("a    é"), *script, 66, tokenizer=pile) as model:
            assert generate_reply(model, "a", stop="\n\n").result().text == "a    é"
