"""Put system texts among a chat's messages, each at its depth."""

from collections.abc import Iterable, Sequence

from modules.conversation.context.characters import paragraphs
from modules.core.messages import Message


def with_notes(turns: Sequence[Message], context: str, notes: Iterable[tuple[int, str]]) -> list[Message]:
    """Add system texts to a chat.

    The `context` goes first, and each note before that many of the last turns. Texts in one place are joined.
    """
    texts = {0: context}
    for depth, text in notes:
        place = max(len(turns) - max(depth, 0), 0)
        while 0 < place < len(turns) and turns[place].role == "tool":  # a result must follow its call
            place -= 1
        texts[place] = paragraphs(texts.get(place, ""), text)
    messages = list(turns)
    for place in sorted(filter(texts.get, texts), reverse=True):
        messages.insert(place, Message.of("system", texts[place]))
    return messages
