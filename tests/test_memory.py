import platform
import subprocess
import sys

import pytest

from tests.servers import ROOT

ACROSS_A_HEAPS_END = """
import resource, threading
from modules.kernels.cpu.ops import CpuOps

def layers():
    held = [bytearray(100_000) for _ in range(620)]
    for layer in range(6):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        activations = [bytearray(1 << 20) for _ in range(10)]
        del activations
    print(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)

CpuOps()
threading.Thread(target=layers).start()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's allocator")
def test_a_layers_activations_reuse_the_memory_of_the_last_layers():
    page_faults = subprocess.check_output([sys.executable, "-c", ACROSS_A_HEAPS_END], cwd=ROOT)
    assert int(page_faults) < 100
