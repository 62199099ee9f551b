"""What reaches the model, and what is stored, for each thing that a user can do in a chat."""

import re
import sys
import threading
from functools import partial
from io import BytesIO
from types import SimpleNamespace

import pytest
from docx import Document
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from hypothesis import given
from hypothesis import strategies as st

from modules.chat.attachments import read_attachment
from modules.chat.chats import question_of
from modules.chat.editing import without_unfinished_sentence
from modules.conversation.fitting import fit_chat
from modules.core.files import File
from modules.core.messages import Message
from modules.core.settings import Settings
from modules.errors import InputError
from modules.extensions import Extension
from modules.loader import load_model
from modules.replies.receipts import load_tokens
from modules.reply_formats.reply_parser import read_parts
from modules.storage.content import Content
from tests.cards import file, lay_out, pdf, picture, v2
from tests.scripted import last_prompt, oracle, scripted
from tests.servers import workspace_for
from tests.test_chat import say, templated

OWL = v2(name="Owl", description="Be an owl.", first_mes="Hoo, {{user}}.", alternate_greetings=["Who, {{user}}?"])
THINKER = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]<think>{{ '\n' }}"


@pytest.fixture
def folder(tmp_path):
    return lay_out(tmp_path, {"characters/Owl.json": OWL})


@pytest.fixture
def owl(folder):
    """An open chat with a model that says "ok"."""
    with scripted("ok") as model, workspace_for(model, folder) as workspace:
        workspace.chat, workspace.model = workspace.chats.create("Owl"), model
        yield workspace


def prompt_for(workspace, text="Hi", **options):
    workspace.chats.set_options(workspace.chat, options)
    assert not isinstance(outcome := say(workspace, workspace.chat, text), str), outcome
    return last_prompt(workspace.model)


def texts(workspace, chat):
    return [stored.message.raw_text for stored in workspace.store.branch(chat)]


def finished(writing):
    writing.join()
    assert writing.error is None
    return writing


def test_every_part_of_a_card_has_its_place_in_the_prompt(owl, folder):
    book = [
        {"keys": ["mouse"], "content": "Before {{char}}.", "position": "before_char"},
        {"keys": ["mouse"], "content": "After."},
        {"keys": ["absent"], "content": "Never."},
    ]
    fields = {
        "system_prompt": "{{original}} Stay {{char}}.",
        "personality": "wise",
        "scenario": "{{user}} visits.",
        "mes_example": "<START>\n{{char}}: Hoo.",
        "post_history_instructions": "Last word, {{char}}.",
        "creator_notes": "Never.",
        "character_book": {"entries": book},
    }
    files = {
        "characters/Owl.json": v2(**OWL["data"] | fields),
        "personas/Me.yaml": "name: Pip\ndescription: '{{user}} is small.'",
        "lorebooks/Wood.json": {"entries": {"0": {"key": ["Mouse"], "content": "Deep.", "position": 4, "depth": 0}}},
    }
    lay_out(folder, files)
    options = {"persona": "Me", "system_prompt": "Be brief.", "note": "It rains.", "note_depth": 1}
    assert prompt_for(owl, "A mouse, {{user}}", lorebooks=["Wood"], **options) == (
        "Be brief. Stay Owl.\n\nBefore Owl.\n\nBe an owl.\n\nOwl's personality: wise\n\nScenario: Pip visits.\n\n"
        "After.\n\nAbout Pip: Pip is small.\n\nExamples of how Owl talks:\nOwl: Hoo.\nOwl: Hoo, Pip.\nIt rains.\n"
        "Pip: A mouse, {{user}}\nDeep.\n\nLast word, Owl.\nOwl:"
    )
    inherited = owl.store.conversation(owl.chats.create("Owl")).options
    assert inherited == {"persona": "Me", "system_prompt": "Be brief."}


