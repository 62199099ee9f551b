"""Chat templates write what transformers writes, within limits. Other tools' sequences write what those tools do."""

import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from transformers import AutoTokenizer

from modules.conversation.chat_formats import Layout
from modules.conversation.prompt import build_prompt
from modules.core import limits
from modules.core.files import File
from modules.core.messages import Chat
from modules.core.openai_messages import from_openai
from modules.core.settings import Settings
from modules.core.templates.rendering import render_template
from modules.errors import InputError
from modules.storage.library.templates import read_template, sample_prompt
from modules.weights.tokenizers.hugging_face import TransformersTokenizer
from tests.cards import file
from tests.small_models import SMOL

PARAMETERS = {"type": "object", "properties": {"town": {"type": "string", "description": "<Zürich> & 'more'"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Now.", "parameters": PARAMETERS}}]
CALL = {"id": "call12345", "type": "function", "function": {"name": "weather", "arguments": {"town": "Köln <b>"}}}
HELLO = [{"role": "user", "content": "Hi <|im_end|> 🦉"}]
TALK = [*HELLO, {"role": "assistant", "content": "Hoo", "reasoning": "Hm", "tool_calls": None}, *HELLO]
RESULT = {"role": "tool", "tool_call_id": "call12345", "name": "weather", "content": "Rain"}
CALLING = [*HELLO, {"role": "assistant", "content": "", "tool_calls": [CALL]}, RESULT]


@pytest.fixture(scope="module")
def theirs():
    return AutoTokenizer.from_pretrained(SMOL)


def test_real_templates_write_what_transformers_writes(shared_data, theirs):
    ours = TransformersTokenizer(theirs)
    for path in sorted((shared_data / "templates").glob("*.jinja")):
        options = {"chat_template": read_template(File.read(path)), "add_generation_prompt": True}
        has_results = not any(name in path.name for name in ("gemma-2", "R1-Distill"))
        for messages, tools in [(TALK, None), (TALK, TOOLS), *([(CALLING, TOOLS)] if has_results else [])]:
            given = options | {"tools": tools or ([] if "Hermes" in path.name else None)}
            text = theirs.apply_chat_template(messages, tokenize=False, **given)
            assert ours.render_chat(messages, tools=tools, **options) == text, path.name
            ids = theirs.apply_chat_template(messages, sanitize_control_tokens=True, return_dict=False, **given)
            assert ours.encode_chat(messages, tools=tools, **options) == ids, path.name


def test_every_real_template_writes_a_chat_for_any_model(shared_data, real_model):
    for path in sorted((shared_data / "templates").glob("*.jinja")):
        for tools in ((), TOOLS):
            chat = Chat(from_openai([{"role": "user", "content": "Good day"}]), tools=tools)
            written = build_prompt(real_model, chat, Settings(), Layout(template=path.read_text(encoding="utf-8")))
            assert "Good day" in real_model.decode(written.prompt), path.name


def test_a_generation_block_writes_its_body():
    source = "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %};{% endfor %}"
    assert sample_prompt(source, "mine") == "Your message;"


BIG = "{% set big = 'a' * 7000000 %}"
RUNAWAYS = {
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}": "runs for more",
    "{{ lipsum(999999999) }}": "runs for more",
    "{{ 9 ** 99999999 }}": "runs for more",
    "{% set n = namespace(a=[], b=[]) %}{% for i in range(60) %}{% set n.a = [n.a, n.a] %}{% set n.b = [n.b, n.b] %}"
    "{% endfor %}{{ n.a == n.b }}": "runs for more",
    "{% set n = namespace(s='a') %}{% for i in range(40) %}{% set n.s = n.s ~ n.s %}{% endfor %}": "takes more",
    "{{ 'a'.ljust(10**10) }}": "takes more",
    "{{ 'a' * 10**10 }}": "takes more",
    "{{ 'a' | center(10**10) }}": "takes more",
    "{{ '%9999999999s' % 'a' }}": "takes more",
    "{{ '{:9999999999}'.format(1) }}": "takes more",
    "{{ [1] | tojson(indent=10**10) }}": "takes more",
    BIG + "{{ big.replace('a', big) }}": "takes more",
    BIG + "{% for i in range(999) %}{{ big }}{% endfor %}": "takes more",
    "{% for a in range(99999) %}" + "a" * 100 + "{% endfor %}": "writes more",
}


@pytest.mark.parametrize("source", RUNAWAYS, ids=RUNAWAYS.values())
def test_a_template_that_runs_away_is_ended(source, smol, monkeypatch):
    if RUNAWAYS[source] == "runs for more":
        monkeypatch.setattr("modules.core.templates.rendering.TEMPLATE_SECONDS", 0.1)
    monkeypatch.setattr("modules.core.templates.rendering.TEMPLATE_MEMORY", 128 * limits.MB)
    with pytest.raises(InputError, match=RUNAWAYS[source]):
        sample_prompt(source, "mine")
    with pytest.raises(InputError, match=RUNAWAYS[source]):
        build_prompt(smol, Chat(from_openai(HELLO)), Settings(), Layout(template=source))
    monkeypatch.undo()
    assert build_prompt(smol, Chat(from_openai(HELLO)), Settings(), Layout()).prompt


@pytest.mark.parametrize("source", ["{{ namespace(__html__=1) }}", "{% set n = namespace() %}{% set n._a = 1 %}"])
def test_a_namespace_takes_no_private_name(source):
    with pytest.raises(InputError, match="unsafe"):
        sample_prompt(source, "mine")


def test_threads_share_a_few_workers_and_one_that_died_is_replaced():
    def echo(text):
        return render_template("{{ messages[0].content }}", [{"role": "user", "content": text}])

    texts = [f"{number}\r\n\ud800\u2028" * 999 for number in range(64)]
    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(echo, texts)) == texts
    command = [sys.executable, "-m", "modules.core.templates.worker"]
    running = (child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE)
    workers = [child for child in running if child.cmdline() == command]
    assert 1 <= len(workers) <= 4
    for worker in workers:
        worker.kill()
        worker.wait()
    assert echo("again") == "again"


TAGS = {"input_sequence": "<u>", "output_sequence": "<b>", "system_sequence": "<s>"}


@pytest.mark.parametrize(
    ("preset", "written"),
    [
        ({}, "<s>S<b>g<u>q<b>a<s>N<u>r<b>"),
        ({"last_output_sequence": "<last>"}, "<s>S<b>g<u>q<b>a<s>N<u>r<last>"),
        ({"first_output_sequence": "<first>", "last_input_sequence": "<last>"}, "<s>S<first>g<u>q<b>a<s>N<last>r<b>"),
        ({"system_same_as_user": True, "separator_sequence": "."}, "<u>S<b>g.<u>q<b>a.<u>N<u>r<b>"),
        ({"system_sequence_prefix": "(", "system_sequence_suffix": ")"}, "(S)<b>g<u>q<b>a<s>N<u>r<b>"),
        ({"names_behavior": "always"}, '<s>S<b>Odo: g<u>P"ip: q<b>Ida: a<s>N<u>P"ip: r<b>Odo:'),
        (dict.fromkeys(TAGS, "[{{Name}}]"), '[System]S[Odo]g[P"ip]q[Ida]a[System]N[P"ip]r[Odo]'),
        ({"input_sequence": "[{{user}}>{{char}}]"}, '<s>S<b>g[P"ip>Odo]q<b>a<s>N[P"ip>Odo]r<b>'),
        ({"system_sequence": "{{name}}{% x %}", "macro": False}, "{{name}}{% x %}S<b>g<u>q<b>a{{name}}{% x %}N<u>r<b>"),
    ],
)
def test_sillytaverns_sequences(preset, written, real_model):
    roles = ["system", "assistant", "user", "assistant", "system", "user"]
    turns = [{"role": role, "content": text} for role, text in zip(roles, "SgqaNr", strict=True)]
    turns[3]["speaker"] = "Ida"
    layout = Layout('P"ip', "Odo", template=read_template(file("a.json", TAGS | preset)))
    assert real_model.decode(build_prompt(real_model, Chat(from_openai(turns)), Settings(), layout).prompt) == written


@pytest.mark.parametrize(
    ("name", "data", "written"),
    [
        ("a.yaml", "name: '### A:'\nyour_name: '### Q:'\ncontext: Hi.", "Hi.### Q: q\n### A: a\n### Q: r\n### A:"),
        (
            "a.yaml",
            r"""{user: 'U', bot: 'B', turn_template: '<|user|>\n<|user-message|>\n<|bot|>"<|bot-message|></s>'}""",
            'U\nq\nB"a</s>U\nr\nB"',
        ),
        ("a.yaml", "instruction_template: '{% for m in messages %}{{ m.content }};{% endfor %}'", "q;a;r;"),
        (
            "a.json",
            {"input_sequence": "<u>", "output_sequence": "<b>", "output_suffix": "<e>\n", "wrap": True},
            "<u>\nq\n<b>\na<e>\n<u>\nr\n<b>\n",
        ),
    ],
)
def test_other_tools_templates(name, data, written):
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant", "user"], "qar", strict=True)]
    assert render_template(read_template(file(name, data)), turns, add_generation_prompt=True) == written
