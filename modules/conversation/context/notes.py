"""Put system texts among a chat's messages, each at its depth."""

from collections.abc import Iterable, Sequence

from modules.conversation.chat_formats import Turn
from modules.conversation.context.characters import paragraphs


def with_notes(turns: Sequence[Turn], context: str, notes: Iterable[tuple[int, str]]) -> list[Turn]:
    """The `context` goes first, and each note before that many of the last turns. Texts in one place are joined."""
    texts = {0: context}
    for depth, text in notes:
        place = max(len(turns) - max(depth, 0), 0)
        while 0 < place < len(turns) and turns[place]["role"] == "tool":  # a result must follow its call
            place -= 1
        texts[place] = paragraphs(texts.get(place, ""), text)
    messages = list(turns)
    for place in sorted(filter(texts.get, texts), reverse=True):
        messages.insert(place, {"role": "system", "content": texts[place]})
    return messages
