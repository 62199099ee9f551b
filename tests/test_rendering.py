from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modules.ui.shared.markdown import Renderer, as_typed

RENDERER = Renderer()
BLOCKS = ["Some *text*.", "- a\n\n- b", "1. a\n\n   b", "```py\nx = 1\n\ny\n```", "````\n```\n\nz\n````", "# Title"]
BLOCKS += ["| a |\n| - |\n| b |", "> a", "$$\nx\n$$"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html.replace(">Copy code<", "><"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    ("text", "formulas"),
    [
        (r"So $x_1^2$, \(a_b * c_d\) and $$\frac{1}{2}$$.", 3),
        ("Thus:\n\\[\na\n=\n- b\n\\]\nDone.", 1),
        ("It costs $5, or $6 and 7 $ more. US$3/$4.", 0),
        ("`$x$` and `\\(x\\)`\n\n```\n$$x$$\n```", 0),
    ],
)
def test_maths_is_found_outside_code_and_prices(text, formulas):
    assert RENDERER.reply(text).count("<math") == formulas


def test_a_formula_cannot_bring_html_or_an_address():
    page = Page(RENDERER.reply(r"$\text{<img src=x>}$ $\href{//a.test}{b}$ $\style{color:red}{c}$ $\frac{$ $a<b$"))
    assert "<img" in page.text and "a<b" in page.text
    assert "img" not in page.tags and page.attributes.isdisjoint({"href", "style", "src"})


@given(st.text("<>&\"' \n\t\\$*_(){}#x=1", max_size=30), st.sampled_from(["", "python", "html", "c++", "unknown"]))
def test_code_shows_as_it_was_written(code, language):
    assert Page(RENDERER.reply(f"```{language}\n{code}\n```")).text == language + code


@given(st.text("<>&\"' \n\\$*_x", max_size=30))
def test_a_users_message_shows_as_it_was_typed(text):
    assert Page(as_typed(text)).text == text


@given(st.lists(st.sampled_from(BLOCKS), max_size=5))
def test_a_growing_reply_looks_like_the_finished_one(blocks):
    assert RENDERER.growing("\n\n".join(blocks)) == RENDERER.reply("\n\n".join(blocks))
