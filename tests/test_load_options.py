"""Load options through each door: Python, the command line, the page and the data folder."""

import logging
import re
from contextlib import closing
from pathlib import Path

import pytest

from modules.app import flags
from modules.core.load_options import OPTIONS, LoadOptions, load_options
from modules.errors import InputError, ModelError
from modules.loader import load_model
from modules.model_manager.catalogue import Catalogue
from modules.model_manager.launcher import Launcher
from modules.model_manager.options import MODEL_OPTIONS, parse_model_options
from modules.settings_reference import load_options_reference
from modules.storage.database import open_store
from modules.ui.models.form import option_fields
from tests.mock_hub import hub  # noqa: F401
from tests.servers import ROOT
from tests.small_models import random_adapter, random_rwkv, random_transformer

# Every flag that has been documented, with the keyword that means the same and the value that both give.
DOCUMENTED = [
    ("--cpu", "cpu", True, True),
    ("--threads 3", "threads", 3, 3),
    ("--ctx-size 0", "ctx_size", 0, 0),
    ("--cache-size 0.5", "cache_size", 0.5, 0.5),
    ("--cache-type float16", "cache_type", "float16", "float16"),
    ("--weights int4", "weights", "int4", "int4"),
    ("--load-in-8bit", "weights", "int8", "int8"),
    ("--load-in-4bit", "weights", "int4", "int4"),
    ("--draft-model small", "draft_model", Path("small"), "small"),
    ("--lora a b --lora a", "lora", ["a", Path("b")], ("a", "b")),
    ("--lora a", "lora", Path("a"), ("a",)),
    ("--lora", "lora", [], ()),
    ("--no-speculation", "no_speculation", True, True),
    ("--general-path", "general_path", True, True),
    ("--tuned-gpu", "tuned_gpu", True, True),
    ("--auto-devices", "auto_devices", True, True),
    ("--disk", "auto_devices", True, True),
    ("--gpu-memory 1 --gpu-memory 10 3500MiB", "gpu_memory", ["10", "3500MiB"], ("10", "3500MiB")),
    ("--gpu-memory 10", "gpu_memory", "10", ("10",)),
    ("--cpu-memory 2GB", "cpu_memory", "2GB", "2GB"),
    ("--rwkv-strategy cpu", "rwkv_strategy", "cpu", "cpu"),
    ("--rwkv-state ~/state.pth", "rwkv_state", "~/state.pth", Path.home() / "state.pth"),
    ("--state-cache-size 0", "state_cache_size", 0, 0),
    ("--trust-remote-code", "trust_remote_code", True, True),
    ("--loader llama.cpp", "loader", "llama.cpp", "llama.cpp"),
    ("--gpu-layers -1", "gpu_layers", -1, -1),
    ("--extra-flags=--mlock", "extra_flags", "--mlock", "--mlock"),
    ("--remote-key 123", "remote_key", "123", "123"),
    ("--remote-model none", "remote_model", "none", "none"),
    ("--model-dir here", "model_dir", "here", Path("here").absolute()),
    ("--lora-dir here", "lora_dir", Path("here"), Path("here").absolute()),
]
MISTAKES = [
    ("cpu", "maybe", "cpu must be true or false, not 'maybe'."),
    ("threads", -1, "threads must be a whole number of at least 0, not -1."),
    ("threads", 1.5, "threads must be a whole number of at least 0, not 1.5."),
    ("ctx_size", True, "ctx_size must be a whole number of at least 0, not True."),
    ("cache_size", float("nan"), "cache_size must be a number of at least 0, not nan."),
    ("state_cache_size", "inf", "state_cache_size must be a number of at least 0, not 'inf'."),
    ("cache_type", "int4", "cache_type must be one of: float32, float16, int8, not 'int4'."),
    ("lora", [None], "lora must be a list, not [None]."),
    ("gpu_memory", [8, "lots"], "gpu_memory: 'lots' is not an amount of memory, such as 10 (GiB) or 3500MiB."),
    ("model_dir", "~nobody-here/x", "model_dir: the home folder in ~nobody-here/x cannot be found."),
    ("remote_key", ["secret"], "remote_key must be text, not list."),
    ("ctx_sise", 8, "ctx_sise is not a load option. Did you mean ctx_size?"),
    ("n_gpu_layers", None, "n_gpu_layers is not a load option. Did you mean gpu_layers?"),
]


@pytest.mark.parametrize(("words", "keyword", "given", "expected"), DOCUMENTED, ids=[row[0] for row in DOCUMENTED])
def test_a_flag_and_its_keyword_set_the_same_option_and_no_other(words, keyword, given, expected):
    for parser in (flags.parser(), flags.bench_parser()):
        from_flags = load_options(parser.parse_args(words.split()))
        assert from_flags.keys() == {keyword}
        assert LoadOptions.parse(from_flags) == LoadOptions.parse({keyword: given})
    assert getattr(LoadOptions.parse({keyword: given}), keyword) == expected