def test_greetings_are_versions_of_the_first_message(owl):
    _, second = owl.store.children(owl.chat, None)
    assert texts(owl, owl.chat) == ["Hoo, You."]
    owl.editor.show_version(owl.chat, second)
    assert prompt_for(owl, user="Pip") == "Be an owl.\nOwl: Who, Pip?\nPip: Hi\nOwl:"


def test_the_examples_go_before_any_message_does(folder):
    lay_out(folder, {"characters/Owl.json": v2(**OWL["data"], mes_example="x" * 100)})
    with scripted("ok", context_size=220) as model, workspace_for(model, folder) as workspace:
        chat = workspace.chats.create("Owl")
        replies = [say(workspace, chat, "y" * 20, max_new_tokens=4).details for _ in range(2)]
    assert [(each["dropped_examples"], each["dropped_messages"]) for each in replies] == [(False, 0), (True, 0)]
    assert "xx" not in last_prompt(model)


def test_the_three_styles_and_a_picked_template(owl):
    owl.setups.pick_template("Alpaca")
    assert prompt_for(owl) == "Be an owl.\n\n### Response:\nHoo, You.\n\n### Instruction:\nHi\n\n### Response:\n"
    transcript = "Be an owl.\nOwl: Hoo, You.\nYou: Hi"
    assert prompt_for(owl, None, style="chat") == f"{transcript}\nOwl:"
    expected = f"### Instruction:\nGo on as Owl.\n\n{transcript}\n\n### Response:\nOwl:"
    assert prompt_for(owl, None, style="chat-instruct", instruction="Go on as {{char}}.") == expected
    owl.setups.pick_template("RWKV G1")
    assert prompt_for(owl, None, style="instruct", thinking="on").endswith("\n\nUser: Hi\n\nAssistant: <think>\n")
    assert prompt_for(owl, None, thinking="off").endswith("Assistant: <think>\n</think>")


@pytest.mark.parametrize("name", Content().listing("template"))
def test_each_shipped_template_carries_every_text_and_ends_a_turn(folder, name):
    with templated(None) as model, workspace_for(model, folder) as workspace:
        workspace.setups.pick_template(name)
        chat = workspace.chats.create("Owl")
        assert say(workspace, chat, "Hi").details["finish_reason"] == "stop"
        written = workspace.chats.turn(model, chat, [], Settings(), question_of("Hi")).build_prompt()
    prompt = last_prompt(model)
    assert prompt.index("Be an owl.") < prompt.index("Hoo, You.") < prompt.index("Hi")
    assert len(written.settings.stop) > 2


def test_thinking_that_the_template_opened_is_stored_as_such_and_left_out_later(folder):
    lay_out(folder, {"templates/Thinker.jinja": THINKER})
    with scripted("hmm", "</th", "ink>", "Six") as model, workspace_for(model, folder) as workspace:
        workspace.setups.pick_template("Thinker")
        chat = workspace.chats.create("Owl")
        assert say(workspace, chat, "a").message.raw_text == "<think>\nhmm</think>Six"
        assert say(workspace, chat, "b", max_new_tokens=1).message.raw_text == "<think>\nhmm"
        assert last_prompt(model).endswith("[user]a[assistant]Six[user]b[assistant]<think>\n")
        finished(workspace.chats.continue_reply(chat, Settings(max_new_tokens=1)))
        assert last_prompt(model).endswith("[user]b[assistant]<think>\nhmm")
        assert texts(workspace, chat)[-1] == "<think>\nhmmhmm"


def test_a_thinking_budget_closes_the_block(folder):
    def endless(text):
        return {None: 0} if text.endswith("Six") else {"Six": 0} if text.endswith("</think>") else {"m": 0}

    with oracle(endless, ["Six"]) as model, workspace_for(model, folder) as workspace:
        workspace.setups.pick_template("RWKV G1")
        workspace.chats.set_options(chat := workspace.chats.create("Owl"), {"thinking": "on", "thinking_budget": 3})
        assert say(workspace, chat, "Hi").message.raw_text == "<think>\nmmm\n</think>Six"


