"""Ask a model for text in a document."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

from modules.core.limits import LONGEST_STOP
from modules.core.messages import Message
from modules.core.settings import Settings
from modules.errors import InputError
from modules.extensions import Extension
from modules.filters.resuming import require_allowed
from modules.generation.loop import weave_replies
from modules.models.model import Model
from modules.notebook.documents import Documents, State
from modules.notebook.edits import Edit, Place, find_place
from modules.notebook.passage import Passage, Span
from modules.notebook.prompt import StoryPrompt, build_prompt
from modules.replies.receipts import load_tokens
from modules.replies.tokens import Token, alternatives_for, fork
from modules.replies.writer import ENDED, UNFINISHED, Plan, Writer, Writing, withheld_text
from modules.storage.content import Content
from modules.storage.database import Store
from modules.storage.library.lorebooks import Lorebook, open_lorebooks


@dataclass(frozen=True)
class _Site:
    """Where a reply goes: in place of a part of the parent's passage."""

    parent: int | None
    passage: Passage
    place: Place
    begun: str = ""
    tokens: Sequence[Token] = ()
    is_over: bool = False
    picked: str = ""
    """The end of `begun`, if the user chose it."""
    follows: str = ""
    """What earlier replies wrote of the same answer, which stops and a constraint go on from."""
    leftovers: Sequence[Place] = ()
    """More generated text that it replaces, beyond typed text that stays."""


