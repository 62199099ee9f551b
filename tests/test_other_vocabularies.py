"""A draft model with another vocabulary reads the target's text in its own tokens, and drafts the target's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from modules.engine.speculative.translation import Translation
from modules.engine.speculative.vocabulary_map import VocabularyMap
from modules.loader import load_model
from modules.text_generation import generate_reply
from modules.weights.download.hub import fetch_model
from modules.weights.tokenizers.hugging_face import TransformersTokenizer
from modules.weights.tokenizers.rwkv import GreedyTokenizer
from tests.small_models import FLAN, GPT2, SMOL, sentencepiece_tokenizer
from tests.test_speculation import machine  # noqa: F401

CODE = "def merge(left, right):\n    if not left:\n        return right  # 1234 naïve 日本語 🙂\n\n\tdone"


def real_tokenizer(name):
    return TransformersTokenizer(AutoTokenizer.from_pretrained(fetch_model(name, lambda _: None)))


def vocabulary(*words, controls=(), ends=(), chat_template=None):
    """A token for each byte, word and control token. `named` has their ids."""
    pieces = dict(enumerate([*(bytes([byte]) for byte in range(256)), *map(str.encode, (*words, *controls, *ends))]))
    named = {piece.decode(errors="replace"): token for token, piece in pieces.items()}
    tokenizer = GreedyTokenizer("bytes", pieces, frozenset(named[end] for end in ends))
    tokenizer.specials = frozenset(named[control] for control in (*controls, *ends))
    tokenizer.named, tokenizer.chat_template = named, chat_template
    return tokenizer


def spelled(tokenizer, tokens):
    return b"".join(map(tokenizer.piece, tokens))


def drafted(vocabularies, *rows, last="x"):
    """The target's logits by text, from the draft model's by text."""
    logits = np.full((len(rows), len(vocabularies.draft.ids)), -np.inf, np.float32)
    for row, values in zip(logits, rows, strict=True):
        row[[vocabularies.draft.named[text] for text in values]] = list(values.values())
    found = vocabularies.candidates(logits, vocabularies.draft.named[last])
    return {
        vocabularies.target.piece(token).decode(): logit for token, logit in zip(found.ids, found.logits, strict=True)
    }


@pytest.fixture(scope="module")
def gpt2_from_smol():
    return VocabularyMap(real_tokenizer(GPT2), real_tokenizer(SMOL))


def test_the_draft_reads_its_own_tokenisation_and_every_byte_of_an_unfinished_character(gpt2_from_smol):
    target, draft, translate = gpt2_from_smol.target, gpt2_from_smol.draft, Translation(gpt2_from_smol)
    tokens = np.array(target.encode(CODE))
    for end in range(1, len(tokens)):
        assert spelled(draft, translate(tokens[:end]).tolist()) == spelled(target, tokens[:end].tolist())
    assert translate(tokens).tolist() == draft.encode(CODE)


@given(st.data())
def test_after_any_rollbacks_a_translation_equals_a_fresh_one(gpt2_from_smol, data):
    choices = st.sampled_from([*gpt2_from_smol.target.encode(CODE), *gpt2_from_smol.target.ends])
    translate, tokens = Translation(gpt2_from_smol), [13]
    for dropped, added in data.draw(st.lists(st.tuples(st.integers(0, 9), st.lists(choices, max_size=40)), max_size=6)):
        tokens = (tokens[: max(len(tokens) - dropped, 0)] + added) or [13]
        assert translate(np.array(tokens)).tolist() == Translation(gpt2_from_smol)(np.array(tokens)).tolist()


@pytest.mark.parametrize("text", ["some words ", "日本語", "\udc80"])
def test_a_step_encodes_only_the_last_words(text):
    vocabularies, lengths = VocabularyMap(vocabulary(" some", " words"), vocabulary("me")), []
    tokens = np.array([128] * 900 if text == "\udc80" else vocabularies.target.encode(text * 300))
    translate, spell = Translation(vocabularies), vocabularies.spell
    translate(tokens[:-1])
    vocabularies.spell = lambda data: lengths.append(len(data)) or spell(data)
    assert spelled(vocabularies.draft, translate(tokens).tolist()) == spelled(vocabularies.target, tokens.tolist())
    assert sum(lengths) <= 33


def test_a_sentencepiece_draft_gets_its_bos_and_no_added_space():
    target, draft = vocabulary(" a"), TransformersTokenizer(sentencepiece_tokenizer())
    assert spelled(draft, Translation(VocabularyMap(target, draft))(np.array(target.encode("b a é"))).tolist()) == (
        "<s>b a é".encode()
    )


def test_a_character_is_drafted_as_its_own_token_and_not_its_byte_fallback():
    target, draft = TransformersTokenizer(sentencepiece_tokenizer()), vocabulary()
    logits = np.zeros((1, 256), np.float32)
    logits[0, ord("a")] = 1
    assert VocabularyMap(target, draft).candidates(logits, 0).likeliest() == target.encode("a")[-1]


def test_chat_markers_become_the_drafts_own_and_its_end_becomes_the_targets():
    controls = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|tool|>"]
    target = vocabulary(controls=controls, ends=["<|end_of_text|>", "<|eot_id|>"], chat_template="<|eot_id|>")
    draft = vocabulary(
        controls=["<|im_start|>", "<fim>"], ends=["<|endoftext|>", "<|im_end|>"], chat_template="<|im_end|>"
    )
    target.bos = [target.named["<|begin_of_text|>"]]
    vocabularies = VocabularyMap(target, draft)
    chat = "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\nHi<|tool|><|eot_id|>"
    found = Translation(vocabularies)(np.array(target.encode(chat))).tolist()
    assert found == draft.encode("<|im_start|>user\nHi<|tool|><|im_end|>")
    assert drafted(vocabularies, {"<|im_end|>": 2, "<fim>": 3, "a": 1}) == {"<|eot_id|>": 2, "a": 1}


def test_a_token_that_the_target_lacks_counts_for_the_first_of_its_spelling():
    vocabularies = VocabularyMap(vocabulary(" cat", " photo"), vocabulary(" photograph", " cat", " photo"))
    assert drafted(vocabularies, {" photograph": 3, " photo": 1, " cat": 2}) == {" photo": 3, " cat": 2}


def test_text_that_ends_inside_a_draft_token_can_go_on_with_its_rest():
    vocabularies = VocabularyMap(vocabulary("   ", ":\n"), vocabulary("\n   "))
    before, after = {"\n   ": np.log(0.8), "\n": np.log(0.2)}, {"a": 5 + np.log(0.75), "b": 5 + np.log(0.25)}
    found = drafted(vocabularies, before, after, last="\n")
    shares = {text: np.exp(logit - 5) * 0.2 for text, logit in found.items()}
    assert shares == pytest.approx({"   ": 0.8, "a": 0.15, "b": 0.05}, rel=1e-5)
    assert [vocabularies.joined(ord(":"), ord(second)) for second in "\na"] == [vocabularies.target.named[":\n"], None]


def test_a_sentencepiece_tokens_bytes_are_what_it_decodes_to():
    theirs = AutoTokenizer.from_pretrained(fetch_model(FLAN, lambda _: None))
    ours, anchor = TransformersTokenizer(theirs), theirs.encode("a", add_special_tokens=False)
    for token in range(3, 32000, 7):
        assert b"a" + ours.piece(token) == theirs.decode([*anchor, token], clean_up_tokenization_spaces=False).encode()


def test_a_real_draft_with_another_vocabulary_saves_passes_and_changes_no_text(machine):  # noqa: F811
    prompt = "The history of the city begins in the"
    cases = [
        {"temperature": 0, "no_repeat_ngram_size": 2},
        {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1, "custom_stopping_strings": '"war"'},
        {"temperature": 0.7, "regex": "[a-z ]{20}é日[0-9]{4}"},
    ]
    texts, passes = [], []
    machine.verify = lambda rows: passes.append(rows) or 1
    with (
        load_model(GPT2, cpu=True, draft_model=SMOL) as model,
        load_model(GPT2, cpu=True, no_speculation=True) as plain,
    ):
        for each in (model, plain):
            replies = [generate_reply(each, prompt, max_new_tokens=16, seed=3, **case).result() for case in cases]
            texts.append([reply.text for reply in replies])
    assert texts[0] == texts[1]
    assert len(passes) < 0.8 * sum(reply.completion_tokens for reply in replies)
