import asyncio
import gc
import json
import re
import weakref
from itertools import product
from types import SimpleNamespace

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from lmformatenforcer import JsonSchemaParser, RegexParser
from pydantic import BaseModel, ConfigDict, Field

from modules.errors import ExtensionError, FilterError, InputError, TokenloomError
from modules.filters import Filter
from modules.filters.format_enforcer import FormatEnforcer
from modules.filters.grammars import compile_grammar
from modules.filters.guided import new_matchers
from modules.text_generation import generate_reply
from modules.weights.tokenizers.hugging_face import TransformersTokenizer
from tests.scripted import Special, job_count, oracle, scripted
from tests.small_models import sentencepiece_tokenizer


class Pet(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: str = Field(max_length=8)
    legs: int = Field(ge=0, le=8)
    tame: bool


class Digits(Filter):
    def __init__(self, count, trigger=None):
        self.left, self.trigger = count, trigger

    def allowed(self):
        return [token for token, piece in enumerate(self.vocabulary.pieces) if len(piece) == 1 and piece.isdigit()]

    def accept(self, token):
        self.left -= 1

    def finished(self):
        return self.left == 0


def write(model, prompt="Answer:", **settings):
    return generate_reply(model, prompt, **{"seed": 1, "max_new_tokens": 80} | settings).result()


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"choices": ["yes", "no", 'né "x"']}, 'yes|no|né "x"'),
        ({"choices": '"🦉鬱"'}, "🦉鬱"),
        ({"regex": r"[0-9]{3}/[a-z]{2}"}, r"[0-9]{3}/[a-z]{2}"),
        ({"regex": "[0-9]{3}", "forced_prefix": "1"}, "1[0-9]{2}"),
        ({"choices": ["yes", "no"], "forced_prefix": "It is: "}, "It is: (yes|no)"),
        ({"grammar_string": 'root ::= "(" [a-c]{2} ("," [0-9]){1,2} ")"'}, r"\([a-c]{2}(,[0-9]){1,2}\)"),
        ({"grammar_string": 'start: "go " WAY\nWAY: "left" | "right"'}, "go (left|right)"),
        ({"regex": "[0-9]{4}", "num_beams": 3}, "[0-9]{4}"),
    ],
)
def test_real_models_keep_to_a_constraint_whatever_the_samplers(real_model, settings, pattern):
    reply = write(real_model, top_k=1, no_repeat_ngram_size=1, **settings)
    assert re.fullmatch(pattern, reply.text)
    assert reply.finish_reason == "stop"


@pytest.mark.parametrize("schema", [Pet, Pet.model_json_schema(), json.dumps(Pet.model_json_schema())])
def test_a_json_schema_in_any_form(real_model, schema):
    assert Pet.model_validate_json(write(real_model, json_schema=schema).text)


def test_forced_tokens_are_computed_in_one_pass():
    with oracle(lambda text: {"1": 1}) as model:
        assert write(model, regex="The number is [0-9], and then [0-9]").text == "The number is 1, and then 1"
    assert model.backend.passes == 2


def test_a_forced_prefix_is_part_of_the_text_and_its_last_token_heals(smol):
    reply = write(smol, "The capital of France is", forced_prefix=" the city of ", temperature=0, max_new_tokens=4)
    assert reply.text == " the city of Paris"
    assert write(smol, forced_prefix="one two three", max_new_tokens=2).text == "one two"


def test_a_forced_prefix_gains_no_space_from_the_tokenizer():
    with scripted(2, tokenizer=TransformersTokenizer(sentencepiece_tokenizer())) as model:
        assert write(model, forced_prefix="aé", choices=["a a"]).text == "aéa a"


def test_a_constraint_wins_over_bans():
    with oracle(lambda text: {}) as model:
        assert write(model, grammar_string='root ::= "ababab"', no_repeat_ngram_size=2).text == "ababab"
        assert write(model, regex="[ab]{6}", custom_token_bans=[97, 98], temperature=0).text == "aaaaaa"


