"""The GPU's op set: on a GPU if there is one, and else in Triton's interpreter. It needs no Gradio and no network."""

import os
import random
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from modules.backends import devices
from modules.backends.contract import BatchItem
from modules.backends.rwkv_loading import load_rwkv
from modules.backends.transformers_loading import load_transformers
from modules.core.load_options import LoadOptions
from modules.core.settings import Settings
from modules.engine.sampling.sampler import Sampler
from modules.errors import ModelError
from modules.kernels.cpu.ops import CpuOps
from modules.kernels.formats.blocks import Blocks
from modules.kernels.formats.int4 import INT4
from modules.kernels.formats.int8 import INT8
from modules.kernels.layer_options import AttentionOptions, Glu
from modules.kernels.ops import Batch, Experts
from modules.kernels.plans import RecurrentSlice, RoPE, SequenceSlice, plan_attention, plan_recurrence, plan_rotations
from modules.kernels.sampling_params import SAMPLING_FAILED
from modules.loader import load_model
from modules.text_generation import generate_reply
from modules.weights.tokenizers.hugging_face import TransformersTokenizer
from tests.families import FAMILIES, random_model
from tests.small_models import random_rwkv, random_transformer, sentencepiece_tokenizer
from tests.test_quantising import error
from tests.test_rwkv import logits_of
from tests.test_transformers import TOKENS, reference_logits

pytestmark = pytest.mark.triton
pytest.importorskip("triton")

MXFP4 = gguf.GGMLQuantizationType.MXFP4
ROOT = Path(__file__).parents[1]
HAS_GPU = torch.cuda.is_available()
GPU = {"tuned_gpu": True, "no_speculation": True, "cache_size": 0.01}
HALF = torch.bfloat16 if HAS_GPU else torch.float16  # the interpreter cannot multiply bfloat16
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


