"""Text, PDF and Word files, as text for a prompt."""

from collections.abc import Iterable, Iterator, Sequence
from io import BytesIO
from typing import Final

from modules.errors import InputError, describe
from modules.files import File, as_text
from modules.limits import LARGEST_ATTACHMENT, LONGEST_ATTACHMENT, MOST_PDF_PAGES, require_size
from modules.store import Attachment

_KINDS: Final = "Attach text, a PDF or a Word file (.docx)."


def read_attachment(file: File) -> Attachment:
    require_size(file.name, len(file.data), LARGEST_ATTACHMENT)
    try:
        text = _joined(file, {".pdf": _pdf_pages, ".docx": _word_blocks}.get(file.suffix, _plain)(file))
    except InputError:
        raise
    except Exception as error:  # both readers raise many kinds on a damaged file
        raise InputError(f"{file.name} is damaged, or is not a {file.suffix} file ({describe(error)}).") from None
    if not text:
        raise InputError(f"{file.name} has no text.{' It may be a scan.' * (file.suffix == '.pdf')}")
    return Attachment(file.name, text)


def with_attachments(text: str, attachments: Sequence[Attachment]) -> str:
    """Files come first, so that they can be read while the question is typed."""
    if not attachments:
        return text
    return "\n\n".join([*(f"[File: {name}]\n{body}\n[End of {name}]" for name, body in attachments), text]).rstrip()


def _joined(file: File, parts: Iterable[str]) -> str:
    kept, length = [], 0
    for part in parts:
        kept.append(part)
        if (length := length + len(part)) > LONGEST_ATTACHMENT:
            raise InputError(f"{file.name} has more than {LONGEST_ATTACHMENT:,} characters. Attach a part of it.")
    return as_text("\n".join(kept)).strip("\n").rstrip()


def _plain(file: File) -> Iterator[str]:
    if b"\0" in file.data and file.suffix not in (".txt", ".csv", ".md"):
        raise InputError(f"{file.name} is not text. {_KINDS}")
    yield file.text()


def _pdf_pages(file: File) -> Iterator[str]:
    from pypdf import PdfReader  # slow to import, and seldom needed

    reader = PdfReader(BytesIO(file.data))
    if reader.is_encrypted and not reader.decrypt(""):
        raise InputError(f"{file.name} needs a password. Save a copy without one.")
    if len(reader.pages) > MOST_PDF_PAGES:
        raise InputError(f"{file.name} has more than {MOST_PDF_PAGES:,} pages. Attach a part of it.")
    return (f"{page.extract_text().strip()}\n" for page in reader.pages)


def _word_blocks(file: File) -> Iterator[str]:
    from docx import Document
    from docx.table import Table

    with file.archive():
        document = Document(BytesIO(file.data))
    for block in document.iter_inner_content():
        if isinstance(block, Table):
            yield from (" | ".join(cell.text for cell in row.cells) for row in block.rows)
        else:
            yield block.text