def test_a_constraint_waits_for_its_trigger():
    def think(text):
        wanted = {"p": "hmm", "m": "</th", "h": "ink>maybe"}.get(text[-1], "maybe")
        return {wanted: 2, "ink>": 1, "n": 0.5}

    with oracle(think, ["hmm", "</th", "ink>", "ink>maybe", "maybe"]) as model:
        settings = {"temperature": 0, "max_new_tokens": 9}
        assert (
            write(model, "p", choices=["yes", "no"], constraint_trigger="</think>", **settings).text == "hmm</think>no"
        )
        assert write(model, "p", filters=[Digits(2, "</think>")], **settings).text == "hmm</think>00"
    with scripted("hmm", Special("</think>"), "7", "8") as model:
        assert write(model, filters=[Digits(1, "</think>")]).text == "hmm7"


@pytest.mark.parametrize(
    ("settings", "place"),
    [
        ({"regex": "ab(c"}, r"^regex: unclosed group, at `\(c`\.$"),
        ({"grammar_string": 'root ::= "a"\nb ::= ("x"'}, "^grammar_string: .*line [23]"),
        ({"grammar_string": "root ::= missing"}, "the rule root uses missing"),
        ({"grammar_string": 'start: "a" b\nb: ('}, r"^grammar_string: 2\(5\)"),
        ({"json_schema": '{"type": '}, "^json_schema: it is not JSON.*line 1 column 10"),
        ({"json_schema": {"properties": {"a": {"items": {"type": "strng"}}}}}, r"strng \(at #/properties/a/items\)"),
        ({"grammar_string": "root ::= x\nx ::= [z-a]"}, "the rule x has a backwards range"),
        ({"choices": []}, "at least one choice"),
        ({"forced_prefix": "\ud800"}, "forced_prefix holds half"),
        ({"regex": "a", "choices": ["a"]}, "one constraint, not regex and choices"),
    ],
)
def test_a_bad_constraint_is_refused_with_its_place_before_anything_runs(settings, place):
    with scripted() as model, pytest.raises(InputError, match=place):
        generate_reply(model, "p", **settings)
    assert model.backend.passes == 0


@pytest.fixture(scope="module")
def accepts():
    with scripted() as model:

        def check(grammar, text):
            [matcher] = new_matchers([compile_grammar("grammar_string", grammar)], model.vocabulary)
            return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

        yield check


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= w "a" | "(" root ")"\nw ::= [a-z]+', ["ba", "((baa))"], ["a", "(ba"]),
        ('\ufeffroot ::= "\\u00e9\\x41\\[\\"/" [\\u4e00-\\u9fff] .\r\n# note\r\n', ['éA["/中\n'], ['éA["/a\n']),
        ('root ::= "a"{0} start\nstart ::= "b"', ["b"], ["ab"]),
        ("root ::= [^a-c&&/\\]]+ [+-]", ["z^-", "é+"], ["b+", "&+", "/+", "]+", "z,"]),
        ('root ::= my-rule myRule{2,} \nmy-rule ::= | "a"\nmyRule ::= "b"', ["bb", "abbb"], ["ab"]),
    ],
)
def test_gbnf_keeps_its_language(accepts, grammar, good, bad):
    assert [text for text in good + bad if accepts(grammar, text)] == good


EXPRESSIONS = st.recursive(
    st.sampled_from([('"a"', "a"), ('"ab"', "(ab)"), ("[ab]", "[ab]"), ('"b"', "b")]),
    lambda inner: st.one_of(
        st.builds(lambda x, y: (f"({x[0]} {y[0]})", f"({x[1]}{y[1]})"), inner, inner),
        st.builds(lambda x, y: (f"({x[0]} | {y[0]})", f"({x[1]}|{y[1]})"), inner, inner),
        st.builds(
            lambda x, how: (f"({x[0]}{how})", f"({x[1]}{how})"), inner, st.sampled_from(["*", "+", "?", "{1,2}"])
        ),
    ),
    max_leaves=4,
)


@given(EXPRESSIONS, EXPRESSIONS, st.sampled_from(["", ' | "(" root ")"']))
def test_gbnf_agrees_with_a_regular_expression(accepts, first, second, recursion):
    grammar = f"root ::= x y{recursion}\nx ::= {first[0]}\ny ::= {second[0]}"
    for text in ("".join(letters) for length in range(4) for letters in product("ab", repeat=length)):
        assert accepts(grammar, text) == bool(re.fullmatch(first[1] + second[1], text))


