"""LaTeX in Markdown, as MathML, which browsers draw by themselves. These are parser rules, so code is left alone."""

import re
from collections.abc import Sequence
from functools import lru_cache
from html import escape, unescape
from typing import Any, Final
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

_LONGEST: Final = 4000
# A single dollar needs no space on its inner side and no digit after its end, which leaves prices alone.
_INLINE: Final = re.compile(
    r"(?:\$\$([^`]+?)\$\$|\\\[([^`]+?)\\\])|\\\(([^`]+?)\\\)|(?<![\w$])\$(?![\s$])([^$`\n]+?)(?<![\s\\])\$(?![\w$])"
)
_CLOSERS: Final = {"$$": "$$", "\\[": "\\]"}
_TAG: Final = re.compile(r"m[a-z]+|none")
# Not `href` or `style`, with which a formula could call another host.
_ATTRIBUTE: Final = re.compile(
    r"display(style)?|math(variant|size)|stretchy|fence|separator|form|accent(under)?|[lr]space|(min|max)size|"
    r"movablelimits|largeop|linethickness|scriptlevel|column(align|span)|notation|width"
)


def add_maths(markdown: MarkdownIt) -> None:
    markdown.inline.ruler.before("escape", "maths", _inline)
    markdown.block.ruler.before("fence", "maths", _block, {"alt": ["paragraph", "list", "blockquote"]})
    markdown.add_render_rule("maths", _render)


def _inline(state: StateInline, silent: bool) -> bool:
    if not (found := _INLINE.match(state.src, state.pos, min(state.posMax, state.pos + _LONGEST))):
        return False
    if not silent:
        token = state.push("maths", "math", 0)
        token.content, token.info = found[found.lastindex or 0], "block" if found[1] or found[2] else "inline"
    state.pos = found.end()
    return True


def _block(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """A formula on lines of its own, some of which may look like a list or a heading's underline."""

    def line(number: int) -> str:
        return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].rstrip()

    if state.is_code_block(first) or not (closer := _CLOSERS.get(line(first))):
        return False
    last = next((number for number in range(first + 1, end) if line(number) in (closer, "")), None)
    if last is None or not line(last):
        return False
    if not silent:
        token = state.push("maths", "math", 0)
        token.content, token.info, state.line = "\n".join(map(line, range(first + 1, last))), "block", last + 1
    return True


def _render(_: Any, tokens: Sequence[Token], index: int, *__: Any) -> str:
    return _mathml(tokens[index].content, tokens[index].info)


@lru_cache(maxsize=1024)
def _mathml(latex: str, display: str) -> str:
    try:
        return _serialised(convert_to_element(latex, display=display))
    except Exception:  # the converter has no common class for its errors
        return f"<code>{escape(latex)}</code>"


def _serialised(element: Element) -> str:
    """The converter's own output is unescaped as a whole, so a formula could put any HTML into it."""
    tag = element.tag if _TAG.fullmatch(element.tag) else "mrow"
    attributes = "".join(f' {name}="{escape(value)}"' for name, value in element.items() if _ATTRIBUTE.fullmatch(name))
    return f"<{tag}{attributes}>{escape(unescape(element.text or ''))}{''.join(map(_serialised, element))}</{tag}>"
