import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modules.core.settings import Settings
from modules.core.stop_field import StopFieldError, format_stop_field, parse_stop_field
from modules.errors import InputError
from modules.text_generation import generate_reply
from modules.ui.settings.stop_bench import mark_stops
from tests.scripted import scripted


@pytest.mark.parametrize(
    ("field", "stops"),
    [
        (r'"token","\n","###","\\n###","Alice:"', ["token", "\n", "###", "\\n###", "Alice:"]),
        (r'"a, b", "\n##", " say \"hi\"", "終"', ["a, b", "\n##", ' say "hi"', "終"]),
        (r"\nEND", ["\nEND"]),
        ("[INST]", ["[INST]"]),
        ("(aside)", ["(aside)"]),
        ("Bob's turn:", ["Bob's turn:"]),
        (" the ", [" the "]),
        ("\n", ["\n"]),
        ("1+1", ["1+1"]),
        ("'a', \"it's\",", ["a", "it's"]),
        ("“a”, ‘b’, „c“, ”d”", ["a", "b", "c", "d"]),
        ('"“curly” inside"', ["“curly” inside"]),
        (' [ "a", "]" , ] ', ["a", "]"]),
        ('("a", "b")', ["a", "b"]),
        (', "added by an extension"', ["added by an extension"]),
        ('\ufeff"a\r\nb",\r\n\r\n"c"\r\n', ["a\nb", "c"]),
        (r'"\x41\101\u00e9\U0001F989\ud83e\udd89\N{BULLET}\/\t\d"', ["AAé🦉🦉•/\t\\d"]),
        ("", []),
        ("  ", []),
        ("[ ]", []),
    ],
)
def test_fields_as_people_type_them(field, stops):
    assert parse_stop_field(field) == stops


@pytest.mark.parametrize(
    ("field", "cause"),
    [
        ('"open', "quote at character 1 is never closed"),
        (r'"a", "b\"', "quote at character 6 is never closed"),
        ('["a", "b"', "bracket at character 1 is never closed"),
        ("a, b", "comma at character 2 is ambiguous"),
        ("[INST], [/INST]", "ambiguous"),
        ('"a" "b"', "comma is missing at character 5"),
        ('"a", b', "stop at character 6 needs quotes"),
        ('"a" + __import__("os").name', "comma is missing"),
        (r'"\x4"', "incomplete"),
        (r'"\UFFFFFFFF"', "names no character"),
        (r'"\ud83e"', "surrogate"),
    ],
)
def test_a_mistake_is_named_with_its_field_and_place(field, cause):
    with pytest.raises(InputError, match=f"^custom_stopping_strings: .*{cause}"):
        Settings.parse({"custom_stopping_strings": field})


@given(st.lists(st.text()), st.sampled_from([format_stop_field, json.dumps, repr]))
def test_any_list_survives_being_written_as_a_field(stops, write):
    assert parse_stop_field(write(stops)) == stops


@given(st.text("\"'“”[](),\\ \nxuN{}0a"))
def test_any_field_is_parsed_or_refused_cleanly(field):
    try:
        stops = parse_stop_field(field)
    except StopFieldError as error:
        assert f"character {error.place + 1}" in str(error)
        assert error.place < len(field)
        return
    assert parse_stop_field(format_stop_field(stops)) == stops


@given(st.text("ab\n", max_size=12), st.lists(st.text("ab\n", min_size=1, max_size=3), unique=True, max_size=4))
def test_the_workbench_marks_each_stop_and_keeps_what_a_reply_would(text, stops):
    marked = mark_stops(text, stops)

    def joined(wanted):
        return "".join(piece["text"] for piece in marked["pieces"] if wanted(piece))

    with scripted(*text) as model:
        reply = generate_reply(model, "p", stop=stops).result()
    assert (joined(lambda piece: piece["kept"]), marked["winner"]) == (reply.text, reply.stop_string)
    assert joined(bool) == text
    for stop in stops:
        assert joined(lambda piece, stop=stop: stop in piece["stops"]) == (stop if stop in text else "")


@pytest.mark.parametrize("name", ["stop", "stopping_strings", "custom_stopping_strings"])
def test_a_stop_is_a_string_a_list_or_nothing(name):
    assert Settings.parse({name: "END"}).stops == Settings.parse({name: ["END"]}).stops == ("END",)
    assert [Settings.parse({name: empty}).stops for empty in (None, [], "", [""])] == [()] * 4
    with pytest.raises(InputError, match=name):
        Settings.parse({name: [7]})


def test_stop_and_list_entries_are_literal():
    assert Settings.parse({"stop": r'"a", \n', "custom_stopping_strings": [r"\n"]}).stops == (r"\n", r'"a", \n')
