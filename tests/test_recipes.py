"""The recipes in docs/architecture.md: a sampler, a family or a weight format is its code and a table entry."""

from functools import partial

import httpx2
import numpy as np
import pytest
import regex
import torch
from fastapi import APIRouter, Request

from modules.app import server
from modules.backends.architectures.family import Family
from modules.backends.architectures.layers.attention import load_attention
from modules.backends.architectures.layers.mlp import load_mlp
from modules.backends.architectures.layers.sublayer import pre_norm_layer
from modules.backends.architectures.registry import FAMILIES
from modules.backends.packer import Packer
from modules.backends.transformers_loading import load_transformers
from modules.conversation.service import ChatTurn
from modules.core.events import TextDelta
from modules.core.load_options import LoadOptions
from modules.core.messages import Chat, Message
from modules.core.settings import Settings
from modules.engine.sampling.logits_processors import LOGITS_PROCESSORS, LogitsProcessor
from modules.engine.sampling.sampler import Sampler
from modules.kernels.cpu.ops import CpuOps
from modules.kernels.cpu.vectors import LANES
from modules.kernels.formats.quantised import QuantisedFormat
from modules.kernels.formats.registry import QUANTISED_FORMATS
from modules.reply_formats import registry as reply_formats
from modules.reply_formats.call_format import ANY_CALL, CallFormat, object_start
from modules.text_generation import generate_reply
from modules.weights.tokenizers.rwkv import GreedyTokenizer
from tests.scripted import oracle, scripted
from tests.servers import serving
from tests.small_models import random_transformer
from tests.test_transformers import assert_logits_match


def test_a_new_sampler_runs_in_its_priority_and_keeps_a_gpu_from_sampling_without_it(monkeypatch):
    class WithGap(Settings):
        max_gap: float = 0.0

    def max_gap(candidates, step):
        candidates.keep(candidates.logits >= candidates.logits.max() - step.settings.max_gap)

    def sampler(**settings):
        return Sampler(WithGap(**settings), tokenizer, [0])

    def survivors(**settings):
        return sampler(**settings).process(np.array([4, 3, 2, 1], np.float32), np.array([0]), 0).ids.tolist()

    monkeypatch.setitem(Settings.model_fields, "max_gap", WithGap.model_fields["max_gap"])
    monkeypatch.setitem(LOGITS_PROCESSORS, "max_gap", LogitsProcessor(max_gap, switch="max_gap"))
    tokenizer = GreedyTokenizer("bytes", {byte: bytes([byte]) for byte in range(4)}, frozenset({3}))
    assert survivors() == [0, 1, 2, 3]
    assert survivors(max_gap=1.2, temperature=2) == [0, 1, 2]
    assert survivors(max_gap=1.2, temperature=2, sampler_priority=["max_gap"]) == [0, 1]
    assert [len(sampler(max_gap=gap).device_params(4, np.array([0]), 0, [])) for gap in (0, 1)] == [1, 0]


def test_a_new_family_takes_the_tuned_path_and_matches_transformers(tmp_path, monkeypatch):
    def load_layer(reader):
        config = reader.config
        attention = load_attention(reader, bias=config.attention_bias, out_bias=config.attention_out_bias)
        return pre_norm_layer(reader, attention, load_mlp(reader, bias=config.mlp_bias))

    family = Family(name="Seed-OSS", load_layer=load_layer, config_keys=("attention_out_bias", "residual_dropout"))
    monkeypatch.setitem(FAMILIES, "seed_oss", family)
    backend, _ = load_transformers(random_transformer(tmp_path, "seed_oss", head_dim=12), LoadOptions(cpu=True))
    assert backend.description.startswith("tuned Seed-OSS forward")
    assert backend.self_draft
    assert_logits_match(tmp_path, backend)


class Int2(QuantisedFormat):
    """A word holds 4 bytes, each with the two rows' levels in a column and in the fourth after it."""

    name, bits, zero_point, input_bits, peak_levels = "int2", 2, 2, 8, (1.5, 2.0, 2.5)

    def pack_word(self, pairs, step, at):
        word = 0
        for column in range(8):
            pair = pairs[8 * step + column, at]
            word |= ((pair | pair >> 6) & 15) << 8 * (column % 4) + 4 * (column // 4)
        return word

    def read_level(self, packed, lane, odd, column):
        return np.int8(packed[(column // 8 * LANES + lane) * 4 + column % 4] >> (column & 4) + 2 * odd & 3) - 2


def test_a_new_weight_format_is_packed_saved_multiplied_and_dequantised(tmp_path, monkeypatch):
    monkeypatch.setitem(QUANTISED_FORMATS, "int2", Int2())
    torch.manual_seed(0)
    weight, inputs, packer = torch.randn(50, 90), torch.randn(7, 90).numpy(), Packer(CpuOps(), "int2", [tmp_path])
    packer.matrix("saved", lambda: [weight])
    matrix = packer.matrix("saved", lambda: pytest.fail("it was quantised again"))
    rounded = matrix.gather(np.arange(50))
    assert 0.2 < np.linalg.norm(rounded - weight.numpy()) / weight.norm().item() < 0.45
    np.testing.assert_allclose(matrix.multiply(inputs), inputs @ rounded.T, atol=0.25)


def test_a_reply_format_is_chosen_by_its_template_read_and_forced(monkeypatch):
    braces = CallFormat(
        opening=regex.compile(rf"<use>\s*{ANY_CALL}"),
        closing=regex.compile(r"\s*</use>"),
        around=lambda name: (f"<use>{object_start(name)}", "}</use>"),
        template_sign="<use>",
        markers=("<use>", "</use>"),
    )
    monkeypatch.setitem(reply_formats.CALL_FORMATS, "use", braces)
    monkeypatch.setattr(reply_formats, "NAMES", (*reply_formats.NAMES, "use"))
    tools, chat = [{"type": "function", "function": {"name": "clock"}}], [{"role": "user", "content": "When?"}]
    script = "\n".join(['<use>{"name": "clock", "arguments": {}}</use>'] * 2)
    with oracle(lambda text: {script[len(text.partition("When?")[2]) :][:1] or None: 0}) as model:
        model.tokenizer.chat_template = "{# tools tool_calls <use> #}{{ messages[-1].content }}"
        for choice in ("auto", "required"):
            reply = generate_reply(model, chat, tools=tools, tool_choice=choice).result()
            assert (reply.text, [call.name for call in reply.tool_calls]) == ("", ["clock", "clock"])


def test_an_api_gets_the_chat_service_and_the_guards(monkeypatch, tmp_path):
    def routes(workspace, tracker):
        router = APIRouter()

        @router.post("/ask")
        async def ask(request: Request):
            chat = Chat([Message.of("user", (await request.json())["question"])])
            stream = await tracker.start(request, lambda model: ChatTurn(model, chat, Settings()).start())
            events = [event async for batch in stream.replies() for reply in batch for event in reply.events]
            return "".join(event.text for event in events if isinstance(event, TextDelta))

        return router

    monkeypatch.setattr(server, "ROUTES", (*server.ROUTES, routes))
    with scripted("<think>Hm</think>", "Noon") as model, serving(model, tmp_path, tab=None) as served:
        ask = partial(httpx2.post, f"{served.url}/ask", json={"question": "When?"})
        assert (ask().json(), ask(headers={"Origin": "https://elsewhere.example"}).status_code) == ("Noon", 403)
