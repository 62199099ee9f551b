import json
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from modules.core.settings import Settings
from modules.engine.logprobs import TokenLogprob, describe_token
from modules.errors import InputError
from modules.loader import load_model
from modules.replies.receipts import load_receipt, load_tokens
from modules.replies.replay import Replay
from modules.replies.snippets import snippets
from modules.replies.tokens import place_tokens
from modules.text_generation import generate_reply
from tests.scripted import oracle, scripted
from tests.servers import workspace_for
from tests.test_documents import desk_for

BRIEF = {"max_new_tokens": 8, "seed": 3, "ban_eos_token": True}
OPENING = "The river ran quietly past the old mill, and"


def replay(workspace, receipt):
    (run := Replay(workspace.host, receipt, workspace.extensions)).join()
    assert run.error is None
    return run


def test_healing_finishes_a_word_as_one_token(smol):
    prompt, chosen = (
        "The view from the top was simply extraordin",
        {"temperature": 0, "max_new_tokens": 1, "logprobs": 0},
    )
    healed = generate_reply(smol, prompt, token_healing=True, **chosen).result()
    assert (healed.text, healed.healed, healed.logprobs[0].text) == ("ary", " extraordin", " extraordinary")
    assert generate_reply(smol, "The capital of France is ", token_healing=True, **chosen).result().text == "Paris"
    assert generate_reply(smol, "The capital of France is ", **chosen).result().text != "Paris"


@pytest.mark.parametrize("prompt", ["Items:\n", "It was the", "A 🦉", "x"])
def test_a_healed_tail_is_no_part_of_the_reply_and_meets_no_stop(real_model, prompt):
    for seed in range(3):
        chosen = {"max_new_tokens": 2, "seed": seed, "logprobs": 0, "ban_eos_token": True}
        reply = generate_reply(real_model, prompt, token_healing=True, **chosen).result()
        written = b"".join(entry.piece for entry in reply.logprobs).decode(errors="ignore")
        assert prompt.endswith(reply.healed) and written == reply.healed + reply.text.replace("\ufffd", "")
    with scripted(ord("\n"), "a", "b", "\n\n") as model:
        reply = generate_reply(model, "List:\n", token_healing=True, stop="\n", max_new_tokens=2).result()
        assert (reply.healed, reply.text, reply.finish_reason) == ("\n", "ab", "length")


@given(st.integers(1, 3000), st.integers(1, 100), st.integers(0, 99))
def test_the_alternatives_are_the_likeliest_tokens_in_order(size, count, seed):
    logprobs = np.random.default_rng(seed).normal(size=size).astype(np.float32).round(2)
    [entry] = describe_token(SimpleNamespace(piece=lambda _: b""), logprobs, 0, count)
    assert [each.logprob for each in entry.top] == sorted(logprobs.tolist(), reverse=True)[:count]


@given(st.text("ab é🦉\n", min_size=1, max_size=12), st.sets(st.integers(1, 20)), st.sampled_from(["b\n", "é", "z"]))
def test_tokens_cover_a_reply_exactly_however_it_is_split_or_stopped(text, cuts, stop):
    data = text.encode()
    edges = [0, *sorted(cut for cut in cuts if cut < len(data)), len(data)]
    with scripted(*(data[start:end] for start, end in pairwise(edges))) as model:
        reply = generate_reply(model, "p", logprobs=2, stop=stop).result()
    tokens = list(place_tokens(reply, model.tokenizer.ends))
    assert "".join(reply.text[token.start : token.end] for token in tokens) == reply.text
    assert all(first.end == second.start for first, second in pairwise(tokens))


