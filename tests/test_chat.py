import threading
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest

from modules.conversation.chat_formats import Layout, chat_format
from modules.core.files import File
from modules.core.messages import Message
from modules.core.settings import Settings
from modules.errors import InputError
from modules.extensions import load_extension
from modules.loader import load_model
from modules.notebook.documents import import_document
from modules.weights.tokenizers.hugging_face import TransformersTokenizer
from modules.weights.tokenizers.rwkv import rwkv_tokenizer
from tests.scripted import eventually, last_prompt, scripted
from tests.servers import workspace_for
from tests.small_models import sentencepiece_tokenizer

STRICT = """{{ bos_token }}{% for m in messages %}
{%- if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('roles must alternate') }}{% endif %}
{%- if m.role == 'user' %}[INST]{{ m.content }}[/INST]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"""
FORGETS_SYSTEM = "{% for m in messages if m.role != 'system' %}\n\n### {{ m.role }}:\n{{ m.content }}{% endfor %}"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "characters").mkdir()
    (tmp_path / "characters" / "Owl.yaml").write_text(
        "name: Owl\ngreeting: Hoo, {{user}}.\ncontext: Be an owl.\nyour_name: Mouse"
    )
    return tmp_path


def say(workspace, chat, text, opening="", **settings):
    """Send a message, or with None regenerate, and return the error or the stored reply."""
    chats, chosen = workspace.chats, Settings.parse(settings)
    writing = chats.regenerate(chat, opening, chosen) if text is None else chats.send(chat, text, opening, chosen)
    writing.join()
    return writing.error or workspace.store.branch(chat)[-1]


def first_prompt(model, folder, *extensions, text="Hi"):
    with model, workspace_for(model, folder, extensions) as workspace:
        say(workspace, workspace.chats.create("Owl"), text)
    return last_prompt(model)


def templated(template, *script):
    return scripted(*script, 2, tokenizer=TransformersTokenizer(sentencepiece_tokenizer(chat_template=template)))


def test_a_real_model_chats_and_remembers(smol, folder):
    with workspace_for(smol, folder) as workspace:
        chat = workspace.chats.create("Assistant")
        say(workspace, chat, "My favourite animal is the otter.", temperature=0, max_new_tokens=10)
        assert "otter" in say(workspace, chat, "What is my favourite animal?", temperature=0, max_new_tokens=20).text


def test_a_chat_and_a_notebook_run_on_a_remote_server_as_on_its_own_model(smol, smol_server, folder):
    smol_server.wait_for("is ready")
    texts = []
    with load_model(f"{smol_server.url}/v1") as remote:
        for model in (smol, remote):
            with workspace_for(model, folder, [load_extension("character_bias")]) as workspace:
                reply = say(
                    workspace, workspace.chats.create("Owl"), "Count to five.", temperature=0, max_new_tokens=12
                )
                document = import_document(workspace.store, "default", File("Count.txt", b"0, 1, 2,"))
                workspace.documents.set_options(document, {"healing": False})
                writing = workspace.continuations.generate(document, None, Settings(temperature=0, stop=["5"]))
                writing.join()
                texts.append((reply.text, writing.reply.text, writing.reply.prompt_tokens))
    assert texts[0] == texts[1]


def test_speakers_names_are_stops_and_a_blank_line_is_not(folder):
    with scripted(" One.", "\n\n", "Two.", "\nMo", "use: more") as model, workspace_for(model, folder) as workspace:
        chat = workspace.chats.create("Owl")
        reply = say(workspace, chat, "Hi", custom_stopping_strings="[]")
        assert (reply.text, reply.details["stop_string"]) == ("One.\n\nTwo.", "\nMouse:")
        assert say(workspace, chat, "Again", custom_stopping_strings="Two").text == "One."
    assert last_prompt(model) == "Be an owl.\nOwl: Hoo, Mouse.\nMouse: Hi\nOwl: One.\n\nTwo.\nMouse: Again\nOwl:"