def test_an_opening_starts_the_reply_and_continue_goes_on_from_its_end(folder):
    loud = SimpleNamespace(output_modifier=str.upper)
    with scripted(" so") as model, workspace_for(model, folder, [loud]) as workspace:
        reply = say(workspace, chat := workspace.chats.create("Owl"), "Hi", "Well,")
        assert (reply.text, reply.shown, last_prompt(model)[-10:]) == ("Well, so", "Well, SO", "Owl: Well,")
        finished(workspace.chats.continue_reply(chat, Settings()))
        assert last_prompt(model).endswith("You: Hi\nOwl: Well, so")
        assert workspace.store.branch(chat)[-1][:6] == (*reply[:4], "Well, so so", "Well, SO SO")


def test_impersonating_opens_the_users_turn_and_stores_nothing(owl):
    assert finished(owl.chats.impersonate(owl.chat, "I lo", Settings())).displayed().text == "I look"
    assert last_prompt(owl.model) == "Be an owl.\nOwl: Hoo, You.\nYou: I lo"
    owl.setups.pick_template("ChatML")
    finished(owl.chats.impersonate(owl.chat, "", Settings()))
    assert last_prompt(owl.model).endswith("Hoo, You.<|im_end|>\n<|im_start|>user\n")
    assert texts(owl, owl.chat) == ["Hoo, You."]


def test_edits_insertions_and_hidden_messages_shape_the_next_prompt(owl):
    prompt_for(owl, "3 hens")
    greeting, asked, reply = owl.store.branch(owl.chat)
    owl.editor.insert(owl.chat, reply.id, "assistant", "And more.")
    owl.editor.hide(owl.chat, greeting.id, True)
    owl.editor.edit(owl.chat, asked.id, "4 hens")
    assert prompt_for(owl) == "Be an owl.\nYou: 4 hens\nOwl: ok\nOwl: And more.\nYou: Hi\nOwl:"
    finished(owl.chats.resend(owl.chat, asked.id, "5 hens", "", Settings()))
    assert texts(owl, owl.chat) == ["Hoo, You.", "5 hens", "ok"]
    owl.editor.show_version(owl.chat, asked.id)
    assert texts(owl, owl.chat) == ["Hoo, You.", "3 hens", "ok", "And more."]
    with pytest.raises(InputError, match="no longer in this chat"):
        owl.editor.delete(owl.chats.create("Owl"), asked.id)


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("One. Two is 3.5 and", "One."),
        ('She said "Go!" and then', 'She said "Go!"'),
        ("*waves* Hello the", "*waves*"),
        ("Steps:\n1. Mix.\n2. Bake the", "Steps:\n1. Mix."),
        ("好。然后", "好。"),
        ("Run:\n```\nx\n```\nThen", "Run:\n```\nx\n```"),
        ("Whole.", "Whole."),
        ("<think>Hm. So</think>No end", "<think>Hm. So</think>No end"),
        ("<think>Hm. So</think>End. No", "<think>Hm. So</think>End."),
    ],
)
def test_trimming(text, kept):
    assert without_unfinished_sentence(Message("assistant", read_parts(text))).raw_text == kept


def test_a_chat_goes_on_when_its_files_are_gone(owl, folder):
    (folder / "characters" / "Owl.json").unlink()
    assert prompt_for(owl, persona="Lost", lorebooks=["Lost"]).startswith("Be an owl.")
    assert len(owl.setups.of(owl.chat).warnings) == 3


def test_attachments_of_each_kind_reach_the_model(owl):
    word = Document()
    word.add_paragraph("From Word")
    word.add_table(1, 2).rows[0].cells[1].text = "cell"
    word.save(saved := BytesIO())
    files = [file("a.txt", "\ufeffOne\r\ntwo\r\n"), file("b.PDF", pdf("From PDF")), file("c.docx", saved.getvalue())]
    finished(owl.chats.send(owl.chat, "Sum up", "", Settings(), attachments=list(map(read_attachment, files))))
    assert (
        "You: [File: a.txt]\nOne\ntwo\n[End of a.txt]\n\n[File: b.PDF]\nFrom PDF\n[End of b.PDF]\n\n"
        "[File: c.docx]\nFrom Word\n | cell\n[End of c.docx]\n\nSum up\nOwl: ok\nYou: Hi"
    ) in prompt_for(owl)


