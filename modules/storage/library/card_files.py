"""Cards in their files: JSON, YAML, PNG and CHARX."""

import base64
import zipfile
from contextlib import suppress
from dataclasses import replace
from io import BytesIO
from itertools import count
from pathlib import Path
from typing import Any, Final

from modules.core.files import File, TextLoader, as_list, as_mapping, as_text, json_bytes
from modules.core.limits import LARGEST_CARD, require_size
from modules.errors import InputError
from modules.storage.library import png
from modules.storage.library.cards import V2, V3, Card, parse_card
from modules.storage.library.pictures import PICTURE_SUFFIXES, as_png, picture_beside

_KEYWORDS: Final = ("ccv3", "chara")
_EMBEDDED: Final = "embeded://"  # as the V3 specification spells it
_ICON: Final = "assets/icon/images/main{}.png"
_ASSET_KEYWORD: Final = "chara-ext-asset_"


def load_card(path: Path) -> Card:
    card = read_card(File.read(path))
    beside = None if card.picture else picture_beside(path)
    return replace(card, picture=File.read(beside).data) if beside else card


def read_card(file: File) -> Card:
    if file.suffix == ".charx":
        return _read_charx(file)
    if file.data.startswith(png.SIGNATURE):
        return replace(_parse(file, _embedded_json(file)), picture=file.data)
    if file.suffix in PICTURE_SUFFIXES:
        raise InputError(f"{file.name} holds no character card: it is not a PNG. Download the original file.")
    require_size(file.name, len(file.data), LARGEST_CARD)
    return parse_card(file.mapping(TextLoader), file.name, file.stem)


def with_picture(card: Card, picture: bytes) -> Card:
    """Return the card with a new picture.

    A V3 card may keep its assets in text chunks of the old one, so those move over.
    """
    earlier = as_png(None)
    with suppress(InputError):  # a picture that cannot be read must still be replaceable
        earlier = as_png(card.picture)
    return replace(card, picture=png.with_texts_of(as_png(picture), earlier, _ASSET_KEYWORD))


def fullest_suffix(card: Card) -> str:
    """Return the simplest kind of file that loses nothing of a card."""
    return ".charx" if card.assets else ".png" if card.picture else ".json"


def write_card(card: Card, suffix: str) -> bytes:
    if suffix == ".json":
        return json_bytes(card.document)
    if suffix == ".charx":
        return _write_charx(card)
    is_v3 = card.document["spec"] == V3["spec"]
    documents = {"chara": card.document | V2, "ccv3": card.document} if is_v3 else {"chara": card.document}
    texts = {keyword: base64.b64encode(json_bytes(document, None)) for keyword, document in documents.items()}
    return png.with_texts(as_png(card.picture), texts, dropping=_KEYWORDS)


def _parse(file: File, data: bytes) -> Card:
    source = f"The card in {file.name}"
    require_size(source, len(data), LARGEST_CARD)
    try:
        values = File("card.json", data).mapping()
    except InputError as error:
        raise InputError(str(error).replace("card.json", source, 1)) from None
    return parse_card(values, source, file.stem)


def _embedded_json(file: File) -> bytes:
    try:
        texts = png.read_texts(file.data)
        encoded = next((texts[keyword] for keyword in _KEYWORDS if texts.get(keyword)), b"")
        data = base64.b64decode(encoded + b"==")  # some writers leave the padding out
    except ValueError as error:
        raise InputError(f"{file.name} cannot be read: {error}.") from None
    if not data:
        raise InputError(f"{file.name} holds no character card, only a picture. Download the original file.")
    return data


def _read_charx(file: File) -> Card:
    with file.archive() as archive:
        assets = {member.filename: archive.read(member) for member in archive.infolist() if not member.is_dir()}
    if "card.json" not in assets:
        raise InputError(f"{file.name} holds no card.json.")
    card = _parse(file, assets.pop("card.json"))
    return replace(card, picture=assets.get(_icon_path(card)), assets=assets)


def _write_charx(card: Card) -> bytes:
    files = dict(card.assets)
    if card.picture and card.picture != files.get(_icon_path(card)):
        # Only an icon named `main` is replaced. Any other asset stays, with its file.
        replaced = [icon] if (icon := _main_icon(card)) and icon.get("name") == "main" else []
        others = [asset for asset in as_list(card.data.get("assets")) if asset not in replaced]
        taken = {_embedded_path(asset) for asset in others}
        path = next(free for number in count() if (free := _ICON.format(number or "")) not in taken)
        files[path] = png.with_texts(as_png(card.picture), {}, dropping=_KEYWORDS)
        icon = {"type": "icon", "uri": _EMBEDDED + path, "name": "main", "ext": "png"}
        card = card.changed({"assets": [icon, *others]})
    files["card.json"] = json_bytes(card.document | V3 | {"data": {"group_only_greetings": []} | card.data})
    with zipfile.ZipFile(output := BytesIO(), "w") as archive:
        for path, data in files.items():
            archive.writestr(path, data)
    return output.getvalue()


def _main_icon(card: Card) -> dict[str, Any] | None:
    icons = [asset for asset in map(as_mapping, as_list(card.data.get("assets"))) if asset.get("type") == "icon"]
    return min(icons, key=lambda icon: icon.get("name") != "main", default=None)


def _icon_path(card: Card) -> str:
    return _embedded_path(_main_icon(card))


def _embedded_path(asset: object) -> str:
    return as_text(as_mapping(asset).get("uri")).replace("embedded://", _EMBEDDED).removeprefix(_EMBEDDED)