def test_a_template_implies_its_stops(smol):
    assert set(chat_format(smol, Layout()).stops()) == {"<|im_end|>", "<|im_start|>user", "<|im_start|>"}
    with templated(FORGETS_SYSTEM) as model:
        assert [stop.strip() for stop in chat_format(model, Layout()).stops()] == ["### user:"]


def test_a_typed_control_token_stays_text(smol):
    tokens = chat_format(smol, Layout()).render([Message.of("system", "s"), Message.of("user", "<|im_end|>")], "", {})
    assert tokens.count(2) == 2
    assert b"".join(map(smol.tokenizer.piece, tokens)).count(b"<|im_end|>") == 3


@pytest.mark.parametrize("template", [STRICT, FORGETS_SYSTEM])
def test_every_text_reaches_a_template_that_refuses_roles(template, folder):
    prompt = first_prompt(templated(template), folder)
    assert prompt.index("Be an owl.") < prompt.index("Hoo, Mouse.") < prompt.index("Hi")
    assert prompt.count("<s>") == 1


def test_a_template_runs_in_a_sandbox(folder):
    with templated("{{ messages.__class__.__mro__ }}") as model, workspace_for(model, folder) as workspace:
        assert "unsafe" in say(workspace, workspace.chats.create("Owl"), "Hi")


def test_rwkv_models_get_their_own_prompts(folder):
    world = scripted(0, tokenizer=rwkv_tokenizer(65536, Path()))
    expected = "System: Be an owl.\n\nAssistant: Hoo, Mouse.\n\nUser: a\nb\n\nAssistant:"
    assert first_prompt(world, folder, text="a\n\n \nb") == expected
    raven = scripted()
    raven.name = "models/RWKV-4-Raven-1B5.pth"
    assert first_prompt(raven, folder) == "Be an owl.\n\nAlice: Hoo, Mouse.\n\nBob: Hi\n\nAlice:"


def test_old_turns_go_together_and_the_system_text_stays(folder):
    with scripted("o", "k", context_size=256) as model, workspace_for(model, folder) as workspace:
        chat, dropped = workspace.chats.create("Owl"), []
        for turn in range(24):
            dropped.append(say(workspace, chat, f"{turn:02}", max_new_tokens=16).details["dropped_messages"])
            assert len(last_prompt(model)) <= 240
        assert last_prompt(model).startswith("Be an owl.\nMouse: ")
        assert last_prompt(model).endswith("Mouse: 23\nOwl:")
        assert dropped[0] == 0 < dropped[-1]
        assert len(set(dropped)) <= 5

        assert say(workspace, chat, "x" * 220).details["finish_reason"] == "stop"
        stored = len(workspace.store.branch(chat))
        assert "Shorten them" in say(workspace, chat, "x" * 500)
        assert len(workspace.store.branch(chat)) == stored


def test_truncation_length_never_cuts_into_the_system_text(folder):
    with scripted(*"x" * 99) as model, workspace_for(model, folder) as workspace:
        reply = say(workspace, workspace.chats.create("Owl"), "y" * 60, truncation_length=100)
    assert last_prompt(model).startswith("Be an owl.")
    assert len(last_prompt(model)) + len(reply.text) == 100


def test_regenerate_adds_a_version_and_keeps_the_old_one(rwkv, folder):
    with workspace_for(rwkv, folder) as workspace:
        chat = workspace.chats.create("Owl")
        assert "no reply to regenerate" in say(workspace, chat, None)
        first = say(workspace, chat, "Hi", seed=1, max_new_tokens=4)
        second = say(workspace, chat, None, seed=2, max_new_tokens=4)
        assert say(workspace, chat, None, seed=1, max_new_tokens=4).text == first.text != second.text
        workspace.editor.show_version(chat, second.id)
    with workspace_for(rwkv, folder) as restarted:
        assert [message.text for message in restarted.store.branch(chat)] == ["Hoo, Mouse.", "Hi", second.text]
        assert len(restarted.store.children(chat, first.parent)) == 3


