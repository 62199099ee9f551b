"""Files as other tools write them."""

import base64
import json
import struct
import zipfile
import zlib
from io import BytesIO

from PIL import Image

from modules.conversation.context.characters import card_macros, paragraphs, resolve_character
from modules.core.files import File
from modules.storage.library.card_files import load_card


def picture(colour="red", form="PNG", size=(1, 1)):
    Image.new("RGB", size, colour).save(output := BytesIO(), form)
    return output.getvalue()


def png_card(**chunks):
    """The chunks stand just before IEND, after the pixels."""
    png = picture()
    for keyword, card in chunks.items():
        body = b"tEXt" + keyword.encode() + b"\0" + base64.b64encode(json.dumps(card).encode())
        png = png[:-12] + struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body)) + png[-12:]
    return png


def zipped(files):
    with zipfile.ZipFile(output := BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return output.getvalue()


def v2(**data):
    return {"spec": "chara_card_v2", "spec_version": "2.0", "data": data}


def v3(**data):
    return {"spec": "chara_card_v3", "spec_version": "3.0", "data": data}


def world(**contents):
    return {"entries": {str(uid): {"key": [key], "content": text} for uid, (key, text) in enumerate(contents.items())}}


def as_bytes(data):
    if isinstance(data, list):
        return "\n".join(map(json.dumps, data)).encode()
    return data if isinstance(data, bytes) else (data if isinstance(data, str) else json.dumps(data)).encode()


def file(name, data):
    """A list is written as JSON lines."""
    return File(name, as_bytes(data))


def lay_out(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(as_bytes(data))
    return folder


def pdf(text, pages=1, password=None):
    from pypdf import PdfWriter
    from pypdf.generic import ContentStream, DictionaryObject, NameObject

    def names(**values):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in values.items()})

    page = (writer := PdfWriter()).add_blank_page(200, 200)
    font = names(Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    page[NameObject("/Resources")] = names(Font=names(F=font))
    (stream := ContentStream(None, writer)).set_data(f"BT /F 12 Tf 20 100 Td ({text}) Tj ET".encode())
    page.replace_contents(stream)
    for _ in range(pages - 1):
        writer.add_page(page)
    if password is not None:
        writer.encrypt(password, "owner")
    writer.write(output := BytesIO())
    return output.getvalue()


def load_character(name, content):
    card = load_card(content.find("character", name))
    return resolve_character(card, card_macros(card, ""))


def context_of(character):
    return paragraphs(character.system_prompt, character.description, character.examples)
