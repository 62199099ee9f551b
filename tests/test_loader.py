import json
import os
import subprocess
import sys
from fractions import Fraction

import pytest
import torch
from safetensors.torch import load_file, save_file

from modules.errors import InputError, ModelError
from modules.loader import load_model
from modules.text_generation import generate_reply
from tests.mock_hub import hub_serving
from tests.servers import ROOT
from tests.small_models import random_rwkv, random_transformer


def refusal(name, **options):
    with pytest.raises(ModelError) as caught:
        load_model(name, cpu=True, **options)
    message = str(caught.value)
    assert message.startswith(f"Cannot load {name}: ")
    assert "\n" not in message
    return message


def test_models_are_found_by_name_under_the_model_folder(tmp_path):
    random_transformer(tmp_path / "llama")
    random_rwkv(tmp_path / "goose.pth", "7")
    (tmp_path / "alone").mkdir()
    random_rwkv(tmp_path / "alone" / "any name.pth", "7")
    for name, kind in [("llama", "Llama"), ("goose", "RWKV"), ("goose.pth", "RWKV"), ("alone", "RWKV")]:
        with load_model(name, model_dir=tmp_path, cpu=True) as model:
            assert kind in model.description


def test_ctx_size_limits_the_context(tmp_path):
    with (
        load_model(random_transformer(tmp_path), ctx_size=20, cpu=True) as model,
        pytest.raises(InputError, match="20"),
    ):
        generate_reply(model, "x" * 30)


def test_a_missing_or_unsuitable_path_is_named(tmp_path):
    assert "no such file" in refusal(tmp_path / "absent")
    assert "no such file" in refusal("absent.pth")
    assert "needs config.json" in refusal(tmp_path)
    (tmp_path / "model.onnx").touch()
    assert "must be an RWKV checkpoint" in refusal(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda weights: weights | {"blocks.0.qkv.k1": torch.ones(1)}, "does not use, such as blocks.0.qkv.k1"),
        (lambda weights: weights | {"_strategy": "cpu fp32"}, "original file"),
        (lambda weights: weights | {"note": Fraction(1, 3)}, "could run code"),
        (lambda weights: weights | {"emb.weight": torch.ones(1000, 64)}, "1000 tokens"),
        (lambda weights: {k: v for k, v in weights.items() if k != "blocks.1.att.w1"}, "such as blocks.1.att.w1"),
        (lambda weights: {"layer.weight": torch.ones(1)}, "not an RWKV model"),
        (lambda weights: [1], "named weights"),
    ],
)
def test_a_wrong_rwkv_checkpoint_is_refused_with_the_cause(change, cause, tmp_path):
    torch.save(change(torch.load(random_rwkv(tmp_path / "good.pth", "7"))), tmp_path / "bad.pth")
    assert cause in refusal(tmp_path / "bad.pth")


@pytest.mark.parametrize("kept", [0, 5000])
def test_a_cut_off_checkpoint_is_called_damaged(kept, tmp_path):
    for path in (random_rwkv(tmp_path / "model.pth", "7"), random_transformer(tmp_path / "m") / "model.safetensors"):
        path.write_bytes(path.read_bytes()[:kept])
    assert "damaged or incomplete" in refusal(tmp_path / "model.pth")
    assert "damaged or incomplete" in refusal(tmp_path / "m")


def test_missing_weights_are_not_made_up(tmp_path):
    path = random_transformer(tmp_path) / "model.safetensors"
    save_file({name: w.clone() for name, w in load_file(path).items() if "1.mlp.up" not in name}, path)
    assert "such as model.layers.1.mlp.up_proj.weight" in refusal(tmp_path)
    assert "such as model.layers.1.mlp.up_proj.weight" in refusal(tmp_path, general_path=True)


def test_a_missing_tokenizer_is_not_made_up(tmp_path):
    for path in random_transformer(tmp_path, "gpt2").glob("tokenizer*"):
        path.unlink()
    assert "tokenizer" in refusal(tmp_path)


def test_a_pickled_object_in_transformers_weights_is_refused(tmp_path):
    path = random_transformer(tmp_path) / "model.safetensors"
    torch.save(load_file(path) | {"note": Fraction(1, 3)}, tmp_path / "pytorch_model.bin")
    path.unlink()
    assert "could run code" in refusal(tmp_path)


def test_a_models_own_code_runs_only_when_allowed(tmp_path):
    folder, marker = random_transformer(tmp_path / "model"), tmp_path / "ran"
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(f"open({str(marker)!r}, 'w').close()")
    assert "--trust-remote-code" in refusal(folder)
    assert not marker.exists()


def test_downloads_take_only_what_is_needed_report_progress_and_happen_once(tmp_path):
    folder = random_transformer(tmp_path / "hub" / "model")
    (folder / "pytorch_model.bin").write_bytes(b"the same weights again")
    random_rwkv(folder / "goose.pth", "7")
    code = """
import sys
from modules.loader import load_model
for name in sys.argv[1:]:
    try:
        print(load_model(name, cpu=True, report=lambda progress: print(repr(progress))).description)
    except RuntimeError as error:
        print(error)
"""
    with hub_serving(folder.parent) as hub:
        url, asked = hub.url, hub.asked

        def load(*names):
            environment = os.environ | {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path / "cache")}
            return subprocess.check_output([sys.executable, "-c", code, *names], env=environment, cwd=ROOT, text=True)

        first = load("us/model", "us/model/goose.pth", "us/absent")
        size = sum(path.stat().st_size for path in folder.iterdir() if path.suffix in (".json", ".safetensors"))
        assert f"stage='downloading', done={size}, total={size}" in first
        assert "tuned Llama" in first
        assert "RWKV-7" in first
        assert "the Hub has no public model us/absent" in first
        assert not any("pytorch_model" in path or "agent" in path for path in asked)
        asked.clear()
        assert "Cannot" not in load("us/model", "us/model/goose.pth")
        assert asked == []
