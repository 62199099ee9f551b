import threading
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modules.errors import ExtensionError, InputError
from modules.extensions import load_extension
from modules.storage.content import Content
from modules.text_generation import generate_reply
from tests.scripted import eventually, job_count, last_prompt, scripted
from tests.test_stopping import cut_whole


def extension(**hooks):
    return SimpleNamespace(**hooks)


def replies(script, *extensions, **settings):
    with scripted(*script) as model:
        return list(generate_reply(model, "prompt", extensions=extensions, **settings))


def install(folder, name, **files):
    (folder / "extensions" / name).mkdir(parents=True)
    for file, code in files.items():
        (folder / "extensions" / name / f"{file}.py").write_text(code)
    return Content(folder)


@pytest.mark.parametrize("stream", [True, False])
def test_a_stop_in_the_modified_text_ends_the_reply(stream):
    got = replies(["go ", "st", "op", " on"], extension(output_modifier=str.upper), stop="STOP", stream=stream)
    final = got[-1]
    assert (final.text, final.raw_text, final.finish_reason, final.stop_string) == ("GO ", "go ", "stop", "STOP")
    assert all("ST" not in reply.text for reply in got)
    assert [reply.delta for reply in got] == [""] * (len(got) - 1) + ["GO "]


def test_a_modified_stop_cancels_the_job_at_once():
    with scripted("a", "b", *["x"] * 5000, delay=0.005) as model:
        generation = generate_reply(model, "p", extensions=[extension(output_modifier=str.upper)], stop="B")
        assert generation.result().text == "A"
        eventually(lambda: job_count(model) == 0, 1)
        assert model.backend.passes < 50


def test_modifiers_never_see_a_fragment_of_a_raw_stop():
    seen = []
    spy = extension(output_modifier=lambda text: seen.append(text) or text.replace("#", "?"))
    assert replies(["a", "b#", "#", "# c"], spy, stop="###")[-1].text == "ab"
    assert seen == ["a", "ab"]


@pytest.mark.parametrize(
    ("modify", "stop", "text", "raw"),
    [
        (lambda text: text.replace("cat", "dog"), "dog", "the big ", "the big "),
        (lambda text: f"<i>{text.upper()}</i>", "CAT", "<i>THE BIG ", "the big "),
        (lambda text: text.replace("the", "just a").upper(), "G C", "JUST A BI", "the "),
    ],
)
def test_the_raw_text_ends_at_the_last_token_before_a_modified_stop(modify, stop, text, raw):
    final = replies(["the ", "big ", "c", "at", " sat"], extension(output_modifier=modify), stop=stop)[-1]
    assert (final.text, final.raw_text) == (text, raw)


def test_modified_text_that_was_held_back_is_released_at_the_end():
    assert replies(["a", "s"], extension(output_modifier=str.upper), stop="STOP")[-1].text == "AS"


@pytest.mark.parametrize(
    ("takes_state", "params", "calls"),
    [
        (False, {}, ["a", "ab", "abc"]),
        (True, {}, ["abc"]),
        (False, {"streaming": False}, ["abc"]),
        (True, {"streaming": True}, ["a", "ab", "abc"]),
    ],
)
@pytest.mark.parametrize("stream", [True, False])
def test_the_signature_decides_how_often_a_modifier_runs(takes_state, params, calls, stream):
    seen = []

    def old(text):
        seen.append(text)
        return text + "! END hidden"[: 99 if text == "abc" else 0]

    modifier = (lambda text, state, is_chat=False: old(text)) if takes_state else old
    got = replies("abc", extension(output_modifier=modifier, params=params), stop=" END", stream=stream)
    assert seen == calls
    assert "".join(reply.delta for reply in got) == got[-1].text == "abc!"


def test_a_finishing_modifier_gets_text_that_is_cut_at_a_modified_stop():
    spoken = []
    speech = extension(output_modifier=lambda text, state: spoken.append(text) or f"{text}♪")
    assert replies(["go ", "stop"], speech, extension(output_modifier=str.upper), stop="STOP")[-1].text == "GO ♪"
    assert spoken == ["GO "]