def test_a_branch_reuses_the_prefix_and_keeps_the_old_text_as_a_version(smol):
    with desk_for(smol, OPENING) as desk:
        store, first = desk.workspace.store, desk.ask("generate", None, temperature=0, max_new_tokens=12).message
        old, tokens = desk.text, load_tokens(store, first)
        desk.ask("continue_reply", **BRIEF)
        branch = desk.ask("branch", first, 6, 2, **BRIEF)
        kept = old[: len(OPENING) + tokens[6].start]
        assert desk.text.startswith(kept + tokens[6].top[2].text) and tokens[6].top[2] != tokens[6].chosen
        assert branch.reply.cached_tokens == len(smol.tokenizer.encode(kept)) == branch.reply.prompt_tokens - 1
        assert store.children(desk.id, desk.state.head.parent) == [first, branch.message]
        ours = load_tokens(store, branch.message)
        assert ours[:6] == tokens[:6] and ours[6].chosen == tokens[6].top[2] and len(ours) == 7 + 8

        desk.type(0, 3, "A")
        desk.ask("branch", branch.message, 3, 1, **BRIEF)
        assert desk.text.startswith(f"A{old[3 : len(OPENING) + tokens[3].start]}{tokens[3].top[1].text}")
        with pytest.raises(AssertionError, match="no longer in the text"):
            desk.ask("branch", first, 0, 0)


def test_the_end_of_a_reply_is_a_token_like_any_other():
    def choices(text):
        return {"a": 0, None: -1} if text.count("a") < 3 else {None: 0, "b": -1}

    with oracle(choices) as model, desk_for(model, "Go:") as desk:
        first = desk.ask("generate", None, temperature=0).message
        longer = desk.ask("branch", first, 3, 1, temperature=0).message
        assert desk.text == "Go:aaab"
        desk.ask("branch", longer, 1, 1, temperature=0)
        assert (desk.text, desk.workspace.last_reply(desk.id).details["finish_reason"]) == ("Go:a", "stop")


def test_a_weave_is_one_batch_whose_strands_each_replay_alone(smol):
    with desk_for(smol, OPENING) as desk:
        desk.documents.set_options(desk.id, {"weave_length": 6})
        receipts = [load_receipt(desk.workspace.store, each) for each in desk.ask("weave", None, **BRIEF).messages]
        assert len({receipt.text for receipt in receipts}) == 4
        assert [replay(desk.workspace, each).compare() for each in receipts] == [(r.text, "", "") for r in receipts]
        with pytest.raises(InputError, match="every continuation would be the same"):
            desk.ask("weave", None, temperature=0)
    with scripted(*"abcde") as model, desk_for(model, "p") as desk:
        model.backend.batches, forward, sizes = True, model.backend.forward, []
        model.backend.forward = lambda items: sizes.append(len(items)) or forward(items)
        desk.ask("weave", None)
        assert set(sizes) == {4}


def test_a_replay_shows_where_it_departs_and_what_has_changed():
    shouting = SimpleNamespace(output_modifier=str.upper)
    with scripted("one ", "two ", "three") as model, desk_for(model, "Go:", extensions=[shouting]) as desk:
        receipt = load_receipt(desk.workspace.store, desk.ask("generate", None, stop=["THR"]).message)
        assert (desk.text, replay(desk.workspace, receipt).compare()) == ("Go:ONE TWO ", ("one two ", "", ""))
        model.backend.steps[1:] = list(b"ten")
        run = replay(desk.workspace, replace(receipt, revision="abc"))
        assert (run.compare(), run.changes) == (("one t", "wo ", "en"), ["Its revision was abc, and is now unknown."])


def test_a_replay_runs_the_logits_processors_that_the_reply_had(smol):
    def no_spaces(processors, _):
        processors.append(lambda _, logits: logits.masked_fill(spaced, -1e4))

    spaced = torch.tensor([piece.startswith(b" ") for piece in smol.vocabulary.pieces])
    with desk_for(smol, OPENING, extensions=[SimpleNamespace(logits_processor_modifier=no_spaces)]) as desk:
        receipt = load_receipt(desk.workspace.store, desk.ask("generate", None, **BRIEF).message)
        assert " " not in receipt.text and replay(desk.workspace, receipt).compare() == (receipt.text, "", "")
        desk.workspace.extensions = []
        assert "is not loaded" in (run := replay(desk.workspace, receipt)).changes[0] and run.compare().now


