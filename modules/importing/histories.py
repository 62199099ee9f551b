"""Read a chat from text-generation-webui, in either era, from SillyTavern, or from our own export."""

import html
import json
import re
from contextlib import suppress
from datetime import datetime
from pathlib import PurePosixPath
from typing import Any, Final
from urllib.parse import unquote

from dateutil import parser as dates
from pydantic import ValidationError

from modules.chat.options import ChatOptions
from modules.conversation.context.characters import DEFAULT_USER
from modules.conversation.context.macros import Macros
from modules.conversation.extension_history import BEFORE_GREETING, ROLES
from modules.core.files import File, as_flag, as_list, as_mapping, as_text, as_whole, lower_keys
from modules.core.limits import MOST_FILE_VALUES, json_values, require_at_most
from modules.core.messages import END_THINK, THINK, Attachment
from modules.errors import InputError
from modules.importing.transcript import FORMAT, Line, Origin, Transcript
from modules.storage.library.cards import DEFAULT_CHARACTER

_TAVERN_STAMP: Final = re.compile(r"(\d{4})-(\d\d?)-(\d\d?) ?@(\d\d?)h ?(\d\d?)m ?(\d\d?)s")
_MARKUP: Final = re.compile(r"<[a-z/]", re.IGNORECASE)


def is_history(values: dict[str, Any]) -> bool:
    return values.get("format") == FORMAT or "internal" in values or isinstance(values.get("data"), list)


def read_history(file: File, notes: list[str], character: str = "", otherwise: str = DEFAULT_CHARACTER) -> Transcript:
    """Read a chat file.

    The chat is the `character`'s, or else the one that the file names, or `otherwise`'s.

    What had to be left out is added to `notes`.
    """
    if file.suffix == ".jsonl":
        transcript = _read_tavern(file, character, notes)
    elif not is_history(values := lower_keys(file.mapping())):
        raise InputError(f"{file.name} is not a chat: it has no `internal` or `data` rows.")
    elif values.get("format") == FORMAT:
        transcript = _read_ours(file, values)
    else:
        transcript = _read_rows(file, values, character, otherwise, notes)
    if not transcript.messages:
        raise InputError(f"{file.name} has no messages.")
    return transcript


def _read_ours(file: File, values: dict[str, Any]) -> Transcript:
    try:
        return Transcript.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "messages"
        raise InputError(f"{file.name} has a mistake in {place}: {problem['msg']}.") from None


def _read_rows(file: File, values: dict[str, Any], character: str, otherwise: str, notes: list[str]) -> Transcript:
    rows, visible = values.get("internal", values.get("data")), values.get("visible", values.get("data_visible"))
    if not isinstance(rows, list):
        raise InputError(f"{file.name}: `internal` should be a list of [user, bot] rows.")
    persistent = re.fullmatch(r"(.+)_(?:persistent|\d{8}-\d{6})", file.stem)
    origin = Origin(names_character=bool(character or persistent))
    character = character or (persistent[1] if persistent else otherwise)
    is_named = not persistent and not re.fullmatch(r"[\d\W]+|persistent", file.stem)
    transcript = Transcript(character=character, title=file.stem if is_named else "")
    shown_rows = dict(enumerate(as_list(visible)))
    for index, row in enumerate(rows):
        if not isinstance(row, list) or len(row) < 2 or any(isinstance(cell, list | dict) for cell in row[:2]):
            raise InputError(f"{file.name}: row {index + 1} should be a [user, bot] pair of texts.")
        shown_row = dict(enumerate(as_list(shown_rows.get(index))))
        for column, role in enumerate(ROLES):
            about = as_mapping(as_mapping(values.get("metadata")).get(f"{role}_{index}"))
            attachments = _attachments(about, notes)
            if (text := as_text(row[column])) == BEFORE_GREETING or not (text or attachments or about.get("versions")):
                continue
            current = about | {"content": text, "visible_content": shown_row.get(column)}
            versions = list(map(as_mapping, as_list(about.get("versions"))))
            chosen = _place([each.get("content") for each in versions], text, about.get("current_version_index"))
            versions[chosen : chosen + 1] = [current]
            speaker = (DEFAULT_USER, character)[column]
            lines = [
                Line(
                    role=role,
                    speaker=speaker,
                    text=as_text(each.get("content")),
                    shown=_visible(each.get("visible_content"), is_escaped="internal" in values),
                    created=_moment(each.get("timestamp")),
                    details=_model(each.get("model_name")),
                    attachments=attachments,
                )
                for each in versions
            ]
            transcript.append(lines, chosen)
    return transcript.coming_from(origin)


