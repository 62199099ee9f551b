"""The texts of the Notebook and Default tabs. Typed and generated pieces are messages in a tree, like a chat's."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from modules.context import require_text
from modules.errors import InputError
from modules.extensions import Extension
from modules.model import AnyModel
from modules.settings import Settings
from modules.store import Message, Store
from modules.text_generation import generate_reply
from modules.writer import Plan, Writer, Writing

Kind = Literal["notebook", "default"]


class View(NamedTuple):
    text: str
    output: str
    details: Mapping[str, Any]
    head: int | None


class ConflictError(InputError):
    """Saving would hide what was written elsewhere."""


class Document:
    """A notebook's text is its whole branch. In Default, the typed part is the input and a reply is the output."""

    def __init__(self, kind: Kind, store: Store, writer: Writer, extensions: Sequence[Extension]) -> None:
        self.kind = kind
        self._store, self._writer, self._extensions = store, writer, extensions
        existing = store.conversations(kind)
        self.id = existing[0].id if existing else store.create(kind)

    def view(self, live: int | None = None, live_text: str = "") -> View:
        """The boxes' texts and the last reply's details. The message `live` is ahead of what is stored."""

        def shown(piece: Message) -> str:
            return live_text if piece.id == live else piece.shown

        branch = self._store.branch(self.id)
        head = branch[-1].id if branch else None
        if self.kind == "notebook":
            return View("".join(map(shown, branch)), "", branch[-1].details if branch else {}, head)
        typed = "".join(piece.shown for piece in branch if piece.role == "user")
        reply = self._store.newest(self.id, "assistant")
        return View(typed, shown(reply), reply.details, head) if reply else View(typed, "", {}, head)

    def require_unchanged(self, head: int | None, text: str) -> None:
        """`head` is the version that an editor started from."""
        if (current := self.view()).head != head and current.text != text:
            raise ConflictError("This text was changed in another tab.")

    def save(self, text: str, draft: int | None = None) -> int | None:
        """Make `text` the document. Where it departs from what is stored, it becomes a new branch.

        Returns the piece that was added. Passing that back as `draft` replaces it, so that autosaves do not pile up.
        """
        self._writer.require_idle(self.id)
        with self._store.transaction():
            branch = self._store.branch(self.id)
            if branch and branch[-1].id == draft and self._store.remove_leaf(draft):
                branch.pop()
            parent, position = None, 0
            for piece in branch:
                if not text.startswith(piece.shown, position) or (self.kind == "default" and piece.role != "user"):
                    break
                parent, position = piece.id, position + len(piece.shown)
            if position < len(text):
                return self._store.add(self.id, parent, "user", "", require_text(text[position:]))
            self._store.set_head(self.id, parent)
            return None

    def generate(self, text: str, settings: Settings, ticket: object = None) -> Writing:
        """Continue the text that was last saved, which is `text`."""

        def begin(model: AnyModel) -> Plan:
            generation = generate_reply(model, text, extensions=self._extensions, **settings.model_dump())
            message = self._store.add(self.id, self._store.conversation(self.id).head, "assistant", model.name)
            return Plan(generation, message, {"model": model.name})

        return self._writer.start(self.id, begin, ticket)
