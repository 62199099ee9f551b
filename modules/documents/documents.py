"""Open documents, type in them, and walk their trees."""

import json
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Final, Literal

from modules.chat.chats import title_from
from modules.documents.edits import Edit, Place, find_place
from modules.documents.options import StoryOptions
from modules.documents.passage import Passage
from modules.documents.revisions import Change, Revisions
from modules.errors import InputError
from modules.files import File, as_text
from modules.limits import LARGEST_DOCUMENT, require_size
from modules.store import StorageError, Store
from modules.writer import Writer, Writing

Kind = Literal["notebook", "default"]

_TICKETS_KEPT: Final = 2000  # the latest edits, among which one that is sent again is recognised


@dataclass(frozen=True)
class State:
    """In Default, the typed part of the passage is the input, and the generated part, which follows it, the output."""

    kind: str
    head: Change | None
    before: Passage
    """Without the head."""
    passage: Passage

    @property
    def editable(self) -> str:
        return self.passage.text[: self.passage.typed_length if self.kind == "default" else None]


class Documents:
    def __init__(self, store: Store, writer: Writer) -> None:
        self._store, self._writer = store, writer
        self.revisions = Revisions(store)
        self._lock = threading.RLock()

    def create(self, kind: Kind) -> int:
        """One that was never written in will do, so that the list does not fill with empty pages."""
        with self._lock:
            for each in self._store.conversations(kind):
                if not (each.head or each.title or each.options or self._store.children(each.id, None)):
                    return each.id
            return self._store.create(kind)

    def open(self, kind: Kind, document: int | None = None) -> int:
        """That one, or else the one that was open last."""
        with self._lock:
            wanted, kept = document or self._store.preference(kind), self._store.conversations(kind)
            if wanted not in {each.id for each in kept}:
                wanted = max(kept, key=lambda each: each.updated).id if kept else self.create(kind)
            with suppress(StorageError):  # on a full disk, documents can still be read
                if self._store.preference(kind) != wanted:
                    self._store.prefer(kind, wanted)
        return int(wanted)

    def options(self, document: int) -> StoryOptions:
        return StoryOptions.parse(self._store.conversation(document).options)

    def set_options(self, document: int, changes: Mapping[str, Any]) -> None:
        with self._store.transaction():
            options = StoryOptions.parse(self._store.conversation(document).options | dict(changes))
            self._store.set_options(document, options.model_dump(exclude_defaults=True))

    @contextmanager
    def holding(self, document: int) -> Iterator[Writing | None]:
        """Meanwhile nothing changes but the text of a reply that is being written."""
        with self._lock:
            writing = self._writer.writing(document)
            with writing.beginning if writing else nullcontext():
                yield writing

    def state(self, document: int) -> State:
        """A reply may be ahead of what is stored."""
        conversation = self._store.conversation(document)
        if conversation.kind == "chat":
            raise InputError("That is a chat, and not a document.")
        if conversation.head is None:
            return State(conversation.kind, None, Passage(), Passage())
        writing = self._writer.latest(document)
        is_ahead = writing and not (writing.done and writing.is_saved)
        head = self.revisions.change(conversation.head)
        if is_ahead and writing and head.id in writing.messages:
            head = head._replace(text=writing.texts(writing.messages.index(head.id))[1])
        before = self.revisions.before(head)
        return State(conversation.kind, head, before, head.applied_to(before))

    def text(self, document: int) -> str:
        with self.holding(document):
            return self.state(document).passage.text

    def edit(self, document: int, edit: Edit) -> bool:
        """False if the text to be replaced had been changed elsewhere. Then both are kept."""
        with self.holding(document) as writing:
            if self._has(document, edit.ticket):
                return True
            state, details = self.state(document), {"ticket": edit.ticket}
            place = find_place(edit, state.editable)
            if not (writing and writing.accepted and self._edit_beside(document, writing, state, place, edit)):
                self._settle(document)
                state = self.state(document)
                place = find_place(edit, state.editable)
                if edit.text or place.start < place.end:
                    self.revisions.add(document, state.head and state.head.id, "user", edit.text, place, details)
            if self._store.conversation(document).title in ("", _title(old := state.editable)):
                self._store.set_title(document, _title(old[: place.start] + edit.text + old[place.end :]))
            return place.end - place.start == len(edit.removed)

    def undo(self, document: int) -> None:
        with self._idle(document):
            if head := self.state(document).head:
                self._store.set_head(document, head.parent)

    def redo(self, document: int, undone: int | None = None) -> None:
        """The change that was `undone`, if it follows here, or else the newest that does."""
        with self._idle(document):
            if children := self._store.children(document, self._store.conversation(document).head):
                self._store.set_head(document, undone if undone in children else children[-1])

    def go_to(self, document: int, message: int | None) -> None:
        """The text as it was after a change. While a weave is written, that can only be one of its continuations."""
        with self.holding(document) as writing:
            if not (writing and message in writing.messages):
                self._writer.require_idle(document)
            self._store.set_head(document, message and self._store.message(document, message).id)

    def show_version(self, document: int, message: int) -> None:
        with self._idle(document):
            self._store.show_version(document, message)

    @contextmanager
    def _idle(self, document: int) -> Iterator[None]:
        with self._lock:
            self._writer.require_idle(document)
            yield

    def _edit_beside(self, document: int, writing: Writing, state: State, place: Place, edit: Edit) -> bool:
        """The edit goes in before the reply, which stays a leaf that can grow. False if it touches the reply's text."""
        assert state.head
        start, length = state.head.start_in(state.before), len(state.head.span.text)
        if place.start >= start + length and state.kind == "notebook":
            shift = state.head.removed - length
            place = Place(place.start + shift, place.end + shift)
        elif place.end <= start:
            start += len(edit.text) - (place.end - place.start)
        else:
            return False
        with self._store.transaction():
            typed = self.revisions.add(document, state.head.parent, "user", edit.text, place, {"ticket": edit.ticket})
            for message in writing.messages:
                self.revisions.move(message, typed, start)
            self._store.set_head(document, state.head.id)
        return True

    def _settle(self, document: int) -> None:
        """A reply has to be over and stored before anything can follow it."""
        if (writing := self._writer.latest(document)) and writing.accepted:
            writing.cancel()
            writing.join()
            if not writing.is_saved:
                writing.record(finished=True)

    def _has(self, document: int, ticket: str) -> bool:
        select = """SELECT 1 FROM (SELECT details FROM messages WHERE conversation = ? ORDER BY id DESC LIMIT ?)
                    WHERE details = ?"""
        return bool(ticket and self._store.query(select, document, _TICKETS_KEPT, json.dumps({"ticket": ticket})))


def import_document(store: Store, kind: Kind, file: File) -> int:
    require_size(file.name, len(file.data), LARGEST_DOCUMENT)
    text = file.plain_text()
    with store.transaction():
        document = store.create(kind)
        store.set_title(document, as_text(file.stem))
        if text:
            store.add(document, None, "user", "", text)
    return document


def _title(text: str) -> str:
    return title_from(text.lstrip()[:200].partition("\n")[0].lstrip("# "))