def test_an_attachment_that_cannot_be_read_says_why():
    for name, data, cause in [
        ("a.png", picture(), "is not text"),
        ("a.txt", "é".encode("latin-1"), "not text in UTF-8"),
        ("a.pdf", pdf(""), "may be a scan"),
        ("a.pdf", b"%PDF-1.4 cut", "is damaged, or is not a .pdf file"),
        ("a.pdf", pdf("x", password="secret"), "needs a password"),
        ("a.pdf", pdf("x", pages=3001), "more than 3,000 pages"),
        ("a.docx", b"old", "damaged archive"),
        ("a.txt", "x" * 4_000_001, "more than 4,000,000 characters"),
    ]:
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            read_attachment(file(name, data))


def test_a_pdf_is_read_outside_the_server_and_not_for_ever(monkeypatch):
    readable, endless = pdf("Café", pages=2, password=""), pdf("x) Tj (" * 2_000_000)
    monkeypatch.setitem(sys.modules, "pypdf", None)
    assert read_attachment(file("a.pdf", readable)).text.count("Caf") == 2
    monkeypatch.setattr("modules.chat.attachments.PDF_SECONDS", 1)
    with pytest.raises(InputError, match=r"a\.pdf takes more than 1 seconds to read"):
        read_attachment(file("a.pdf", endless))


def test_the_preview_is_exactly_what_is_then_sent(folder):
    lay_out(folder, {"characters/Owl.json": v2(description="Roll {{roll:d999}}.")})
    with scripted("ok", context_size=120) as model, workspace_for(model, folder) as workspace:
        chat, settings = workspace.chats.create("Owl"), Settings(max_new_tokens=9)
        for turn in range(9):
            workspace.host.wait(threading.Event())
            shown = workspace.previews.show(chat, question_of(f"Turn {turn}"), "So", settings)
            reply = say(workspace, chat, f"Turn {turn}", "So", max_new_tokens=9)
            assert shown.cached_text + shown.new_text == last_prompt(model)
            assert sum(shown.parts.values()) == shown.tokens == len(model.backend.prompts[-1])
        assert shown.dropped_messages == reply.details["dropped_messages"] > 0


def test_a_real_model_reads_ahead_while_the_user_types(real_model, folder):
    lay_out(folder, {"characters/Owl.json": v2(description=f"{folder.name} is an owl. " * 3, first_mes="Hoo.")})
    with workspace_for(real_model, folder) as workspace:
        chat, previews, settings = workspace.chats.create("Owl"), workspace.previews, Settings(max_new_tokens=2)
        workspace.host.wait(threading.Event())
        assert "Hoo." not in previews.show(chat, question_of("Why"), "", settings).cached_text
        previews.read_ahead(chat, question_of("Wh"), settings).result()
        assert previews.read_ahead(chat, question_of("Why"), settings) is None
        shown = previews.show(chat, question_of("Why"), "", settings)
        assert "Hoo." in shown.cached_text
        assert say(workspace, chat, "Why", max_new_tokens=2).details["cached_tokens"] == shown.cached_tokens


def test_a_remote_model_takes_every_style_and_impersonates(smol_server, folder):
    smol_server.wait_for("is ready")
    with load_model(f"{smol_server.url}/v1") as remote, workspace_for(remote, folder) as workspace:
        chat, settings = workspace.chats.create("Owl"), Settings(max_new_tokens=2, temperature=0)
        for style, start in (("instruct", "["), ("chat", "Be an owl.\nOwl: Hoo"), ("chat-instruct", "[")):
            workspace.chats.set_options(chat, {"style": style})
            assert finished(workspace.chats.send(chat, "Hi", "", settings)).displayed().text
            assert workspace.previews.show(chat, question_of(""), "", settings).new_text.startswith(start)
            assert finished(workspace.chats.impersonate(chat, "", settings)).displayed().text


