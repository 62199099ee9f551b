"""What the Notebook and Default tabs draw."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import Final

from modules.core.settings import Settings
from modules.errors import InputError, UnavailableError
from modules.notebook.documents import State
from modules.notebook.edits import Edit, find_place
from modules.notebook.outline import outline
from modules.notebook.passage import Span
from modules.replies.writer import Writing
from modules.storage.database import StorageError
from modules.ui.loom.token_view import TokenView
from modules.ui.shared.endings import describe_ending
from modules.ui.shared.following import Frame, progress
from modules.ui.shared.markdown import Renderer
from modules.workspace.workspace import Workspace

_TOKEN_PAGE: Final = 8000  # characters


class DocumentFrames:
    def __init__(self, workspace: Workspace, tokens: TokenView) -> None:
        self._workspace, self._store, self._documents = workspace, workspace.store, workspace.documents
        self._tokens, self._renderer = tokens, Renderer()

    def frame(self, document: int, known: object = None) -> Frame:
        """The text is left out for a browser that has the `known` shape, but for the reply that grows in it."""
        with self._documents.holding(document):
            writing = self._workspace.writer.latest(document)
            frame = progress(writing, self._workspace.host)
            state = self._documents.state(document)
            frame |= self._history(document, state, writing if frame["busy"] else None)
            if not frame["busy"]:
                with suppress(StorageError):  # on a full disk, documents can still be read
                    self._documents.retitle(document, state.editable)
            conversation = self._store.conversation(document)
            frame |= {"title": conversation.title, "is_deleted": conversation.deleted is not None}
        head = state.head
        frame |= {"document": document, "shape": [head and head.parent, head and head.id, frame["live"]]}
        if state.kind == "default":
            frame["output"] = "".join(span.text for span in state.passage.spans if span.reply)
        elif head and frame["live"]:
            frame["growing"] = head.span.text
        if frame["shape"] != known:
            frame["pieces"] = [[span.text, span.reply] for span in _editable_spans(state, bool(frame["live"]))]
        return frame

    def look(self, document: int, view: str, pages: int, cut: int) -> Frame:
        """A view of the text, as blocks of HTML. `cut` is where the model's own view begins."""
        with self._documents.holding(document):
            state = self._documents.state(document)
        passage = state.passage
        if view == "markdown":
            return {"blocks": [self._renderer.growing(passage.text[len(state.editable) * (state.kind == "default") :])]}
        start = max(passage.length // _TOKEN_PAGE - pages, 0) * _TOKEN_PAGE
        cut = cut if start < cut < passage.length else start
        blocks = [
            *self._token_blocks(document, passage.part(start, cut)),
            *(['<hr class="cut">'] if cut > start else []),
        ]
        return {"blocks": blocks + self._token_blocks(document, passage.part(cut, passage.length)), "more": start > 0}

    def token_at(self, document: int, cursor: Edit) -> Frame:
        """The one that the cursor is in, or else the one before it."""
        with self._documents.holding(document):
            state = self._documents.state(document)
        position = find_place(cursor, state.editable).start
        for span in reversed(state.passage.part(max(position - 1, 0), position + 1)):
            for index, token in enumerate(self._tokens.tokens(document, span.reply) if span.reply else ()):
                if token.start < span.offset + len(span.text) <= token.end:
                    return {"message": span.reply, "index": index}
        raise InputError("Only a token that a model wrote has alternatives. Put the cursor in tinted text.")

    def tree(self, document: int) -> Frame:
        with self._documents.holding(document):
            head, changes = self._store.conversation(document).head, self._documents.revisions.all(document)
        return {"rows": [row._asdict() for row in outline(changes, head)], "head": head}

    def measure(self, document: int, cursor: Edit | None, settings: Settings) -> Frame:
        if (model := self._workspace.host.model) is None:
            raise UnavailableError("Tokens are counted once the model is ready.")
        story, warnings = self._workspace.continuations.story(model, document, cursor, settings), list[str]()
        self._workspace.continuations.lorebooks(document, warnings)
        if story.dropped_lore:
            warnings.append(f"Left out to fit the lore budget: {'; '.join(story.dropped_lore)}.")
        return {name: getattr(story, name) for name in ("prompt", "tokens", "limit", "cut", "dropped_tokens")} | {
            "lore": [entry.label for entry in story.lore],
            "is_exact": model.capabilities.exact_counts,
            "warnings": warnings,
        }

    def _token_blocks(self, document: int, spans: Sequence[Span]) -> list[str]:
        blocks = []
        for is_reply, run in groupby(spans, key=lambda span: bool(span.reply)):
            if is_reply:
                blocks += [self._tokens.reply(document, span) for span in run]
            else:
                blocks.append(self._tokens.typed("".join(span.text for span in run)))
        return blocks

    def _history(self, document: int, state: State, writing: Writing | None) -> Frame:
        """The head, and what stands around it in the tree."""
        head, store = state.head, self._store
        is_reply = head is not None and head.role == "assistant"
        details = store.message(document, head.id).details if head and is_reply else {}
        if writing and writing.accepted:
            texts = {message: writing.displayed(index).text for index, message in enumerate(writing.messages)}
        else:
            texts = {message: self._documents.revisions.change(message).text for message in details.get("strands", ())}
        return {
            "head": head and head.id,
            "live": head.id if head and writing and writing.accepted else None,
            "reply": head.id if head and is_reply else max((span.reply for span in state.passage.spans), default=0),
            "written": writing.reply.completion_tokens if writing and writing.reply else 0,
            "versions": store.children(document, head.parent) if head else [],
            "can_undo": self._documents.history.can_step(document, head.id if head else None, is_redo=False),
            "can_redo": self._documents.history.can_step(document, head.id if head else None, is_redo=True),
            "strands": [{"message": message, "text": text} for message, text in texts.items() if len(texts) > 1],
            "ending": "" if writing else describe_ending(details),
        }


def _editable_spans(state: State, is_live: bool) -> list[Span]:
    """A reply that is being written has its place even before it has any text."""
    if state.kind == "default":
        return [Span(state.editable)]
    if not (state.head and is_live):
        return state.passage.spans
    before, start = state.before, state.head.start_in(state.before)
    return [*before.part(0, start), state.head.span, *before.part(start + state.head.removed, before.length)]
