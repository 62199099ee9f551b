"""Messages as HTML. Text is escaped here, once."""

import re
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from html import escape
from typing import Any, Final

from markdown_it import MarkdownIt
from markdown_it.token import Token
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import find_lexer_class_by_name
from pygments.util import ClassNotFound

from modules.ui.shared.maths import add_maths

_LONGEST_HIGHLIGHTED: Final = 30_000
_STRETCH: Final = re.compile(r"(?:.*\n){20,60}?(?=\n)|(?:.*\n){1,60}")  # of lines, up to a blank one if that comes soon
_CLOSER: Final = re.compile(r"^```[ \t]*$\n?", re.MULTILINE)
_FENCED: Final = re.compile(rf"^```([^`\n]*)\n(.*?){_CLOSER.pattern}", re.MULTILINE | re.DOTALL)
_ACTION: Final = re.compile(r"(?<!\S)\*[^\s*][^*\n]*(?<!\s)\*(?![\w*])")
_FENCE: Final = re.compile(r"\s*(`{3,}(?=[^`]*$)|~{3,})(.*)", re.DOTALL)
_MAY_CONTINUE: Final = re.compile(r"[\s*+-]|\d")  # a list goes on after a blank line


class Renderer:
    """No raw HTML, and no images, which would let a reply make the browser call another host."""

    def __init__(self) -> None:
        self._markdown = MarkdownIt("js-default", {"breaks": True}).disable("image").use(add_maths)
        self._markdown.add_render_rule("fence", _render_code)
        self._markdown.add_render_rule("code_block", _render_code)
        self.reply = lru_cache(maxsize=8192)(self._markdown.render)

    def growing(self, text: str) -> str:
        """Finished blocks come from the cache, so a frame costs the same however long the reply is."""
        *finished, last = _blocks(text)
        return "".join([*map(self.reply, finished), self._markdown.render(last, {"is_growing": True})])


def as_typed(text: str) -> str:
    """A user's message keeps every character: Markdown would eat a path's backslashes. Code and *actions* stand out."""

    def prose(part: str) -> str:
        marked = _ACTION.sub(r"<em>\g<0></em>", escape(part))
        return f"<p>{marked}</p>" if part else ""

    end = max((closer.end() for closer in _CLOSER.finditer(text)), default=0)  # each open fence would search the rest
    parts = _FENCED.split(text[:end])
    before, *rest = *parts[:-1], parts[-1] + text[end:]
    blocks = zip(rest[::3], rest[1::3], rest[2::3], strict=True)
    return prose(before) + "".join(_code_block(code, language) + prose(after) for language, code, after in blocks)


def _blocks(text: str) -> Iterator[str]:
    lines: list[str] = []
    fence = ""
    for line in text.splitlines(keepends=True):
        if not fence and lines[-1:] == ["\n"] and not _MAY_CONTINUE.match(line):
            yield "".join(lines)
            lines = []
        lines.append(line)
        if mark := _FENCE.match(line):
            fence = "" if fence and mark[1].startswith(fence) and not mark[2].strip() else fence or mark[1]
    yield "".join(lines)


def _render_code(_: Any, tokens: Sequence[Token], index: int, __: Any, env: dict[str, Any]) -> str:
    return _code_block(tokens[index].content, tokens[index].info, env.get("is_growing", False))


def _code_block(code: str, info: str, is_growing: bool = False) -> str:
    """Growing code is highlighted in stretches, so that a frame pays only for the last. That may miss a long string."""
    language, code = "".join(info.split()[:1]), code.removesuffix("\n")
    if len(code) > _LONGEST_HIGHLIGHTED or not _lexer(language.lower()):
        marked = escape(code)
    else:
        stretches = _STRETCH.findall(f"{code}\n") if is_growing else [f"{code}\n"]
        marked = "".join(_highlight(stretch, language.lower()) for stretch in stretches).removesuffix("\n")
    caption = f'<span>{escape(language)}</span><button class="copy-code quiet" data-icon="copy">Copy code</button>'
    return (
        f'<figure class="code"><figcaption>{caption}</figcaption><pre tabindex="0"><code>{marked}</code></pre></figure>'
    )


@lru_cache(maxsize=256)
def _highlight(code: str, language: str) -> str:
    return highlight(code, _lexer(language), _formatter())


@lru_cache(maxsize=256)
def _lexer(language: str) -> Any:
    try:
        return find_lexer_class_by_name(language)(stripnl=False)
    except ClassNotFound:
        return None


@cache
def _formatter() -> "HtmlFormatter[str]":
    return HtmlFormatter(nowrap=True, classprefix="token-")
