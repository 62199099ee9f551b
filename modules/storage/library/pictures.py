"""Avatars. What the page gets is always drawn anew, so no other content of a file reaches it."""

from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Final

from PIL import Image, ImageOps, UnidentifiedImageError

from modules.core.limits import MOST_PIXELS
from modules.errors import InputError, describe
from modules.storage.library.png import SIGNATURE, read_texts

PICTURE_SUFFIXES: Final = (".png", ".jpg", ".jpeg", ".webp")
_FORMATS: Final = ("PNG", "JPEG", "WEBP", "GIF", "AVIF", "BMP")
_THUMBNAIL: Final = (400, 400)


def picture_beside(path: Path) -> Path | None:
    candidates = (path.with_suffix(spelling) for suffix in PICTURE_SUFFIXES for spelling in (suffix, suffix.upper()))
    return next((other for other in candidates if other != path and other.is_file()), None)


def as_png(picture: bytes | None) -> bytes:
    """Convert a picture to PNG. A whole PNG stays as it is. Without a picture, this is a plain one."""
    if picture and picture.startswith(SIGNATURE):
        with suppress(ValueError):
            read_texts(picture)
            return picture
    return _encoded(_open(picture) if picture else Image.new("RGB", (400, 600), "#0f766e"), "PNG")


def thumbnail(picture: bytes) -> bytes:
    """Return A square WebP, cut from near the top, where a portrait has its face."""
    return _encoded(ImageOps.fit(_open(picture), _THUMBNAIL, centering=(0.5, 0.15)), "WEBP")


def _open(picture: bytes) -> Image.Image:
    try:
        image = Image.open(BytesIO(picture), formats=_FORMATS)
        if image.width * image.height > MOST_PIXELS:
            raise ValueError(f"it has more than {MOST_PIXELS:,} pixels")
        return ImageOps.exif_transpose(image).convert("RGBA")
    except UnidentifiedImageError:
        raise InputError(f"The picture should be one of {', '.join(_FORMATS)}.") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"The picture cannot be read: {describe(error)}.") from None


def _encoded(image: Image.Image, form: str) -> bytes:
    image.save(output := BytesIO(), form)
    return output.getvalue()