def test_text_is_read_as_the_options_type_and_none_is_the_default():
    given = {"cpu": "false", "trust_remote_code": "False", "tuned_gpu": "yes", "threads": "2", "gpu_memory": 10}
    assert LoadOptions.parse(given) == LoadOptions(tuned_gpu=True, threads=2, gpu_memory=(10,))
    for empty in (None, ""):
        assert LoadOptions.parse(dict.fromkeys(OPTIONS, empty)) == LoadOptions()


@pytest.mark.parametrize(("name", "value", "message"), MISTAKES)
def test_a_wrong_keyword_is_named_before_anything_is_fetched(hub, name, value, message):  # noqa: F811
    with pytest.raises(InputError) as caught:
        load_model("us/model", **{name: value})
    assert (str(caught.value), hub.asked) == (message, [])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--cache-size -1", "--cache-size: its value must be a number of at least 0, not '-1'."),
        ("--weights int3", "--weights: its value must be one of: exact, int8, int5, int4, not 'int3'."),
        ("--gpu-memory 8 lots", "--gpu-memory: 'lots' is not an amount of memory"),
        ("--ctx_size=8", "--ctx_size=8. Did you mean --ctx-size?"),
        ("--listen-prot 8", "--listen-prot 8. Did you mean --listen-port?"),
    ],
)
def test_a_wrong_flag_is_named_on_the_command_line_and_in_the_file(words, message, tmp_path, capsys):
    for saved, typed in (("", words), (words, "")):
        (tmp_path / "CMD_FLAGS.txt").write_text(saved)
        with pytest.raises(SystemExit):
            flags.parse(["--user-data-dir", str(tmp_path), *typed.split()])
        assert message in capsys.readouterr().err


def test_an_option_that_a_kind_of_model_refuses_is_named_before_the_download(hub):  # noqa: F811
    for name, option in [
        ("us/files/m.gguf", {"lora": "a"}),
        ("us/files/m.pth", {"lora": "a"}),
        ("us/model", {"rwkv_state": "state.pth"}),
        (f"{hub.url}/v1", {"cache_type": "float16"}),
    ]:
        with pytest.raises(ModelError, match=f"{OPTIONS[next(iter(option))].flag} does not apply to"):
            load_model(name, **option)
    assert hub.asked == []


def test_the_page_sets_only_options_that_run_no_code_and_its_errors_name_the_field():
    assert parse_model_options({"ctx_size": " 8", "draft_model": " ", "general_path": "false"}) == {
        "ctx_size": 8,
        "draft_model": None,
        "general_path": False,
    }
    with pytest.raises(InputError, match="“Context, in tokens” must be a whole number"):
        parse_model_options({"ctx_size": "-1"}, with_labels=True)
    for name in ("trust_remote_code", "extra_flags", "model_dir"):
        with pytest.raises(InputError, match=f"{name} can be set only on the command line"):
            parse_model_options({name: "1"})
    with pytest.raises(InputError, match="must be an object"):
        parse_model_options(["weights"])


def test_the_form_has_a_field_for_each_option_of_a_model():
    assert sorted(re.findall(r'data-option="(\w+)"', option_fields())) == sorted(MODEL_OPTIONS)


def launcher_remembering(store, folder, models):
    store.prefer("models", {str(path): options for path, options in models.items()})
    return Launcher(store, Catalogue(folder, folder), flags={"cpu": True})


def test_options_as_the_first_release_stored_them_still_apply(tmp_path, caplog):
    model, draft = random_transformer(tmp_path / "model"), random_transformer(tmp_path / "draft")
    random_adapter(tmp_path / "tone", model, target_modules=["q_proj"])
    common = {"weights": "exact", "ctx_size": None, "draft_model": None, "no_speculation": False, "general_path": False}
    chosen = {"weights": "int8", "ctx_size": 40, "draft_model": str(draft), "cache_type": None, "lora": ["tone"]}
    stored = {
        model: common | chosen,
        draft: {},
        tmp_path / "r.pth": common | {"rwkv_strategy": "cpu fp32", "ctx_size": 0},
        tmp_path / "g.gguf": {"ctx_size": 10**30, "gpu_layers": -1},
        "http://127.0.0.1:1/v1": {"ctx_size": None, "remote_model": "two"},
    }
    with closing(open_store(tmp_path)) as store:
        launcher = launcher_remembering(store, tmp_path, stored)
        with launcher.load("model", lambda _: None) as loaded:
            assert (loaded.context_size, loaded.lora) == (40, ("tone",))
            assert re.search("int8 weights.*with draft as its draft", loaded.description)
        assert store.preference("models") == {str(name): options for name, options in stored.items()}
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_stored_option_that_is_invalid_or_runs_code_is_ignored_and_the_rest_apply(tmp_path, caplog):
    stored = {random_rwkv(tmp_path / "m.pth", "7"): {"trust_remote_code": True, "weights": "int3", "ctx_size": 9}}
    with closing(open_store(tmp_path)) as store:
        options = launcher_remembering(store, tmp_path, stored).options("m")
    assert (options.trust_remote_code, options.weights, options.ctx_size) == (False, "exact", 9)
    assert "trust_remote_code" in caplog.text and "int3" in caplog.text


def test_the_load_options_reference_is_current():
    assert (ROOT / "docs" / "load-options.md").read_text(encoding="utf-8") == load_options_reference()
