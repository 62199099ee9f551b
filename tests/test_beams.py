import re

import pytest
import torch
from numpy import log
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from modules.errors import InputError
from modules.loader import load_model
from modules.stopping_criteria import StopOnStrings
from modules.text_generation import generate_reply
from tests.scripted import oracle
from tests.small_models import FLAN, SMOL

SEARCHES = [
    {"no_repeat_ngram_size": 2},
    {"repetition_penalty": 1.4},
    {"num_beams": 3},
    {"num_beams": 4, "no_repeat_ngram_size": 2, "repetition_penalty": 1.2, "length_penalty": 0.0},
    {"num_beams": 2, "early_stopping": True, "length_penalty": 2.0},
    {"num_beams": 3, "early_stopping": "never"},
]


@pytest.fixture(scope="module")
def flan():
    with load_model(FLAN, cpu=True) as model:
        yield model


@pytest.mark.parametrize(
    ("fixture", "name", "factory", "prompt"),
    [
        ("smol", SMOL, AutoModelForCausalLM, "Question: Is the sky blue?\n"),
        ("flan", FLAN, AutoModelForSeq2SeqLM, "Write a sentence about a dog and a dog."),
    ],
)
def test_searches_equal_transformers(fixture, name, factory, prompt, request):
    model, tokenizer = request.getfixturevalue(fixture), AutoTokenizer.from_pretrained(name)
    reference, inputs = factory.from_pretrained(name, dtype=torch.float32), tokenizer(prompt, return_tensors="pt")
    for search in SEARCHES:
        [tokens] = reference.generate(**inputs, do_sample=False, max_new_tokens=14, **search)
        expected = tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        reply = generate_reply(model, prompt, do_sample=False, max_new_tokens=14, **search).result()
        assert reply.text == expected.removeprefix(prompt), search


@pytest.mark.parametrize(("length_penalty", "text", "stop"), [(0, "a", "."), (1, "bbbbbb", None)])
def test_a_beam_that_meets_a_stop_is_finished_and_competes(length_penalty, text, stop):
    def logits(text):
        return {"p": {"a": log(0.6), "b": log(0.4)}, "a": {".": 0}, ".": {"x": 0}}.get(text[-1], {"b": 0})

    with oracle(logits) as model:
        settings = {"num_beams": 2, "length_penalty": length_penalty, "early_stopping": "never", "max_new_tokens": 6}
        [reply] = generate_reply(model, "p", stop=".", **settings)
    assert (reply.text, reply.delta, reply.stop_string) == (text, text, stop)


def test_each_row_of_a_batch_of_searches_stops_by_itself(real_model):
    prompts, settings = ["1, 2, 3,", "The sea is"], {"num_beams": 2, "max_new_tokens": 8, "stop": ["5", "e"]}
    together = {
        reply.index: (reply.text, reply.stop_string) for reply in generate_reply(real_model, prompts, **settings)
    }
    for index, prompt in enumerate(prompts):
        [alone] = generate_reply(real_model, prompt, **settings)
        assert together[index] == (alone.text, alone.stop_string)
        assert not re.search("[5e]", alone.text)


def test_an_encoder_decoder_takes_stops_and_constraints(flan):
    def write(prompt, **settings):
        return generate_reply(flan, prompt, temperature=0, max_new_tokens=20, **settings).result().text

    german = "Translate to German: The house is small."
    assert write(german).startswith("Das Haus ist klein")
    assert write(german, stop="s ist") == write(german, stop="s ist", num_beams=2) == "Das Hau"
    assert write(german, forced_prefix="Dieses").startswith("Dieses Haus")
    for review, verdict in [("I loved it", "positive"), ("I hated it", "negative")]:
        assert write(f"Review: {review}. Is it positive or negative?", choices=["negative", "positive"]) == verdict
    assert re.fullmatch("[0-9]{2}", write("How old is he?", regex="[0-9]{2}"))
    with pytest.raises(InputError, match="no token for"):
        write(german, json_schema={"type": "object"})


@pytest.mark.parametrize("beams", [1, 2])
def test_the_matcher_works_inside_transformers_generate(beams):
    tokenizer = AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    inputs = tokenizer(["Counting: 0, 1, 2,", "a, b, c, d, e, f,"], return_tensors="pt", padding=True)
    stops = StopOnStrings(tokenizer, '", 4", "k", "2"', prompt_length=inputs.input_ids.shape[1])
    network = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    rows = network.generate(
        **inputs, stopping_criteria=[stops], num_beams=beams, early_stopping=True, max_new_tokens=30
    )
    assert [stops.text(row) for row in rows] == [" 3", " g, h, i, j, "]
    assert rows.shape[1] < inputs.input_ids.shape[1] + 15