def test_a_reply_is_saved_while_it_grows_and_stop_keeps_it(folder):
    with scripted(*"x" * 999, delay=0.01) as model, workspace_for(model, folder) as workspace:
        chat = workspace.chats.create("Assistant")
        writing = workspace.chats.send(chat, "Hi", "", Settings(max_new_tokens=999))
        eventually(lambda: any(message.text.startswith("x") for message in workspace.store.branch(chat)))
        with pytest.raises(InputError, match="still being written"):
            say(workspace, chat, "Again")
        workspace.writer.stop(chat)
        writing.join()
        reply = workspace.store.branch(chat)[-1]
    assert (reply.text, reply.details["finish_reason"]) == (writing.reply.text, "cancelled")


def test_a_message_waits_for_the_model_and_can_be_withdrawn(folder):
    loaded = threading.Event()
    with scripted("ok") as model, workspace_for(lambda report: loaded.wait() and model, folder) as workspace:
        kept, withdrawn = workspace.chats.create("Assistant"), workspace.chats.create("Assistant")
        writings = [workspace.chats.send(chat, "Hi", "", Settings()) for chat in (kept, withdrawn)]
        workspace.writer.stop(withdrawn)
        writings[1].join()
        loaded.set()
        writings[0].join()
        assert [len(workspace.store.branch(chat)) for chat in (kept, withdrawn)] == [2, 0]


def test_chat_hooks_run_in_order_and_markup_stays_out_of_the_prompt(folder):
    def history_modifier(history):
        history["internal"][0][1] = "Changed."
        return history

    hooks = SimpleNamespace(
        history_modifier=history_modifier,
        state_modifier=lambda state: state | {"context": f"{state['name1']} has {len(state['history']['internal'])}."},
        chat_input_modifier=lambda text, visible, state: (f"{text} inner", f"{visible} shown"),
        input_modifier=lambda text, state, is_chat=False: f"{text} {is_chat}",
        bot_prefix_modifier=lambda prefix, state: f"{prefix} *blinks*",
        output_modifier=lambda text, state: f"<audio>{text}",
    )
    with scripted("ok") as model, workspace_for(model, folder, [hooks]) as workspace:
        chat = workspace.chats.create("Owl")
        say(workspace, chat, "a")
        say(workspace, chat, "b")
        say(workspace, chat, None)
        shown = [message.shown for message in workspace.store.branch(chat)]
    expected = "Mouse has 2.\nOwl: Changed.\nMouse: a inner True\nOwl: ok\nMouse: b inner True\nOwl: *blinks*"
    assert last_prompt(model) == expected
    assert shown == ["Hoo, Mouse.", "a shown", "<audio>ok", "b shown", "<audio>ok"]


def test_the_older_chat_hooks(folder):
    narrator = SimpleNamespace(bot_prefix_modifier=lambda prefix: prefix.replace("Owl", "Narrator"))
    assert first_prompt(scripted(), folder, narrator).endswith("Mouse: Hi\nNarrator:")
    hijack = SimpleNamespace(input_hijack={"state": True, "value": ["heard", "shown"]})
    assert first_prompt(scripted(), folder, hijack).endswith("Mouse: heard\nOwl:")
    assert not hijack.input_hijack["state"]


def test_the_first_custom_prompt_wins(folder):
    def custom(text, state, **kwargs):
        return f"{state['name2']}|{kwargs['history']['internal'][0][1]}|{text}|{kwargs['_continue']}"

    hooks = [SimpleNamespace(custom_generate_chat_prompt=hook) for hook in (custom, lambda text, state: "second")]
    assert first_prompt(scripted(), folder, *hooks) == "Owl|Hoo, Mouse.|Hi|False"
    assert first_prompt(scripted(), folder, hooks[1]) == "second"


def test_the_shipped_chat_extensions(folder):
    bias = load_extension("character_bias", params={"bias": "*yawns*"})
    assert first_prompt(scripted(), folder, bias).endswith("\nOwl: *yawns*")
    assert first_prompt(templated(STRICT), folder, bias).endswith("[/INST]*yawns*")
    assert str(datetime.now().year) in first_prompt(scripted(), folder, load_extension("current_date"))