@pytest.fixture(params=[torch.float32, HALF], ids=["float32", "half"])
def dtype(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def ops(dtype):
    return devices.tuned_ops(LoadOptions(**GPU), dtype)


def assert_close(found, expected, dtype):
    tolerance = TOLERANCE[dtype]
    np.testing.assert_allclose(found.float().cpu(), torch.as_tensor(expected).float().cpu(), tolerance, tolerance)


def on_device(ops, plan):
    return type(plan)(*(torch.from_numpy(part).to(ops.device) for part in plan))


def test_row_ops_match_torch(ops, dtype):
    rows, weights = torch.randn(3, 2200).to(ops.device, dtype), ops.array(torch.randn(2, 2200))
    assert_close(ops.rms_norm(rows, weights[0], 0.1), functional.rms_norm(rows.float(), [2200], weights[0], 0.1), dtype)
    assert_close(ops.layer_norm(rows, weights, 0.1), functional.layer_norm(rows.float(), [2200], *weights, 0.1), dtype)
    assert_close(ops.glu(rows, Glu()), functional.silu(rows[:, :1100].float()) * rows[:, 1100:], dtype)


@pytest.mark.parametrize("format", [None, INT8, INT4], ids=["exact", "int8", "int4"])
def test_matmuls_match_torch_on_the_cpus_dequantised_weights(ops, dtype, format, tmp_path):
    parts = [(torch.randn(rows, 530) / 23).to(dtype) for rows in (20, 17)]
    matrix, on_cpu = (each.quantise(parts, format) if format else each.matrix(parts) for each in (ops, CpuOps()))
    weights = torch.from_numpy(on_cpu.gather(np.arange(37)))
    if format:
        matrix.save(tmp_path / "saved")
        matrix = ops.restore(tmp_path / "saved", format)
    for tokens in (1, 5, 70):
        rows, before, bias = torch.randn(tokens, 530).to(dtype), torch.randn(tokens, 37).to(dtype), torch.randn(37)
        assert_close(ops.linear(rows.to(ops.device), matrix, ops.array(bias)), rows.float() @ weights.T + bias, dtype)
        ops.linear(rows.to(ops.device), matrix, onto=(after := before.to(ops.device, copy=True)))
        assert_close(after, before + rows.float() @ weights.T, dtype)
    if format is not INT4:
        assert_close(ops.embed(matrix, torch.tensor([36, 0], device=ops.device)), weights[[36, 0]], dtype)


def test_attention_matches_torch_with_a_length_for_each_job(ops, dtype):
    window, normed = (5, True) if dtype == torch.float32 else (999, False)
    size, rope, norms = 20, RoPE(torch.rand(10).numpy(), 1.1), torch.rand(2, 20) + 0.5
    jobs, blocks = [torch.randn(length, 10, size).to(dtype) for length in (70, 9)], [[3, 0], [1]]
    pool, found = ops.kv_pool(4, 2, 2, size).fill_(torch.nan), [[], []]
    for stretches in [[(0, 66), (0, 5)], [(66, 69), (5, 8)], [(69, 70), (8, 9)]]:
        slices = [SequenceSlice(start, end - start, [own]) for (start, end), own in zip(stretches, blocks, strict=True)]
        qkv = torch.cat([job[start:end] for job, (start, end) in zip(jobs, stretches, strict=True)]).flatten(1)
        plan, weights = plan_attention(slices, 0, 64, 64), ops.array(norms.flatten()) if normed else None
        options = AttentionOptions(size, size**-0.5, layer=1, window=window, qk_norms=weights, epsilon=1e-5)
        rotations = on_device(ops, plan_rotations(slices, rope))
        mixed = ops.attend(qkv.to(ops.device), options, rotations, pool, on_device(ops, plan))
        for rows, part in zip(found, mixed.split([each.length for each in slices]), strict=True):
            rows.append(part)
    for job, rows in zip(jobs, found, strict=True):
        *turned, values = job.float().transpose(0, 1).split([6, 2, 2])
        positions = torch.arange(len(job))
        angles, age = (
            (positions[:, None] * torch.from_numpy(rope.inverse_frequencies)).repeat(1, 2),
            positions[:, None] - positions,
        )
        for index, heads in enumerate(turned):
            heads = functional.rms_norm(heads, [size], norms[index], 1e-5) if normed else heads
            opposite = torch.cat([-heads[..., 10:], heads[..., :10]], -1)
            turned[index] = (heads * angles.cos() + opposite * angles.sin()) * rope.scale
        expected = functional.scaled_dot_product_attention(
            *turned, values, (age >= 0) & (age < window), enable_gqa=True
        )
        assert_close(torch.cat(rows), expected.transpose(0, 1).flatten(1), dtype)


@pytest.mark.parametrize(("kinds", "heads"), [(3, 0), (5, 2), (6, 2)], ids=["4", "6", "7"])
def test_recurrences_of_several_jobs_match_the_cpus_and_keep_the_same_states(ops, dtype, kinds, heads):
    plan = plan_recurrence(
        [RecurrentSlice(0, 5, {5: 2}), RecurrentSlice(1, 3, {1: 3, 2: 4, 3: 5}), RecurrentSlice(1, 1, {1: 6})]
    )
    rows, vectors = tuple(torch.rand(kinds, 9, 24).to(dtype)), torch.rand(5, 24)
    pool, cpu, there = torch.rand(8, 2, 24 * (2 + (12 if heads else 3))), CpuOps(), on_device(ops, plan)
    ours, arrays = ops.array(pool), tuple(map(cpu.array, rows))
    shifted = ops.token_shift(rows[0].to(ops.device), ops.array(vectors), ours, 1, 1, there)
    assert_close(shifted, cpu.token_shift(arrays[0], vectors.numpy(), pool.numpy(), 1, 1, plan), dtype)
    out = ops.wkv(tuple(part.to(ops.device) for part in rows), ops.array(vectors), heads, ours, 1, there)
    assert_close(out, cpu.wkv(arrays, vectors.numpy(), heads, pool.numpy(), 1, plan), dtype)
    assert_close(ours, pool, torch.float32)


# The interpreter is slow, so it runs only enough families to reach every kernel.
@pytest.mark.parametrize("family", FAMILIES if HAS_GPU else ["gemma2", "gemma4-moe", "gpt_oss", "qwen3_5_moe_text"])
def test_whole_transformers_match_their_own_code(family, tmp_path):
    backend, _ = load_transformers(random_model(tmp_path, family, dtype=torch.float32), LoadOptions(**GPU))
    ends = [0, 140, *range(141, 151)] if HAS_GPU else [0, 10, 11]
    sequence, chunks = backend.open(), [TOKENS[start:end] for start, end in pairwise(ends)]
    logits = [row for chunk in chunks for row in backend.forward([BatchItem(sequence, chunk, min(len(chunk), 3))])[0]]
    assert "forward on the GPU" in backend.description
    np.testing.assert_allclose(logits, reference_logits(tmp_path)[ends[1] - 3 : ends[-1]], atol=2e-3)


def test_mxfp4_experts_match_the_cpus(ops, dtype):
    cpu, stored = CpuOps(), [torch.randn(4 * 64, 64).numpy() / 8 for _ in range(3)]
    parts = [Blocks(MXFP4, gguf.quantize(weights, MXFP4)) for weights in stored]
    ours, theirs = (Experts(*(each.matrix([part]) for part in parts), 4, Glu()) for each in (ops, cpu))
    for tokens in (1, 40):
        rows, logits = torch.randn(tokens, 64).to(dtype), torch.randn(tokens, 4)
        found = ops.mix_experts(rows.to(ops.device), *ops.route(ops.array(logits), 2, True, None), ours)
        expected = cpu.mix_experts(cpu.array(rows), *cpu.route(logits.numpy(), 2, True, None), theirs)
        assert ours.gate.weights.kind == "fp4" and error(found.float().cpu().numpy(), expected) < 0.03


@pytest.mark.parametrize("cache_type", ["float16", "int8"])
def test_a_cache_that_was_exported_goes_on_and_is_near_float32(cache_type, tmp_path):
    folder = random_model(tmp_path, "lfm3", dtype=torch.float32)
    backend, _ = load_transformers(folder, LoadOptions(cache_type=cache_type, **GPU))
    backend.forward([BatchItem(cache := backend.open(), TOKENS[:10], 0)])
    backend.restore(restored := backend.open(), 10, lambda part: backend.export(cache, part))
    first, second = (backend.forward([BatchItem(each, TOKENS[10:12], 2)])[0] for each in (cache, restored))
    assert np.array_equal(first, second) and 0 < error(np.array(first), reference_logits(folder)[10:12].numpy()) < 0.05


@pytest.mark.parametrize(("weights", "most"), [("exact", 0.03), ("int8", 0.05), ("int4", 0.5)])
def test_a_whole_model_in_16_bits_or_fewer_is_near_float32(weights, most, tmp_path):
    backend, _ = load_transformers(random_transformer(tmp_path, dtype=HALF), LoadOptions(weights=weights, **GPU))
    [found], expected = (
        backend.forward([BatchItem(backend.open(), TOKENS[:8], 8)]),
        reference_logits(tmp_path)[:8].numpy(),
    )
    assert 0 < error(np.array(found), expected) < most


@pytest.mark.parametrize("version", "467")
def test_whole_rwkv_models_match_the_package(version, tmp_path):
    path = random_rwkv(tmp_path / "model.pth", version, dtype=torch.float32)
    ours, package = (load_rwkv(path, LoadOptions(**each))[0] for each in (GPU, {"cpu": True, "general_path": True}))
    assert "forward on the GPU" in ours.description
    np.testing.assert_allclose(logits_of(ours), logits_of(package), atol=1e-3)


def test_device_sampling_chooses_the_tokens_that_the_host_would():
    ops, tokenizer = devices.tuned_ops(LoadOptions(**GPU), None), TransformersTokenizer(sentencepiece_tokenizer())
    options = {
        "temperature": [0, 0.4, 2], "top_k": [1, 7, 999], "top_p": [0, 0.3, 0.9], "min_p": [0.05, 1],
        "repetition_penalty": [0.7, 3], "presence_penalty": [1.5], "frequency_penalty": [-0.5, 1],
        "dry_multiplier": [2], "no_repeat_ngram_size": [2], "ban_eos_token": [True], "logit_bias": [{5: 3, 9: -100}],
    }  # fmt: skip
    chooser, logits, params, expected = random.Random(0), torch.randn(300, 300) * 2, [], []
    logits[:, [2, *range(4, 12), 299]] += 3  # an end, the tokens that are penalised, and one without text
    for seed, row in enumerate(logits.numpy().copy()):
        chosen = {name: chooser.choice(values) for name, values in options.items() if chooser.random() < 0.3}
        tokens = np.array(chooser.choices(range(4, 12), k=30))
        sampler = Sampler(Settings(seed=seed, **chosen), tokenizer, tokens.tolist())
        params += sampler.device_params(300, tokens, 20, []) or [None]
        sampler.mask_textless(row)
        row[list(sampler.bans(20))] = -np.inf
        expected.append(sampler.choose(sampler.process(row, tokens, 20), 20) if params[-1] else logits[seed].tolist())
    assert 0 < params.count(None) < 60
    assert [np.asarray(result).tolist() for result in ops.sample(ops.array(logits), params)] == expected
    assert ops.sample(ops.array(logits[:1] * torch.nan), [next(filter(None, params))]) == [SAMPLING_FAILED]


class NoWaiting(TorchDispatchMode):
    """What would make the host wait for the GPU cannot be recorded."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not re.search("local_scalar|nonzero|masked_select|lift_fresh", str(func)), func
        return func(*args, **kwargs or {})


@pytest.fixture
def replays(monkeypatch):
    """Without a GPU, a replay runs the pass again on the very tensors that it was recorded with."""
    from modules.kernels.gpu import ops as module

    class Counted(module.Graphs):
        def __init__(self, device, record):
            super().__init__(device, lambda step: counted(record(step) if record else step))

    def counted(replay):
        def run():
            log.append(1)
            with NoWaiting():
                return replay()

        return run

    log = []
    monkeypatch.setattr(module, "Graphs", Counted)
    return log


@pytest.mark.parametrize("family", ["llama", "rwkv"])
def test_batched_cached_and_speculated_replies_are_the_cpus(family, replays, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "modules.engine.speculative.cost_model.LatencyCurve.__call__", lambda *_: 0
    )  # so that every draft token is worth verifying
    path = (
        random_rwkv(tmp_path / "model.pth", "7", layers=1, dtype=torch.float32)
        if family == "rwkv"
        else random_transformer(tmp_path, dtype=torch.float32, num_hidden_layers=1)
    )
    common = {"seed": 1, "max_new_tokens": 4, "ban_eos_token": True}
    asked = [(["a a", "ba"], {"temperature": 0.8, "min_p": 0.05, "repetition_penalty": 1.2}), (["a a b"], {"tfs": 0.9})]
    passes = []

    def texts(model):
        final = (reply for prompts, more in asked for reply in generate_reply(model, prompts, **common | more))
        return sorted((reply.text, reply.cached_tokens > 0) for reply in final if reply.finish_reason)

    from modules.kernels.gpu.ops import GpuOps

    sample = GpuOps.sample
    monkeypatch.setattr(
        GpuOps, "sample", staticmethod(lambda rows, params: passes.append(params) or sample(rows, params))
    )
    with load_model(path, cpu=True) as cpu, load_model(path, **GPU | {"no_speculation": False}) as gpu:
        assert texts(gpu) == texts(cpu)
    assert replays and any(len(params) > 2 and all(params) for params in passes)


def test_graphs_are_kept_by_shape_within_a_limit_and_given_up_if_they_fail(caplog):
    from modules.kernels.gpu.graphs import MOST_GRAPHS, Graphs

    def run(graphs, count, logit_rows=None):
        batch = Batch(np.arange(count) + len(recorded), np.arange(logit_rows or count), ())
        assert graphs.run(double, batch, None).tolist() == (batch.tokens * 2).tolist()

    def double(batch, pool):
        return batch.tokens * 2

    def fail(step):
        raise RuntimeError("not permitted when capturing")

    recorded = []
    graphs = Graphs(torch.device("cpu"), lambda step: recorded.append(step) or step)
    for count in [*range(1, MOST_GRAPHS + 1), 1, MOST_GRAPHS + 1, 1, 500]:
        run(graphs, count)
    run(graphs, 9, logit_rows=1)
    assert len(recorded) == MOST_GRAPHS + 1
    run(graphs, 2)
    assert len(recorded) == MOST_GRAPHS + 2
    failing = Graphs(torch.device("cpu"), fail)
    run(failing, 1)
    run(failing, 2)
    assert caplog.text.count("CUDA graphs do not work") == 1


def test_logits_that_are_not_numbers_are_named_although_they_stay_on_the_gpu(tmp_path):
    path = random_rwkv(tmp_path / "model.pth", "4", dtype=torch.float32)
    torch.save(torch.load(path) | {"ln_out.bias": torch.full((64,), torch.nan)}, path)
    with load_model(path, **GPU) as model, pytest.raises(ModelError, match="not a number"):
        generate_reply(model, "ab").result()


def test_every_kernel_compiles_for_real_gpus(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.gpu_compiling"]
    run = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    sources = "".join(path.read_text() for path in (ROOT / "modules/kernels/gpu").glob("*.py"))
    assert set(run.stdout.split()) == set(re.findall(r"^ +(_\w+)\[.*\]\(", sources, re.MULTILINE))
