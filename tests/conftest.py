import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
os.environ["GOMP_SPINCOUNT"] = "3000"  # as a load sets it, but the tests import torch first
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"
if worker := os.environ.get("PYTEST_XDIST_WORKER"):  # each has one core, and kernels of its own to write
    os.environ["OMP_NUM_THREADS"] = os.environ["LLAMA_ARG_THREADS"] = "1"
    os.environ["NUMBA_CACHE_DIR"] = str(Path(__file__).parents[1] / ".pytest_cache" / "kernels" / worker)


from modules.loader import load_model
from tests.servers import ServerProcess
from tests.small_models import SMOL, random_rwkv

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """For quantised weights, and empty stores in place of other programs'. The Hub's cache stays where it is."""
    from huggingface_hub import constants

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        for variable in ("OLLAMA_MODELS", "LMSTUDIO_HOME", "LLAMA_CACHE"):
            patch.setenv(variable, str(tmp_path_factory.mktemp("store")))
        yield


@pytest.fixture(scope="session")
def shared_data():
    path = Path(__file__).parents[2] / "shared" / "data"
    if not path.is_dir():
        pytest.skip("the reference checkpoints are not beside this checkout")
    return path


@pytest.fixture(scope="session")
def smol():
    with load_model(SMOL, cpu=True) as model:
        yield model


@pytest.fixture(scope="session")
def rwkv_file(tmp_path_factory):
    """An RWKV-7 with random weights and the World vocabulary."""
    return random_rwkv(tmp_path_factory.mktemp("models") / "rwkv7-world.pth", "7", vocabulary=65536)


@pytest.fixture(scope="session")
def rwkv(rwkv_file):
    with load_model(rwkv_file, cpu=True) as model:
        yield model


@pytest.fixture(params=["smol", "rwkv"])
def real_model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def smol_server(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("data"), "--chat", "--model", SMOL) as server:
        server.wait_until_up()
        server.wait_for("is ready")
        yield server