def _read_tavern(file: File, character: str, notes: list[str]) -> Transcript:
    records = _records(file, notes)
    header = records.pop(0) if records and "mes" not in records[0] else {}
    records = [record for record in records if "mes" in record]

    def name(is_user: bool, key: str) -> str:
        """Return a speaker's name. Newer files say "unused" in the header."""
        spoken = (record.get("name") for record in records if as_flag(record.get("is_user")) == is_user)
        return next((text for each in (header.get(key), *spoken) if (text := as_text(each)) not in ("", "unused")), "")

    macros = Macros(name(False, "character_name") or DEFAULT_CHARACTER, name(True, "user_name") or DEFAULT_USER)
    about = as_mapping(header.get("chat_metadata"))
    options = ChatOptions(user=macros.user, **tavern_options(about))
    title = "" if _TAVERN_STAMP.search(file.stem) else file.stem
    transcript = Transcript(character=character or macros.character, title=title, options=options)
    for record in records:
        text, extra = as_text(record["mes"]), as_mapping(record.get("extra"))
        if extra.keys() & {"image", "file", "media", "files"}:
            notes.append("its pictures and files are left out")
        swipes, infos = list(map(as_text, as_list(record.get("swipes")))), as_list(record.get("swipe_info"))
        versions = [as_mapping(info) | {"mes": swipe} for swipe, info in zip(swipes, [*infos, *swipes], strict=False)]
        chosen = _place(swipes, text, record.get("swipe_id"))
        versions[chosen : chosen + 1] = [record]
        is_user = as_flag(record.get("is_user"))
        lines = [
            Line(
                role="user" if is_user else "assistant",
                speaker=as_text(record.get("name")) or (macros.user if is_user else macros.character),
                text=_with_reasoning(each, macros if not transcript.messages and not is_user else None),
                hidden=as_flag(record.get("is_system")),
                created=_moment(each.get("send_date")),
                details=_model(as_mapping(each.get("extra")).get("model")),
            )
            for each in versions
        ]
        transcript.append(lines, chosen)
    own = (each.get("original_avatar") for each in records if each.get("name") == macros.character)
    card = character or PurePosixPath(next(filter(None, map(as_text, own)), "")).stem
    pictures = [as_text(each.get("force_avatar")) for each in records if as_flag(each.get("is_user"))]
    return transcript.coming_from(Origin(character=card, persona=_picture_name(pictures), metadata=about))


def tavern_options(about: dict[str, Any]) -> dict[str, Any]:
    """Return the chat options that SillyTavern's `chat_metadata` sets."""
    depth, world = as_whole(about.get("note_depth")), as_text(about.get("world_info"))
    options = {
        "note": as_text(about.get("note_prompt")) or None,
        "note_depth": depth if depth is None or depth >= 0 else None,
        "lorebooks": [world] if world else None,
    }
    return {name: value for name, value in options.items() if value is not None}


def _picture_name(urls: list[str]) -> str:
    """Return the file that the last of them names, as `User Avatars/a.png` or `/thumbnail?type=persona&file=a.png`."""
    return unquote(re.split(r"/|[?&]file=", urls[-1])[-1]).partition("&t=")[0] if urls else ""


def _records(file: File, notes: list[str]) -> list[dict[str, Any]]:
    """Yield the records of a JSONL file. A crash can cut a line short, which must not cost the others."""
    require_at_most(file.name, json_values(file.data), MOST_FILE_VALUES, "values")
    records, broken = [], []
    for number, line in enumerate(file.text().split("\n"), 1):
        try:
            records += [lower_keys(as_mapping(json.loads(line)))] if line.strip() else []
        except (ValueError, RecursionError):
            broken.append(number)
    if broken and not any("mes" in record for record in records):
        raise InputError(f"{file.name} is not a SillyTavern chat: line {broken[0]} is not JSON.")
    notes += [f"line {number} is not JSON, and is left out" for number in broken[:5]]
    return records


def _place(texts: list[Any], current: str, claimed: object) -> int:
    """Return the index of the current text among its versions. If it was edited since, it comes after them."""
    if (place := as_whole(claimed)) is not None and 0 <= place < len(texts) and texts[place] == current:
        return place
    return texts.index(current) if current in texts else len(texts)


def _with_reasoning(version: dict[str, Any], macros: Macros | None) -> str:
    """Return a message's raw text. A greeting is stored with its placeholders."""
    text, reasoning = as_text(version["mes"]), as_text(as_mapping(version.get("extra")).get("reasoning"))
    text = macros.fill_names(text) if macros else text
    return f"{THINK}\n{reasoning}\n{END_THINK}\n\n{text}" if reasoning else text


def _visible(value: object, is_escaped: bool) -> str | None:
    """Return what an extension made of the text, such as a translation, unless that is HTML."""
    text = as_text(value)
    return None if not text or _MARKUP.search(text) else html.unescape(text) if is_escaped else text


def _attachments(about: dict[str, Any], notes: list[str]) -> list[Attachment]:
    given = list(map(as_mapping, as_list(about.get("attachments"))))
    if any("image_data" in each for each in given):
        notes.append("its pictures are left out")
    return [Attachment(as_text(each.get("name")), text) for each in given if (text := as_text(each.get("content")))]


def _model(name: object) -> dict[str, str]:
    return {"model": as_text(name)} if as_text(name) else {}


def _moment(value: object) -> float | None:
    text = as_text(value)
    with suppress(ValueError, OverflowError, OSError):
        if re.fullmatch(r"\d{9,13}(\.\d+)?", text):
            return float(text) / (1000 if float(text) > 1e11 else 1)
        if stamp := _TAVERN_STAMP.search(text):
            return datetime.strptime(" ".join(stamp.groups()), "%Y %m %d %H %M %S").timestamp()
        return dates.parse(text[:60]).timestamp()
    return None
