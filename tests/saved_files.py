"""A clean file of each kind that users bring."""

import json

from modules.core.files import File, json_bytes
from modules.replies.receipts import Receipt
from modules.storage.library.card_files import read_card, write_card

_ENTRY = {"keys": ["ferry"], "content": "It sails at dawn.", "insertion_order": 5, "extensions": {"depth": 2}}
_CARD = {"name": "Odo", "description": "An owl, {{user}}'s friend.", "first_mes": "Hoo.\nWho?", "tags": ["bird"]}
_TAVERN = [
    {"user_name": "Pip", "character_name": "Odo", "chat_metadata": {"note_prompt": "Be brief.", "note_depth": 3}},
    {"name": "Pip", "is_user": True, "is_system": False, "mes": "Hello", "send_date": 1700000000000},
    {"name": "Odo", "is_user": False, "mes": "Hoo", "swipes": ["Hoo", "Who?", "Hoo"], "swipe_id": 2, "extra": {}},
]
_VERSIONS = {"versions": [{"content": "Hoo"}, {"content": "Who?"}, {"content": "Hoo"}], "current_version_index": 2}
_LINE = {"role": "user", "speaker": "Pip", "text": "Hi", "created": 1700000000, "attachments": [["a.txt", "b"]]}
_RECEIPT = Receipt("small", "", "", {"messages": [{"role": "user", "content": "Hi"}]}, "Hi", {"seed": 1}, [], [], None)
_PROVENANCE = {"receipt": vars(_RECEIPT), "tokens": [[0, 2, [7, "Hi", -0.5, "text"], [[8, "Ho", -2.5, "text"]]]]}
_REPLY = {"parent": 0, "role": "assistant", "details": {"completion_tokens": 2}, "provenance": _PROVENANCE}
_JSON = {
    "card.json": {"spec": "chara_card_v2", "data": _CARD | {"character_book": {"entries": [_ENTRY]}}},
    "world.json": {"entries": {"0": {"key": ["ferry"], "content": "It sails.", "order": 5, "disable": True}}},
    "tavern preset.json": {"temp": 0.7, "top_k": -1, "rep_pen": 1.1, "dynatemp": False},
    "history.json": {"internal": [["Hi", "Hoo"]], "visible": [["Hi", "Hoo!"]], "metadata": {"assistant_0": _VERSIONS}},
    "export.json": {
        "format": "tokenloom-chat",
        "version": 1,
        "character": "Odo",
        "head": 1,
        "options": {"note_depth": 3},
        "messages": [_LINE, _LINE | _REPLY],
    },
    "system prompt.json": {"name": "Brief", "content": "Be brief.\nVery."},
    "instruct.json": {"input_sequence": "### In", "output_sequence": "### Out", "wrap": True},
}
_TEXT = {
    "character.yaml": "name: Odo\ncontext: |\n  An owl.\n  Wise, too.\ngreeting: Hoo, café?\n",
    "preset.yaml": 'temperature: 0.7\ntop_k: 40\ndo_sample: true\ncustom_stopping_strings: \'"\\n", "###"\'\n',
    "april preset.txt": "do_sample=True\ntemperature=0.7\ntop_k=40\n",
    "prompt.txt": "Question: why?\nAnswer:",
    "tavern chat.jsonl": "\n".join(map(json.dumps, _TAVERN)),
    "template.jinja": "{% for message in messages %}\n{{ message.role }}: {{ message.content }}\n{% endfor %}\n",
}
SAMPLES = [File(name, json_bytes(value)) for name, value in _JSON.items()]
SAMPLES += [File(name, text.encode()) for name, text in _TEXT.items()]


def containers():
    card = read_card(SAMPLES[0])
    return [File(f"card{suffix}", write_card(card, suffix)) for suffix in (".png", ".charx")]