@given(st.lists(st.integers(0, 30), min_size=1, max_size=60), st.integers(80, 900), st.sampled_from([0, 1, 3]))
def test_estimating_the_cut_never_overflows_and_is_exact_for_a_regular_template(lengths, limit, scale):
    turns = [Message.of(("user", "assistant")[at % 2], "x" * length) for at, length in enumerate(lengths)]
    turns.insert(0, Message.of("system", "s"))
    fit = partial(fit_chat, turns, lambda some: sum(len(turn.text) + 4 for turn in some), limit, Settings())
    (kept, size), exact = fit(lambda text: scale * len(text)), fit()
    assert size <= max(exact[1], limit // 2 + 1) and (kept[0], kept[-1]) == (turns[0], turns[-1])
    assert scale != 1 or (kept, size) == exact


def _rank_of_a_word(workspace, message, index):
    top = load_tokens(workspace.store, message)[index].top
    return next(rank for rank, choice in enumerate(top) if not choice.text.isdigit() and choice.kind == "text")


def test_continue_and_a_branch_keep_to_the_constraint_and_impersonate_is_free_of_it(smol, folder):
    shape = {"regex": "Arr, [0-9]{12} owls", "forced_prefix": "Arr, ", "temperature": 0}
    with workspace_for(smol, folder) as workspace:
        chats, chat = workspace.chats, workspace.chats.create("Owl")
        cut = say(workspace, chat, "Hi", max_new_tokens=6, **shape)
        assert cut.details["finish_reason"] == "length"
        assert re.fullmatch(shape["regex"], finished(chats.continue_reply(chat, Settings(**shape))).displayed().text)
        assert re.fullmatch(
            shape["regex"], finished(chats.branch(chat, cut.id, 7, None, Settings(**shape))).displayed().text
        )
        refused = chats.branch(chat, cut.id, 4, _rank_of_a_word(workspace, cut.id, 4), Settings(**shape))
        refused.join()
        assert "does not allow that token" in refused.error
        assert "Arr" not in finished(chats.impersonate(chat, "", Settings(max_new_tokens=4, **shape))).displayed().text
        brief = Settings(forced_prefix="Arr, ", max_new_tokens=5, temperature=0)
        finished(chats.regenerate(chat, "", brief))
        assert finished(chats.continue_reply(chat, brief)).displayed().text.count("Arr") == 1


def test_a_word_file_gives_all_of_its_text_once():
    document = Document()
    document.sections[0].header.paragraphs[0].text = "Lease"
    rent = document.add_paragraph("Rent: ")._p
    for xml in (
        "<w:del {}><w:r><w:delText>900</w:delText></w:r></w:del>",
        "<w:ins {}><w:r><w:t>1200</w:t></w:r></w:ins>",
        "<w:sdt {}><w:sdtContent><w:r><w:tab/><w:t>euros</w:t></w:r></w:sdtContent></w:sdt>",
    ):
        rent.append(parse_xml(xml.format(nsdecls("w"))))
    table = document.add_table(1, 3)
    table.cell(0, 0).merge(table.cell(0, 1)).text = "Total"
    table.cell(0, 2).add_table(1, 1).cell(0, 0).text = "500"
    document.save(saved := BytesIO())
    assert read_attachment(File("a.docx", saved.getvalue())).text == "Rent: 1200\teuros\nTotal | 500\nLease"


def test_trimming_keeps_what_an_extension_made_of_the_reply(folder):
    loud = Extension(SimpleNamespace(output_modifier=lambda text: text.upper()))
    with scripted("One. Tw") as model, workspace_for(model, folder, [loud]) as workspace:
        workspace.editor.trim(chat := workspace.chats.create("Owl"), say(workspace, chat, "Hi").id)
        assert workspace.store.branch(chat)[-1][4:6] == ("One.", "ONE.")