def test_jobs_in_one_batch_have_their_own_filters_or_none(real_model):
    filters = [[Digits(2)], [], [FormatEnforcer(RegexParser("[x-z]{3}"))], None]
    replies = generate_reply(real_model, ["Say:"] * 4, filters=filters, temperature=0, max_new_tokens=6, stream=False)
    texts = dict(sorted((reply.index, reply.text) for reply in replies))
    assert re.fullmatch("[0-9]{2}", texts[0])
    assert re.fullmatch("[x-z]{3}", texts[2])
    assert texts[1] == texts[3] == write(real_model, "Say:", temperature=0, max_new_tokens=6).text


def test_filters_and_triggers_begin_after_a_forced_prefix(smol):
    assert re.fullmatch("The year was [0-9]{4}", write(smol, forced_prefix="The year was ", filters=[Digits(4)]).text)
    closed = "<think>\n\n</think>\n\n"
    assert write(smol, forced_prefix=closed, constraint_trigger="</think>", choices=["a"]).text.split() == [
        "<think>",
        "</think>",
        "a",
    ]
    prompt = "Q: Is snow cold?\nAnswer: yes\nQ: Is fire hot?\nAnswer: yes\nQ: Is ice hot?\n"
    assert (
        write(smol, prompt, constraint_trigger="Answer: ", choices=["maybe", "no"], temperature=0).text == "Answer: no"
    )


def test_a_reply_cannot_end_before_its_trigger():
    with oracle(lambda text: {None: 2, "a": 1}) as model:
        assert (
            write(model, constraint_trigger="!", choices=["b"], max_new_tokens=3, temperature=0).finish_reason
            == "length"
        )


def test_schemas_as_people_have_them(smol):
    class Open(BaseModel):
        tame: bool

    either = {"oneOf": [Pet.model_json_schema(), Open.model_json_schema() | {"additionalProperties": False}]}
    for schema in (Open, {"name": "pet", "strict": True, "schema": Pet.model_json_schema()}, either):
        assert json.loads(write(smol, json_schema=schema, logit_bias={28: 50}).text).keys() <= Pet.model_fields.keys()


@pytest.mark.parametrize(
    ("hooks", "cause"),
    [
        ({"allowed": lambda self: [-1]}, "token id -1"),
        ({"forced": lambda self: [10**6]}, "token id 1000000"),
        ({"accept": lambda self, token: (_ for _ in ()).throw(asyncio.CancelledError())}, "CancelledError"),
        ({"accept": lambda self, token: write(self.model)}, "cannot use the model"),
    ],
)
def test_a_filter_that_misbehaves_cannot_harm_the_model(hooks, cause):
    with oracle(lambda text: {"a": 1}) as model:
        with pytest.raises(TokenloomError, match=cause):
            write(model, filters=[type("Mine", (Filter,), hooks | {"model": model})()])
        digits = Digits(0)
        with pytest.raises(InputError):
            write(model, filters=[digits], custom_token_bans=[10**7])
        assert write(model, filters=[digits]).finish_reason == "stop"


def test_format_enforcer_writes_json(smol):
    parser = JsonSchemaParser({"type": "object", "properties": {"tame": {"type": "boolean"}}, "required": ["tame"]})
    reply = write(smol, "A dog as JSON: ", filters=[FormatEnforcer(parser)], temperature=0)
    assert isinstance(json.loads(reply.text)["tame"], bool)


def test_a_filter_in_the_wrong_place_or_shared_is_an_error():
    shared, used = Digits(1), Digits(0)
    with scripted() as model:
        write(model, filters=[used])
        for prompts, arguments, cause in [
            ("p", {"extensions": [Digits(1)]}, "Pass it in filters"),
            ("p", {"extensions": [RegexParser("a")]}, "none of an extension's hooks"),
            ("p", {"filter": [Digits(1)]}, "filter is not a setting"),
            ("p", {"filters": Digits(1)}, "takes a list"),
            ("p", {"filters": [[Digits(1)]]}, "takes a list"),
            ("p", {"filters": [RegexParser("a")]}, "Filter objects"),
            (["p", "q"], {"filters": [Digits(1), Digits(1)]}, "one list for each of the 2 prompts"),
            (["p", "q"], {"filters": [[Digits(1)]]}, "one list for each"),
            (["p", "q"], {"filters": [[shared], [shared]]}, "already belongs to a job"),
            ("p", {"filters": [used]}, "already belongs to a job"),
        ]:
            with pytest.raises(InputError, match=cause):
                generate_reply(model, prompts, **arguments)
        assert job_count(model) == model.backend.passes == 0