@given(st.lists(st.text("abAB", min_size=1, max_size=3), max_size=6), st.lists(st.text("AB", min_size=1, max_size=3)))
def test_the_result_is_cut_at_raw_and_at_modified_stops(script, stops):
    raw, _ = cut_whole("".join(script), stops)
    final = replies(script, extension(output_modifier=str.upper), stop=stops)[-1]
    assert final.text == cut_whole(raw.upper(), stops)[0]
    assert final.text.startswith(final.raw_text.upper())


def test_modifiers_run_outside_the_engine_thread():
    threads = set()
    replies("ab", extension(output_modifier=lambda text: threads.add(threading.current_thread()) or text))
    assert threads == {threading.current_thread()}


def test_hooks_chain_in_order_in_both_eras_signatures():
    def state_modifier(state):
        state["custom_stopping_strings"] += ', "c"'
        return state | {"mine": "!"}

    old = extension(input_modifier=lambda text: f"old({text})", output_modifier=lambda text: f"[{text}]")
    new = extension(
        state_modifier=state_modifier,
        input_modifier=lambda text, state, is_chat=True: f"new({text}, {is_chat})",
        output_modifier=lambda text, state: text + state["mine"],
    )
    with scripted(*"abcd") as model:
        assert generate_reply(model, "p", extensions=[new, old]).result().text == "[ab!]"
    assert last_prompt(model) == "old(new(p, False))"


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def output_modifier(text):\n    return 1 / 0", "in output_modifier, line 2: ZeroDivisionError"),
        ("def output_modifier(text, state): pass", "returned NoneType, not str"),
        ("def input_modifier(text): raise SystemExit", "in input_modifier"),
        ("def state_modifier(state): return state | {'top_p': 3}", "bad setting: top_p"),
        ("def setup(): raise OSError('no voice')", "in setup, line 1: OSError: no voice"),
        ("import modules.shared", "No module named 'modules.shared'"),
        ("def broken(", "SyntaxError"),
    ],
)
def test_an_extension_that_fails_is_named_and_the_model_lives_on(code, message, tmp_path):
    content = install(tmp_path, "faulty", script=code)
    with scripted("a") as model:
        with pytest.raises(ExtensionError, match=f"The extension faulty .*{message}"):
            generate_reply(model, "p", extensions=[load_extension("faulty", content)]).result()
        assert generate_reply(model, "p").result().text == "a"


def test_a_users_extension_gets_its_params_before_setup_and_imports_its_own_files(tmp_path, caplog):
    script = """
from extensions.mine.helper import LEFT
from .helper import RIGHT
params = {"word": "default"}
def setup(): params["ready"] = LEFT + params["word"] + RIGHT
def custom_generate_reply(*_): pass
"""
    content = install(tmp_path, "mine", script=script, helper="LEFT, RIGHT = '<>'")
    assert load_extension("mine", content, {"word": "set"}).params["ready"] == "<set>"
    assert "custom_generate_reply" in caplog.text
    with pytest.raises(InputError, match=r"no extension named '\.\./mine'.*regex_replace"):
        load_extension("../mine", content)


def test_regex_replacement_on_real_models(real_model):
    settings = {"temperature": 0, "max_new_tokens": 12}
    plain = generate_reply(real_model, "Once upon a time", **settings).result().text
    rules = load_extension("regex_replace", params={"rules": [r"(\w)\b => \1§", ""]})
    reply = generate_reply(real_model, "Once upon a time", extensions=[rules], **settings).result()
    assert "§" in reply.text
    assert reply.text.replace("§", "") == reply.raw_text == plain
    stopped = generate_reply(real_model, "Once upon a time", extensions=[rules], stop="§", **settings).result()
    assert stopped.stop_string == "§"
    assert reply.text.startswith(stopped.text)


def test_a_bad_regex_rule_is_named():
    with pytest.raises(ExtensionError, match="rule 2: missing"):
        load_extension("regex_replace", params={"rules": "a => b\n( => c"})
