"""A program that prints the text of the PDF on its input, as JSON.

It runs apart because pypdf is slow and holds the interpreter's lock, which stalls a reply, and cannot be interrupted.
"""

import json
import sys
from io import BytesIO

from pypdf import PdfReader

from modules.core.limits import LONGEST_ATTACHMENT, MOST_PDF_PAGES
from modules.errors import describe


def _read(data: bytes) -> dict[str, object]:
    reader, pages, length = PdfReader(BytesIO(data)), [], 0
    if reader.is_encrypted and not reader.decrypt(""):
        return {"problem": "needs a password. Save a copy without one."}
    if len(reader.pages) > MOST_PDF_PAGES:
        return {"problem": f"has more than {MOST_PDF_PAGES:,} pages. Attach a part of it."}
    for page in reader.pages:
        pages.append(f"{page.extract_text().strip()}\n")
        if (length := length + len(pages[-1])) > LONGEST_ATTACHMENT:
            break
    return {"pages": pages}


if __name__ == "__main__":
    try:
        answer = _read(sys.stdin.buffer.read())
    except Exception as error:  # pypdf raises many kinds on a damaged file
        answer = {"damage": describe(error)}
    json.dump(answer, sys.stdout)
