"""The disk cache of states and of KV blocks."""

import threading

import pytest

from modules.core.settings import Settings
from modules.engine import disk_cache
from modules.engine.disk_cache import clear_states
from modules.kernels.checksums import with_checksum
from modules.loader import load_model
from tests.families import random_model
from tests.servers import workspace_for
from tests.small_models import random_adapter, random_rwkv, random_transformer
from tests.test_engine import ids, tokens, write


def reply_to(path, prompt, keep=True, **options):
    """Each is a new start."""
    with load_model(path, cpu=True, state_dir=path.parent / "states", **options) as model:
        if keep:
            model.keep_on_disk(prompt)
        return write(model, prompt)


@pytest.mark.parametrize("version", ["7", "5.2"])
def test_a_text_goes_on_after_a_restart_as_if_it_were_prefilled_again(version, tmp_path):
    path, prompt = random_rwkv(tmp_path / "model.pth", version), tokens(300)
    following = prompt + ids(reply_to(path, prompt)) + tokens(9)
    assert reply_to(path, prompt).cached_tokens == 299
    resumed, cold = reply_to(path, following), reply_to(path, following, state_cache_size=0)
    assert (resumed.cached_tokens, cold.cached_tokens) == (304, 0)
    assert ids(resumed) == ids(cold)
    assert reply_to(path, [200, *following[1:]]).cached_tokens == 0


def test_only_what_was_asked_for_is_kept_and_only_for_that_model(tmp_path):
    path, prompt = random_rwkv(tmp_path / "model.pth", "7"), tokens(300)
    reply_to(path, prompt, keep=False)
    assert not (tmp_path / "states").exists()
    reply_to(path, prompt)
    assert reply_to(path, prompt, keep=False, weights="int8").cached_tokens == 0
    assert reply_to(random_rwkv(path, "7", spread=0.1), prompt).cached_tokens == 0


def test_states_keep_to_their_budget_and_a_damaged_one_is_prefilled_again(tmp_path):
    path, folder, prompt = random_rwkv(tmp_path / "model.pth", "7"), tmp_path / "states", tokens(300)
    for _ in range(4):
        prompt += ids(reply_to(path, prompt)) + tokens(5)
    files = list(folder.iterdir())
    assert len(files) == 6
    expected, size = ids(reply_to(path, prompt, keep=False)), files[0].stat().st_size
    for file in files:
        file.write_bytes(file.read_bytes()[:-9])
    assert ids(reply_to(path, prompt)) == expected
    reply_to(path, tokens(300, 1), state_cache_size=2.5 * size / 1e9)
    assert len(list(folder.iterdir())) == 2
    assert reply_to(path, tokens(300, 1)).cached_tokens == 299


def test_a_chat_resumes_after_a_restart(rwkv_file, tmp_path):
    settings, chat, replies = Settings(temperature=0, max_new_tokens=8), None, []
    for text in ("A long question. " * 90, "And then?"):
        model = load_model(rwkv_file, cpu=True, state_dir=tmp_path / "states")
        with model, workspace_for(model, tmp_path) as workspace:
            chat = chat or workspace.chats.create("Assistant")
            (writing := workspace.chats.send(chat, text, "", settings)).join()
            replies.append(writing.reply)
    assert replies[1].cached_tokens >= replies[0].prompt_tokens - 1 > 300


def saved(path):
    return {file.name: file.stat().st_ino for file in (path.parent / "states").iterdir()}


