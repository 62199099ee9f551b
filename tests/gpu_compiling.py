"""Compile each kernel that models of real shapes launch, for GPUs that are not here: python -m tests.gpu_compiling

The interpreter accepts code that the compiler refuses, and knows no limit on shared memory.
"""

import numpy as np
import torch
import triton
from gguf import GGMLQuantizationType
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from modules.kernels.formats.blocks import Blocks
from modules.kernels.formats.int4 import INT4
from modules.kernels.formats.int8 import INT8
from modules.kernels.gpu.matmul import Choices, multiply
from modules.kernels.gpu.ops import GpuOps
from modules.kernels.gpu.transfers import Staging
from modules.kernels.layer_options import AttentionOptions, DeltaRule, Glu
from modules.kernels.plans import RecurrentSlice, RoPE, SequenceSlice, plan_attention, plan_recurrence, plan_rotations
from modules.kernels.sampling_params import DeviceSamplingParams

SHARED_BYTES = 99 * 1024  # of the GeForce cards, which have the least


class AbsentGpu:
    capability = 86

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0


def launch_all(dtype):
    ops = GpuOps(torch.device("cpu"), dtype)

    def rows(*shape):
        return torch.zeros(shape, dtype=dtype)

    def uploaded(plan):
        return type(plan)(*Staging(plan, ops.device).tensors)

    ops.rms_norm(rows(1, 4096), torch.ones(4096), 1e-5)
    ops.layer_norm(rows(1, 2560), torch.ones(2, 2560), 1e-5)
    for activation in (Glu("silu"), Glu("gelu"), Glu("clamped", 1.7, 7.0)):
        ops.glu(rows(1, 2 * 14336), activation)
    extras = {"qk_norms": torch.ones(1024), "normalises_values": True, "softcap": 50.0, "sinks": torch.ones(32)}
    for tokens, size, cache_type, more in [(1, 128, dtype, {}), (600, 128, torch.int8, extras), (9, 512, dtype, {})]:
        slices, own = [SequenceSlice(0, tokens, [range(10)])], GpuOps(ops.device, dtype, cache_type)
        rotations, options = (
            plan_rotations(slices, RoPE(np.ones(64, np.float32))),
            AttentionOptions(size, 0.1, 0, **more),
        )
        plan = uploaded(plan_attention(slices, 0, 64, 64))
        own.attend(rows(tokens, 48 * size), options, uploaded(rotations), own.kv_pool(2, 1, 8, size), plan)
    exact, mxfp4 = ops.matrix([rows(64, 4096)]), Blocks(GGMLQuantizationType.MXFP4, np.zeros((64, 17 * 128), np.uint8))
    for tokens in (1, 20, 50, 300):
        multiply(rows(tokens, 4096), exact.weights, rows(tokens, 32), choices=Choices.of(torch.zeros(tokens).long()))
    if dtype == torch.float32:
        return
    for matrix in [ops.matrix([mxfp4]), *(ops.quantise([rows(64, 4096)], format) for format in (INT8, INT4))]:
        for tokens in (1, 4, 100):
            ops.linear(rows(tokens, 4096), matrix, onto=rows(tokens, 64) if tokens == 4 else None)
    plan, states = uploaded(plan_recurrence([RecurrentSlice(0, 1, {1: 1})])), ops.state_pool(2, 1, 1 << 20)
    qkv = ops.short_conv(rows(1, 12352), torch.ones(4, 8192), True, states, 0, plan)
    rule = DeltaRule(16, 128, 128, False, torch.ones(2, 32), torch.ones(128), 1e-6)
    ops.delta_rule(qkv, rows(1, 12352), rule, states, 0, plan)
    ops.token_shift(rows(1, 2560), torch.ones(6, 2560), states, 0, 0, plan)
    for kinds, heads in [(3, 0), (5, 40), (6, 40)]:
        ops.wkv((rows(1, 2560),) * kinds, torch.ones(5, 2560), heads, states, 0, plan)
    none = np.empty(0, np.int64)
    ops.sample(rows(1, 128256), [DeviceSamplingParams(none, 1, none, none, noise_key=0)])


def compile_only(function, grid):
    def launch(*arguments, **options):
        kernel = function.warmup(*arguments, grid=grid, **options)
        assert kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_BYTES, (kernel.name, kernel.metadata.shared)
        print(kernel.name)

    return launch


if __name__ == "__main__":
    triton.runtime.driver.set_active(gpu := AbsentGpu())
    JITFunction.__getitem__ = compile_only
    for gpu.capability, dtype in [(86, torch.float32), (86, torch.float16), (90, torch.bfloat16)]:
        launch_all(dtype)