def test_chat_replies_keep_their_tokens_through_branches_and_continuing(smol, tmp_path):
    with workspace_for(smol, tmp_path) as workspace:
        chats, store, chosen = workspace.chats, workspace.store, Settings(**BRIEF)
        chat = chats.create("Assistant")
        (first := chats.send(chat, "Name a bird.", "", chosen)).join()
        picked = load_tokens(store, first.message)[4]
        (second := chats.branch(chat, first.message, 4, 3, chosen)).join()
        assert second.displayed().text.startswith(first.displayed().text[: picked.start] + picked.top[3].text)
        assert second.reply.cached_tokens == first.reply.prompt_tokens + 4
        chats.continue_reply(chat, chosen).join()
        workspace.editor.edit(chat, store.branch(chat)[-2].id, "Name any bird.")
        reply = workspace.last_reply(chat)
        assert "".join(reply.text[each.start : each.end] for each in load_tokens(store, reply.id)) == reply.text
        receipt = load_receipt(store, reply.id)
        assert len(receipt.revision) == 40 and "Name a bird." in receipt.prompt_text
        assert replay(workspace, receipt).compare() == (receipt.text, "", "")


def test_copied_code_gives_the_same_text_whatever_the_prompt_holds(smol, smol_server, tmp_path):
    def outputs(workspace, message):
        receipt = load_receipt(workspace.store, message)
        code = snippets(receipt, workspace.host.model, smol_server.url)
        run = {"cwd": tmp_path, "capture_output": True, "encoding": "utf-8", "check": True}
        [answer] = json.loads(subprocess.run(["sh", "-c", code["curl"]], **run).stdout)["choices"]
        printed = subprocess.run([sys.executable, "-Xutf8", "-c", code["Python"]], **run).stdout
        return {text.strip() for text in (receipt.text, printed, answer.get("text") or answer["message"]["content"])}

    smol_server.wait_for("is ready")
    text = "It's \"$(touch made)\" `touch made` \\ {url} 🦉 <|im_end|>\nEND\n''' and unbeliev"
    chosen = Settings(**BRIEF, top_k=20, custom_stopping_strings=["'\"$"])
    with load_model(f"{smol_server.url}/v1") as remote:
        for model in (smol, remote):
            with desk_for(model, text) as desk:
                workspace = desk.workspace
                (said := workspace.chats.send(workspace.chats.create("Assistant"), text, "", chosen)).join()
                for message in (desk.ask("generate", None, **chosen.model_dump()).message, said.message):
                    assert len(outputs(workspace, message)) == 1
                    assert load_tokens(workspace.store, message)
    assert not (tmp_path / "made").exists()


def test_a_stored_receipt_and_its_tokens_still_open(tmp_path):
    shutil.copy(Path(__file__).with_name("samples") / "schema-3.sqlite3", tmp_path / "tokenloom.sqlite3")
    with scripted("Once", " more") as model, workspace_for(model, tmp_path) as workspace:
        reply = workspace.last_reply(document := workspace.documents.open("default"))
        assert workspace.documents.text(document) == "Tell:Once more"
        assert [token.chosen.text for token in load_tokens(workspace.store, reply.id)][:2] == ["Once", " more"]
        assert replay(workspace, load_receipt(workspace.store, reply.id)).compare().now == ""


def test_the_last_byte_of_a_character_has_whole_characters_as_alternatives():
    first, last, other = (TokenLogprob(0, piece, -1) for piece in (b"\xe5\xae", b"\x89", b"\xb6"))
    reply = SimpleNamespace(raw_text="安", healed="", logprobs=[first, last._replace(top=(last, other))])
    [token] = place_tokens(reply, set())
    assert [(choice.text, choice.kind) for choice in token.top] == [("安", "text"), ("家", "text")]