def test_a_filter_that_fails_or_conflicts_fails_its_job_alone():
    class Faulty(Filter):
        def accept(self, token):
            raise KeyError(token)

    with oracle(lambda text: {"a": 1}) as model:
        finals = {}
        with pytest.raises(FilterError, match="Faulty failed: KeyError"):
            for reply in generate_reply(model, ["p", "p"], filters=[[Faulty()], []], max_new_tokens=3):
                finals[reply.index] = reply.finish_reason
        assert finals == {0: "error", 1: "length"}
        with pytest.raises(InputError, match="No token satisfies"):
            write(model, regex="[a-z]", filters=[Digits(1)])


def test_extensions_add_filters_and_logits_processors_to_each_job():
    def no_zero(processors, input_ids):
        assert input_ids.tolist() == [[ord("p")]]
        processors.append(transformers.SuppressTokensLogitsProcessor([ord("0")]))

    hooks = [
        SimpleNamespace(logits_processor_modifier=hook) for hook in (no_zero, lambda items, ids: [*items, Digits(2)])
    ]
    broken = SimpleNamespace(logits_processor_modifier=lambda items, ids: [lambda ids, scores: 1 / 0])
    with oracle(lambda text: {"a": 1}) as model:
        replies = generate_reply(model, ["p", "p"], extensions=hooks, temperature=0, stream=False)
        assert [reply.text for reply in replies] == ["11", "11"]
        with pytest.raises(ExtensionError, match="its logits processor: ZeroDivisionError"):
            write(model, extensions=[broken])


@pytest.mark.parametrize(
    ("so_far", "chosen", "rest"),
    [
        ("ab", {"regex": "abc[0-9]"}, "c[0-9]"),
        ("abc1", {"regex": "abc[0-9]"}, ""),
        ("Well: ", {"regex": "abc[0-9]"}, "abc[0-9]"),
        ("A: ab", {"regex": "abc[0-9]", "forced_prefix": "A: "}, "c[0-9]"),
        ("A", {"regex": "abc[0-9]", "forced_prefix": "A: "}, ": abc[0-9]"),
        ("a", {"regex": "abc[0-9]", "forced_prefix": "ab"}, "bc[0-9]"),
        ("<think>x</think>\n\nab", {"regex": "abc[0-9]"}, "c[0-9]"),
        ("x=>\nab", {"regex": "abc[0-9]", "constraint_trigger": "=>"}, "c[0-9]"),
        ("Here it is: ab", {"regex": "abc[0-9]"}, "c[0-9]"),
        ("I say", {"choices": ["yes"]}, "yes"),
        ("ab", {"regex": " abc[0-9]"}, "c[0-9]"),
        ("A", {"regex": "abc[0-9]", "forced_prefix": "\nA:"}, ":abc[0-9]"),
        ("Aab", {"regex": "abc[0-9]", "forced_prefix": "\nA"}, "c[0-9]"),
        ("Ar", {"forced_prefix": "Arr!"}, "(?s)r!.*"),
    ],
)
def test_a_reply_that_goes_on_resumes_its_constraint_and_its_prefix(smol, so_far, chosen, rest):
    reply = generate_reply(smol, f"Say: {so_far}", reply_so_far=so_far, max_new_tokens=9, seed=0, **chosen).result()
    assert re.fullmatch(rest, reply.text)


def test_a_constraint_does_not_keep_a_closed_models_vocabulary():
    with scripted("a") as model:
        generate_reply(model, "x", regex="[ab]").result()
        vocabulary = weakref.ref(model.vocabulary)
    del model
    gc.collect()
    assert vocabulary() is None
