"""A program that prints the text of the PDF on its input, as JSON.

It runs apart because pypdf is slow and holds the interpreter's lock, which stalls a reply, and cannot be interrupted.
"""

import json
import sys
from io import BytesIO

from pypdf import PdfReader


def _read(data: bytes, most_pages: int, most_characters: int) -> dict[str, object]:
    reader, pages, length = PdfReader(BytesIO(data)), [], 0
    if reader.is_encrypted and not reader.decrypt(""):
        return {"problem": "needs a password. Save a copy without one."}
    if len(reader.pages) > most_pages:
        return {"problem": f"has more than {most_pages:,} pages. Attach a part of it."}
    for page in reader.pages:
        pages.append(f"{page.extract_text().strip()}\n")
        if (length := length + len(pages[-1])) > most_characters:
            break
    return {"pages": pages}


if __name__ == "__main__":
    try:
        answer = _read(sys.stdin.buffer.read(), *map(int, sys.argv[1:]))
    except Exception as error:  # pypdf raises many kinds on a damaged file
        answer = {"problem": f"is damaged, or is not a .pdf file ({type(error).__name__}: {error})."}
    json.dump(answer, sys.stdout)
