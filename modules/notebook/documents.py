"""Open documents, type in them, and walk their trees."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Literal

from modules.chat.chats import title_from
from modules.core.files import File, as_text
from modules.core.limits import LARGEST_DOCUMENT, require_size
from modules.errors import InputError
from modules.notebook.edits import Edit, Place, find_place
from modules.notebook.history import History
from modules.notebook.options import StoryOptions
from modules.notebook.passage import Passage
from modules.notebook.revisions import Change, Revisions
from modules.replies.writer import Writer, Writing
from modules.storage.database import StorageError, Store
from modules.storage.database.intents import is_done, once

Kind = Literal["notebook", "default"]


@dataclass(frozen=True)
class State:
    """A document as it is now.

    In Default, the typed part of the passage is the input, and the generated part, which follows it, the output.
    """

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
        self.revisions, self.history = Revisions(store), History(store)
        self._lock = threading.RLock()

    def create(self, kind: Kind) -> int:
        """Return an empty document. An untouched one is reused, so that the list does not fill with empty pages."""
        with self._lock:
            for each in self._store.conversations(kind):
                if not (each.head or each.title or each.options or self._store.children(each.id, None)):
                    return each.id
            return self._store.create(kind)

    def open(self, kind: Kind, document: int | None = None) -> int:
        """Return the document to show: that one, or else the one that was open last."""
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
        """Lock a document, so that nothing changes but the text of a reply that is being written."""
        with self._lock:
            writing = self._writer.writing(document)
            with writing.beginning if writing else nullcontext():
                yield writing

    def state(self, document: int) -> State:
        """Return the state, with a growing reply saved first. On a full disk, that is ahead of what is stored."""
        conversation = self._store.conversation(document)
        if conversation.kind == "chat":
            raise InputError("That is a chat, and not a document.")
        if conversation.head is None:
            return State(conversation.kind, None, Passage(), Passage())
        writing = self._writer.latest(document)
        if writing:
            writing.catch_up()
        is_ahead = writing and not (writing.done and writing.is_saved)
        head = self.revisions.change(conversation.head)
        if is_ahead and writing and head.id in writing.messages:
            head = head._replace(text=writing.displayed(writing.messages.index(head.id)).text)
        before = self.revisions.before(head)
        return State(conversation.kind, head, before, head.applied_to(before))

    def text(self, document: int) -> str:
        with self.holding(document):
            return self.state(document).passage.text

    def edit(self, document: int, edit: Edit) -> bool:
        """Apply an edit. Return False if the text to be replaced was changed elsewhere, in which case both are kept."""
        with self.holding(document) as writing:
            if is_done(self._store, edit.request_id):
                return True
            state = self.state(document)
            is_beside = writing and writing.accepted and _is_beside(state, find_place(edit, state.editable))
            if not is_beside:
                self._settle(document)
                state = self.state(document)
            place, old = find_place(edit, state.editable), state.editable

            def change() -> bool:
                self.retitle(document, old)
                if writing and is_beside:
                    self._add_beside(document, writing, state, place, edit.text)
                elif edit.text or place.start < place.end:
                    self.history.note(document, head := state.head.id if state.head else None)
                    self.revisions.add(document, head, "user", edit.text, place, {})
                self.retitle(document, old[: place.start] + edit.text + old[place.end :])
                return place.end - place.start == len(edit.removed)

            return once(self._store, edit.request_id, change)

    def retitle(self, document: int, text: str) -> None:
        """Name a document after its first line, unless the user has given it another name."""
        conversation, title = self._store.conversation(document), _title(text)
        follows = conversation.follows_text or conversation.title in ("", title)
        if follows and (title, True) != (conversation.title, conversation.follows_text):
            self._store.set_title(document, title, follows_text=True)

    def undo(self, document: int) -> None:
        """Bring back the text as it was before the last action."""
        with self._idle(document):
            self.history.step(document, is_redo=False)

    def redo(self, document: int) -> None:
        with self._idle(document):
            self.history.step(document, is_redo=True)

    def go_to(self, document: int, message: int | None) -> None:
        """Show the text as it was after a change.

        While a weave is written, that can only be one of its continuations.
        """
        with self.holding(document) as writing, self._noting(document):
            if not (writing and message in writing.messages):
                self._writer.require_idle(document)
            self._store.set_head(document, message and self._store.message(document, message).id)

    def show_version(self, document: int, message: int) -> None:
        with self._idle(document), self._noting(document):
            self._store.show_version(document, message)

    @contextmanager
    def _noting(self, document: int) -> Iterator[None]:
        """Record an undo step, if the head moves inside the block."""
        with self._store.transaction():
            head = self._store.conversation(document).head
            yield
            if self._store.conversation(document).head != head:
                self.history.note(document, head)

    @contextmanager
    def _idle(self, document: int) -> Iterator[None]:
        with self._lock, self._store.transaction():
            self._writer.require_idle(document)
            yield

    def _add_beside(self, document: int, writing: Writing, state: State, place: Place, text: str) -> None:
        """Put an edit into the tree before the growing reply, which has to stay a leaf."""
        assert state.head
        start, length = state.head.start_in(state.before), len(state.head.span.text)
        if place.start >= start + length and state.kind == "notebook":
            shift = state.head.removed - length
            place = Place(place.start + shift, place.end + shift)
        else:
            start += len(text) - (place.end - place.start)
        typed = self.revisions.add(document, state.head.parent, "user", text, place, {})
        for message in writing.messages:
            self.revisions.move(message, typed, start)
        self.history.note(document, typed)
        self._store.set_head(document, state.head.id)

    def _settle(self, document: int) -> None:
        """End and store a running reply, because nothing can follow it before then."""
        if (writing := self._writer.latest(document)) and writing.accepted:
            writing.cancel()
            writing.join()
            if not writing.is_saved:
                writing.record(finished=True)


def import_document(store: Store, kind: Kind, file: File) -> int:
    require_size(file.name, len(file.data), LARGEST_DOCUMENT)
    text = file.plain_text()
    with store.transaction():
        document = store.create(kind)
        store.set_title(document, as_text(file.stem))
        if text:
            store.add(document, None, "user", "", text)
    return document


def _is_beside(state: State, place: Place) -> bool:
    """Whether an edit leaves the text of the growing reply alone."""
    assert state.head
    start = state.head.start_in(state.before)
    return place.end <= start or (state.kind == "notebook" and place.start >= start + len(state.head.span.text))


def _title(text: str) -> str:
    return title_from(text.lstrip()[:200].partition("\n")[0].lstrip("# "))