@pytest.mark.parametrize("family", ["smollm3", "gemma4_text", "qwen3_5_text", "lfm3"])
@pytest.mark.parametrize("options", [{}, {"cache_type": "int8"}], ids=["float32", "int8"])
def test_a_transformer_goes_on_after_a_restart_and_writes_only_new_blocks(family, options, tmp_path):
    path, prompt, options = random_model(tmp_path / "model", family), tokens(300), options | {"no_speculation": True}
    first = reply_to(path, prompt, **options)
    before, following = saved(path), prompt + ids(first) + tokens(90, 1)
    again = reply_to(path, prompt, keep=False, **options)
    assert (again.cached_tokens, again.logprobs) == (299, first.logprobs)
    resumed, cold = reply_to(path, following, **options), reply_to(path, following, state_cache_size=0, **options)
    assert (resumed.cached_tokens, resumed.logprobs) == (304, cold.logprobs)
    whole_blocks = {(name, inode) for name, inode in before.items() if name.startswith(("64-", "128-"))}
    assert whole_blocks and whole_blocks < saved(path).items()
    clear_states(tmp_path / "states")
    assert not saved(path)


def test_blocks_are_kept_apart_by_cache_type_config_and_adapter(tmp_path):
    path, prompt = random_transformer(tmp_path / "model"), tokens(300)
    random_adapter(tmp_path / "lora", path)
    reply_to(path, prompt)
    hits = (
        reply_to(path, prompt, False, **own) for own in ({}, {"cache_type": "float16"}, {"lora": tmp_path / "lora"})
    )
    assert [reply.cached_tokens for reply in hits] == [299, 0, 0]
    (path / "config.json").write_text((path / "config.json").read_text().replace("10000.0", "500.0"))
    assert reply_to(path, prompt).cached_tokens == 0


def test_other_prompts_are_kept_only_under_the_option(tmp_path):
    path, prompt = random_transformer(tmp_path / "model"), tokens(300)
    reply_to(path, prompt, keep=False)
    assert not (tmp_path / "states").exists()
    reply_to(path, prompt, keep=False, keep_api_prompts=True)
    assert reply_to(path, prompt, keep=False).cached_tokens == 299


@pytest.mark.parametrize("cache_type", ["float32", "int8"])
def test_a_saved_block_holds_nothing_of_the_text_that_had_it_before(cache_type, tmp_path):
    path, contents = random_transformer(tmp_path / "model"), []
    for seed in (1, 2):
        folder = tmp_path / str(seed)
        with load_model(path, cpu=True, state_dir=folder, cache_type=cache_type, no_speculation=True) as model:
            write(model, tokens(256) + tokens(64, seed))
            model.keep_on_disk(tokens(256) + tokens(9))
            write(model, tokens(256) + tokens(9))
        contents.append({file.name: file.read_bytes() for file in folder.iterdir()})
    assert contents[0] == contents[1] != {}


def test_a_chat_beyond_the_budget_keeps_its_beginning_and_a_damaged_block_is_not_used(tmp_path):
    path, prompt = random_transformer(tmp_path / "model"), tokens(900)
    expected = ids(reply_to(path, prompt, state_cache_size=6.5 * 65536 / 1e9))
    assert 256 <= reply_to(path, prompt, keep=False).cached_tokens < 832
    [block] = (tmp_path / "states").glob("128-*")
    block.write_bytes(block.read_bytes()[:999] + b"x" + block.read_bytes()[1000:])
    reply = reply_to(path, prompt)
    assert (reply.cached_tokens, ids(reply)) == (0, expected)
    assert reply_to(path, prompt).cached_tokens == 899


def test_a_slow_disk_holds_up_no_reply(tmp_path, monkeypatch):
    gate, path = threading.Event(), random_transformer(tmp_path / "model")
    monkeypatch.setattr(disk_cache, "with_checksum", lambda data: gate.wait(30) and with_checksum(data))
    with load_model(path, cpu=True, state_dir=tmp_path / "states", keep_api_prompts=True) as model:
        first = write(model, tokens(300))
        for seed in range(20):  # more than the prefix cache holds, so that its blocks would be used again
            write(model, tokens(70, seed + 1))
        assert not list((tmp_path / "states").glob("*.kv0"))
        gate.set()
    assert (reply := reply_to(path, tokens(300))).cached_tokens == 299 and reply.logprobs == first.logprobs