class Continuations:
    """Starts replies in documents.

    A `request_id` is as in `Writer.start`. A `cursor` of None is the end of the text.
    """

    def __init__(
        self, documents: Documents, store: Store, writer: Writer, content: Content, extensions: Sequence[Extension]
    ) -> None:
        self._documents, self._revisions, self._store, self._writer = documents, documents.revisions, store, writer
        self._content, self._extensions = content, extensions

    def generate(self, document: int, cursor: Edit | None, settings: Settings, request_id: object = None) -> Writing:
        """Write at the cursor. In Default, this is a new output."""
        return self._start(document, lambda state: self._fresh(document, state, cursor, settings), settings, request_id)

    def continue_reply(self, document: int, settings: Settings, request_id: object = None) -> Writing:
        """Write on from the end of the text, or of the output."""

        def site(state: State) -> _Site:
            end, last = _at(state, state.passage.length), state.passage.spans[-1:]
            is_generated = last and last[0].reply
            follows = self._answer_to(last[0].reply, last[0].offset + len(last[0].text)) if is_generated else ""
            return self._past_stop(document, replace(end, follows=follows), settings)

        return self._start(document, site, settings, request_id)

    def weave(self, document: int, cursor: Edit | None, settings: Settings, request_id: object = None) -> Writing:
        """Write several versions of what `generate` writes, at once."""
        if settings.greedy or settings.num_beams > 1:
            raise InputError(
                "These settings always take the likeliest text, so every continuation would be the same. "
                "Turn on sampling with a temperature above 0, or pick another token in the Tokens view."
            )
        options = self._documents.options(document)
        brief = settings.model_copy(update={"max_new_tokens": options.weave_length})
        site = partial(self._fresh, document, cursor=cursor, settings=settings)
        return self._start(document, site, brief, request_id, options.weave_count)

    def regenerate(self, document: int, settings: Settings, request_id: object = None) -> Writing:
        """Write another version of the newest reply that is in the text."""

        def site(state: State) -> _Site:
            is_reply = state.head and state.head.role == "assistant"
            reply = state.head.id if state.head and is_reply else max((s.reply for s in state.passage.spans), default=0)
            if not reply:
                raise InputError("There is no generated text to write again. Press Generate first.")
            places = state.passage.places(reply)
            start = places[0][0] if places else self._revisions.change(reply).start_in(state.before)
            return self._past_stop(
                document, self._instead(state, reply, Place(start, _end(places, start)), 0), settings
            )

        return self._start(document, site, settings, request_id)

    def branch(
        self, document: int, reply: int, index: int, rank: int | None, settings: Settings, request_id: object = None
    ) -> Writing:
        """Go on from another token in one place, as in `fork`. Typed text stays, and the rest is kept in the tree."""

        def site(state: State) -> _Site:
            offset, lead, tokens, is_over = fork(load_tokens(self._store, reply), index, rank)
            places, change = (
                state.passage.places(reply),
                self._revisions.change(self._store.message(document, reply).id),
            )
            starts = [at + offset - s.offset for at, s in places if s.offset <= offset <= s.offset + len(s.text)]
            if not starts and change != state.head:
                raise InputError("That token is no longer in the text.")
            before = self._revisions.before(change)
            start = starts[-1] if starts else change.start_in(before)
            end = _end(places, start)
            if change.start_in(before) + change.removed == before.length:  # the replies that continued it go too
                later = takewhile(lambda span: span.reply, state.passage.part(end, state.passage.length))
                end += sum(len(span.text) for span in later)
            found = self._instead(state, reply, Place(start, end), offset)
            tokens = tokens if found.begun else [token.moved(-offset) for token in tokens[index:]]
            return replace(found, begun=found.begun + lead, tokens=tokens, is_over=is_over, picked=lead)

        return self._start(document, site, settings, request_id)

    def story(self, model: Model, document: int, cursor: Edit | None, settings: Settings) -> StoryPrompt:
        """Return what Generate would send."""
        with self._documents.holding(document):
            site = self._fresh(document, self._documents.state(document), cursor, settings)
        return self._build_prompt(model, document, site, settings)

    def lorebooks(self, document: int, warnings: list[str]) -> list[Lorebook]:
        return open_lorebooks(self._content, self._documents.options(document).lorebooks, "text", warnings)

    def _past_stop(self, document: int, site: _Site, settings: Settings) -> _Site:
        """Begin a site with what a stop withheld, if it comes straight after a reply that a user's stop ended."""
        if not (reply := self._reply_before(site)):
            return site
        return replace(site, begun=withheld_text(self._store, self._store.message(document, reply), settings))

    def _reply_before(self, site: _Site) -> int | None:
        """Return the reply that ends where the site begins."""
        newest = self._revisions.change(site.parent) if site.parent else None
        is_empty = newest and newest.role == "assistant" and not newest.text  # and so it has no span
        if newest and is_empty and newest.start_in(self._revisions.before(newest)) == site.place.start:
            return newest.id
        for span in site.passage.part(0, site.place.start)[-1:]:
            if span.reply and span.offset + len(span.text) == len(self._revisions.change(span.reply).span.text):
                return span.reply
        return None

    def _fresh(self, document: int, state: State, cursor: Edit | None, settings: Settings) -> _Site:
        if state.kind == "notebook":
            site = _at(state, find_place(cursor, state.editable).start if cursor else state.passage.length)
            return self._past_stop(document, site, settings)
        output = Place(state.passage.typed_length, state.passage.length)
        first = next((span.reply for span in state.passage.spans if span.reply), None)
        return self._instead(state, first, output, 0) if first else _at(state, output.start)

    def _instead(self, state: State, reply: int, place: Place, offset: int) -> _Site:
        """Return a site that replaces a reply from `offset` on.

        It is a sibling, unless that would undo later changes.
        """
        change, text = self._revisions.change(reply), state.passage.text
        before = self._revisions.before(change)
        start, kept = change.start_in(before), change.span.text[:offset]
        own, then = Place(start, start + change.removed), before.text
        place, *leftovers = map(Place._make, state.passage.between_typed(*place))
        if not leftovers and (text[: place.start], text[place.end :]) == (then[: own.start] + kept, then[own.end :]):
            return _Site(change.parent, before, own, kept, follows=self._answer_to(reply, 0))
        return replace(
            _at(state, place.start), place=place, follows=self._answer_to(reply, offset), leftovers=leftovers
        )

    def _answer_to(self, reply: int, offset: int) -> str:
        """Return A reply up to a place in it, after the replies that it continues."""
        select = "SELECT coalesce(json_extract(details, '$.follows'), ''), text FROM messages WHERE id = ?"
        [(follows, raw)], shown = self._store.query(select, reply), self._revisions.change(reply).span.text
        return str(follows + (raw if offset and offset == len(shown) else shown[:offset]))  # extensions may change it

    def _build_prompt(self, model: Model, document: int, site: _Site, settings: Settings) -> StoryPrompt:
        options = self._documents.options(document)
        heals = options.healing and model.capabilities.filters and not self._is_between_tokens(site)
        changed = {"token_healing": heals} | ({"max_new_tokens": 0} if site.is_over else {})
        text = site.passage.text[: site.place.start] + site.begun
        return build_prompt(
            model,
            text,
            options,
            self.lorebooks(document, []),
            settings.model_copy(update=changed).going_on(site.follows + site.begun),
        )

    def _is_between_tokens(self, site: _Site) -> bool:
        """Whether the model itself ended a token there."""
        if site.begun or site.tokens:
            return True
        for span in site.passage.part(0, site.place.start)[-1:]:
            end = span.offset + len(span.text)
            tokens = load_tokens(self._store, span.reply)
            return any(token.end == end == token.start + len(token.chosen.text) for token in tokens)
        return False

    def _start(
        self, document: int, locate: Callable[[State], _Site], settings: Settings, request_id: object, count: int = 1
    ) -> Writing:
        def begin(model: Model) -> Plan:
            site = locate(self._documents.state(document))
            if site.picked and model.vocabulary:
                kept = site.follows + site.begun.removesuffix(site.picked)
                require_allowed(settings, model.vocabulary, kept, site.picked)
            story = self._build_prompt(model, document, site, settings)
            chosen = story.settings.model_copy(update={"logprobs": alternatives_for(model)})
            generation = weave_replies(model, story.prompt, count, self._extensions, chosen)
            details: dict[str, object] = {
                "dropped_tokens": story.dropped_tokens,
                "dropped_lore": len(story.dropped_lore),
            }
            details |= ENDED if site.is_over else {}
            if site.follows:  # only a constraint looks further back than the longest stop
                is_shaped = settings.constraints or settings.forced_prefix
                details["follows"] = site.follows if is_shaped else site.follows[-LONGEST_STOP:]
            add = partial(self._add_replies, document, site, count)
            begun = Message.of("assistant", site.begun)
            return Plan(generation, add, details, begun=(begun, begun), tokens=site.tokens)

        with self._documents.holding(document):
            return self._writer.start(document, begin, request_id)

    def _add_replies(self, document: int, site: _Site, count: int) -> list[int]:
        self._documents.history.note(document, self._store.conversation(document).head)
        parent = site.parent
        for place in reversed(site.leftovers):
            if place.start < place.end:
                parent = self._revisions.add(document, parent, "user", "", place, {})
        add = partial(self._revisions.add, document, parent, "assistant", site.begun, site.place, UNFINISHED)
        added = [add() for _ in range(count)]
        self._store.set_head(document, added[0])
        return added


def _at(state: State, position: int) -> _Site:
    return _Site(state.head.id if state.head else None, state.passage, Place(position, position))


def _end(places: Sequence[tuple[int, Span]], otherwise: int) -> int:
    return places[-1][0] + len(places[-1][1].text) if places else otherwise
