"""Code that is copied from a receipt."""

import json
import subprocess
import sys
import threading
import zlib

import pytest

from modules.core.settings import Settings
from modules.replies.receipts import load_receipt
from modules.replies.snippets import snippets
from tests.scripted import eventually, scripted
from tests.servers import serving


@pytest.mark.parametrize("is_older", [False, True])
def test_code_copied_from_a_stopped_reply_ends_where_it_was_stopped(tmp_path, is_older):
    gate = threading.Event()
    with (
        scripted("one", " two", gate, *[" more"] * 50, delay=0.01) as model,
        serving(model, tmp_path, tab=None) as server,
    ):
        writing = server.chats.send(server.chats.create("Assistant"), "Count", "", Settings())
        eventually(lambda: writing.catch_up() or writing.displayed().text == "one two")
        writing.cancel()
        gate.set()
        writing.join()
        if is_older:
            fields = vars(load_receipt(server.store, writing.message)).copy()
            del fields["completion_tokens"], fields["is_purged"]
            server.store.query("UPDATE receipts SET receipt = ?", zlib.compress(json.dumps(fields).encode()))
        code = snippets(load_receipt(server.store, writing.message), model, server.url)
        printed = subprocess.check_output([sys.executable, "-c", code["Python"]], text=True)
        [answer] = json.loads(subprocess.check_output(["sh", "-c", code["curl"]]))["choices"]
    assert printed.strip() == answer["text"] == writing.displayed().text and len(writing.displayed().text) < 20
