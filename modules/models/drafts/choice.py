"""Choose a model's draft model from those on this machine, or name one to download. It makes no request."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Final

from modules.backends.gguf_runner import choose_runner
from modules.backends.loading import draft_options, is_offloaded
from modules.core.load_options import LoadOptions
from modules.core.memory import gpu_memory, main_memory, room_for_weights
from modules.errors import TokenloomError
from modules.models.drafts.known import KnownDraft, drafts_for
from modules.models.drafts.profile import Profile, read_profile
from modules.models.stores.entry import Entry
from modules.models.stores.hub_cache import cached_models
from modules.models.stores.registry import all_models
from modules.weights.checkpoints.local import is_gguf, model_folder
from modules.weights.checkpoints.sizes import footprint, size_on_disk
from modules.weights.download.hub import cache_folder

NO_DRAFT: Final = "none"
AUTOMATIC: Final = "auto"
_LARGEST_SHARE: Final = 0.15  # of the bytes that the target reads in a pass. A larger draft costs what it gains
_INT8_BYTES: Final = 8.5 / 8
_SPARE_BYTES: Final = 1e9  # for both KV caches
_UNREADABLE: Final = (OSError, ValueError, KeyError, TokenloomError)


class DraftChoice:
    """The draft models that would speed up the model at `path`. There are none if the options name or forbid one."""

    def __init__(self, path: Path, options: LoadOptions, after_switch: bool = False) -> None:
        """With `after_switch`, the memory of the model that is loaded now counts as free."""
        self._options, self._target, self._budget = options, Profile(), 0.0
        if options.draft_model or options.no_speculation or is_offloaded(options):
            return
        with suppress(*_UNREADABLE):  # the load says what is wrong with it
            if not _may_speculate(path, options):
                return
            self._target = read_profile(path)
            if self._target.has_mtp:
                return
            size = _size(path, options)
            left = room_for_weights(options.cpu) + (main_memory().ours if after_switch else 0) - size - _SPARE_BYTES
            self._budget = min(size * self._target.active_share * _LARGEST_SHARE, left)

    def best_here(self) -> Entry | None:
        return next(filter(None, map(self._find, drafts_for(self._target))), None)

    def to_download(self) -> str | None:
        """Return the Hub id of a draft model that is better than any on this machine."""
        options = self._options
        if gpu_memory() and not (options.cpu or options.tuned_gpu or options.weights != "exact"):
            return None  # the general path does not speculate there
        for draft in drafts_for(self._target):
            if self._find(draft):
                break
            if not draft.is_gated and draft.weight_count * _INT8_BYTES <= self._budget:
                return draft.repository
        return None

    def _find(self, draft: KnownDraft) -> Entry | None:
        """Return the best copy of a draft model. The stores are scanned only if its own repository is not cached."""
        if draft.weight_count / 2 > self._budget:  # too large even at 4 bits
            return None
        own = self._best_of(cached_models(cache_folder(), "hub", draft.repository), draft)
        return own or self._best_of(self._all_models, draft)

    def _best_of(self, entries: Iterable[Entry], draft: KnownDraft) -> Entry | None:
        """Prefer a chat model, then a coder for a coder, and then the one that is nearest to 8 bits."""

        def distance(copy: tuple[Entry, Profile, int]) -> tuple[bool, bool, float]:
            _, profile, size = copy
            off_8_bits = abs(size - draft.weight_count * _INT8_BYTES)
            return not profile.has_template, profile.is_coder != self._target.is_coder, off_8_bits

        best = min(self._copies(entries, draft), key=distance, default=None)
        return best[0] if best else None

    def _copies(self, entries: Iterable[Entry], draft: KnownDraft) -> Iterator[tuple[Entry, Profile, int]]:
        options = draft_options(self._options)
        for entry in entries:
            with suppress(*_UNREADABLE):
                if entry.problem or not draft.weight_count / 3 < size_on_disk(entry.path) < draft.weight_count * 6:
                    continue  # so that few headers are read
                profile, size = read_profile(entry.path), _size(entry.path, options)
                if draft.is_same(profile) and size <= self._budget and _may_speculate(entry.path, options):
                    yield entry, profile, size

    @cached_property
    def _all_models(self) -> list[Entry]:
        return all_models(model_folder(self._options.model_dir))


def _may_speculate(path: Path, options: LoadOptions) -> bool:
    """Whether a model may verify or draft tokens. Of any but a GGUF, that is known only once it has loaded."""
    return not is_gguf(path) or choose_runner(path, options).kind == "tuned"


def _size(path: Path, options: LoadOptions) -> int:
    return min(footprint(path, on_cpu=True).size(options.weights), size_on_disk(path))
