"""The disk cache of RWKV states."""

import pytest

from modules.core.settings import Settings
from modules.loader import load_model
from tests.servers import workspace_for
from tests.small_models import random_rwkv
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
