"""Random intents of the page, with lost answers, repeats and kills, lose and double nothing."""

import os
import re
from contextlib import ExitStack, closing
from itertools import count
from random import Random

import httpx2
import pytest

from modules.notebook.revisions import Revisions
from modules.storage.database import open_store
from tests.clients import WIDGETS, posting, widget_caller
from tests.test_chat_page import process
from tests.test_documents import edit_of

ROUNDS = int(os.environ.get("INTENT_ROUNDS", 120))


class Tab:
    """Sends what the page's scripts would, and remembers what it was told and shown."""

    def __init__(self, folder, chance, stack):
        self._folder, self._chance, self._stack, self._tickets = folder, chance, stack, count(1)
        self.said, self.typed, self.kills = [], [], 0
        self.shown = {}  # the longest text of each reply, by its id
        self._start()
        self.view = {"chat": self._calls["chat"]("open_chat", count=500)["chat"], "count": 500}
        self.place = {"document": self._calls["notebook"]("open_document", is_new=True)["document"], "shape": None}

    def _start(self):
        self._url = self._stack.enter_context(process(self._folder, 0))
        http = self._stack.enter_context(httpx2.Client(base_url=self._url, timeout=60))
        self._calls = {name: widget_caller(http, name) for name in ("chat", "notebook")}

    def send(self, widget, function, **intent):
        """Until it is answered, and perhaps once more."""
        intent, call = intent | {"request_id": f"t{next(self._tickets)}"}, self._calls[widget]
        fate = self._chance.choices(["fine", "lost", "repeated", "killed"], [12, 8, 8, 1])[0]
        if fate in ("lost", "killed"):
            with posting(self._url, WIDGETS, call.body(function, intent)) as connection:
                if self._chance.random() < 0.7:
                    connection.recv(1)
        if fate == "killed":
            self._stack.close()
            self._start()
            self.kills += 1
        for _ in range(1 + (fate == "repeated")):
            frame = self._note(self._calls[widget](function, **intent))
        return frame

    def look(self, widget):
        return self._note(self._calls[widget]("follow", **(self.view if widget == "chat" else self.place)))

    def _note(self, frame):
        texts = [(each["id"], each["text"]) for each in frame.get("messages", ()) if each["role"] == "assistant"]
        texts += [(reply, text) for text, reply in frame.get("pieces", ()) if reply]
        if isinstance(frame.get("growing"), dict):
            texts.append((frame["live"], re.sub("<[^>]+>", "", frame["growing"]["html"]).strip()))
        for reply, text in texts:
            self.shown[reply] = max(self.shown.get(reply, ""), text, key=len)
        return frame

    def chat(self, number):
        chance, settings = self._chance, {"max_new_tokens": self._chance.choice([2, 12])}
        frame, text = self.look("chat"), f"<said {number}>"
        action = chance.choice(["send", "send", "regenerate", "continue", "insert", "stop"])
        if action == "stop":
            self.send("chat", "stop", **self.view)
        elif action == "insert" and frame.get("messages"):
            intent = {"message": chance.choice(frame["messages"])["id"], "role": "user", "text": text}
            self.said += [text] * ("error" not in self.send("chat", "change", action=action, **self.view, **intent))
        elif action != "insert":
            intent = {"action": action, "text": text, "opening": "", "attachments": [], "settings": settings}
            frame = self.send("chat", "generate", **self.view, **intent)
            self.said += [text] * (action == "send" and "error" not in frame)

    def write(self, number):
        action = self._chance.choice(["type", "type", "generate", "continue", "regenerate", "weave", "stop"])
        if action == "type":
            text = "".join(piece for piece, _ in self.look("notebook")["pieces"])
            at = self._chance.choice([0, *(found.end() for found in re.finditer("[>x]", text))])
            edit = edit_of(text, at, at, f"<typed {number}>", f"e{number}")._asdict() | self.place
            assert "error" not in self.send("notebook", "save", **self.place, edits=[edit], length=0)
            self.typed.append(edit["text"])
        elif action == "stop":
            self.send("notebook", "stop", **self.place)
        else:
            self.send("notebook", "generate", action=action, **self.place, settings={"max_new_tokens": 12})


@pytest.mark.parametrize("seed", range(int(os.environ.get("INTENT_SEEDS", 1))))
def test_no_text_that_was_acknowledged_or_shown_is_lost_or_doubled(tmp_path, seed):
    chance = Random(seed)
    with ExitStack() as stack:
        tab = Tab(tmp_path, chance, stack)
        for number in range(ROUNDS):
            chance.choice([tab.chat, tab.write])(number)
        tab.look("chat"), tab.look("notebook")
    with closing(open_store(tmp_path)) as store:
        said = [each.text for each in store.below(tab.view["chat"], None) if each.role == "user"]
        text = Revisions(store).after(store.conversation(tab.place["document"]).head).text
        replies = dict(store.query("SELECT id, shown FROM messages"))
    assert tab.kills and tab.said and tab.typed and any(tab.shown.values())
    assert sorted(said) == sorted(tab.said)
    assert sorted(re.findall("<[^<>]*>", text)) == sorted(tab.typed)
    assert [reply for reply, seen in tab.shown.items() if not replies[reply].startswith(seen)] == []
