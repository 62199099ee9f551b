"""Text, PDF and Word files, as text for a prompt."""

import json
import subprocess
import sys
from collections.abc import Iterable, Iterator
from io import BytesIO
from typing import Any, Final

from modules.core.files import File, as_text
from modules.core.limits import LARGEST_ATTACHMENT, LONGEST_ATTACHMENT, PDF_SECONDS, require_size
from modules.core.messages import Attachment
from modules.core.paths import ABOVE_THE_PACKAGE
from modules.errors import InputError, describe

_KINDS: Final = "Attach text, a PDF or a Word file (.docx)."
_BESIDE_THE_BODY: Final = ("/header", "/footer", "/footnotes", "/endnotes")
# The last four are formatting, or repeat or undo other text.
_WORD_MARKS: Final = {"tab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"} | dict.fromkeys(
    ("pPr", "Fallback", "moveFrom", "del"), ""
)


def read_attachment(file: File) -> Attachment:
    require_size(file.name, len(file.data), LARGEST_ATTACHMENT)
    try:
        text = _joined(file, {".pdf": _pdf_pages, ".docx": _word_blocks}.get(file.suffix, _plain)(file))
    except InputError:
        raise
    except Exception as error:  # python-docx raises many kinds on a damaged file
        raise _damaged(file, describe(error)) from None
    if not text:
        raise InputError(f"{file.name} has no text.{' It may be a scan.' * (file.suffix == '.pdf')}")
    return Attachment(file.name, text)


def _damaged(file: File, cause: str) -> InputError:
    return InputError(f"{file.name} is damaged, or is not a {file.suffix} file ({cause}).")


def _joined(file: File, parts: Iterable[str]) -> str:
    kept, length = [], 0
    for part in parts:
        kept.append(part)
        if (length := length + len(part)) > LONGEST_ATTACHMENT:
            raise InputError(f"{file.name} has more than {LONGEST_ATTACHMENT:,} characters. Attach a part of it.")
    return as_text("\n".join(kept)).strip("\n").rstrip()


def _plain(file: File) -> Iterator[str]:
    try:
        yield file.plain_text()
    except InputError:
        raise InputError(f"{file.name} is not text in UTF-8, or in UTF-16 with a BOM. {_KINDS}") from None


def _pdf_pages(file: File) -> Iterator[str]:
    command = [sys.executable, "-m", "modules.chat.pdf_text"]
    try:
        reader = subprocess.run(
            command, cwd=ABOVE_THE_PACKAGE, input=file.data, capture_output=True, timeout=PDF_SECONDS, check=True
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"{file.name} takes more than {PDF_SECONDS} seconds to read. Attach a part of it.") from None
    except subprocess.CalledProcessError:
        raise InputError(f"Reading {file.name} was cut short, perhaps for lack of memory.") from None
    if "damage" in (answer := json.loads(reader.stdout)):
        raise _damaged(file, answer["damage"])
    if "problem" in answer:
        raise InputError(f"{file.name} {answer['problem']}")
    yield from (page.replace("\0", "\ufffd") for page in answer["pages"])  # a font's glyph that names no character


def _word_blocks(file: File) -> Iterator[str]:
    """Read the blocks from the XML, because python-docx omits tracked insertions, form fields and inner tables."""
    from docx import Document
    from docx.oxml import parse_xml

    with file.archive():
        document = Document(BytesIO(file.data))
    beside = (each.target_part for each in document.part.rels.values() if each.reltype.endswith(_BESIDE_THE_BODY))
    texts = (_word_text(root).strip("\n") for root in (document.element, *(parse_xml(part.blob) for part in beside)))
    yield from dict.fromkeys(filter(None, texts))


def _word_text(element: Any) -> str:
    name = str(element.tag).rpartition("}")[2]
    if name in _WORD_MARKS:
        return _WORD_MARKS[name]
    if name == "tr":
        return (
            " | ".join(_word_text(cell).strip() for cell in element if not str(cell.tag).endswith(("Pr", "PrEx")))
            + "\n"
        )
    text = (element.text or "") if name == "t" else "".join(map(_word_text, element))
    return f"{text}\n" if name == "p" else text
