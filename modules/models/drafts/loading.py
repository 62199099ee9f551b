"""Load a model together with its draft model. One that the user did not name never keeps the model from loading."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from modules.backends.contract import Backend
from modules.backends.load_errors import DraftError
from modules.backends.loading import ModelFiles, add_draft, load_backend
from modules.core.load_options import LoadOptions
from modules.core.memory import give_back
from modules.weights.checkpoints.adapters import Adapter
from modules.weights.tokenizers.contract import Tokenizer

logger = logging.getLogger(__name__)


class Draft(NamedTuple):
    name: str
    files: ModelFiles
    is_default: bool = False
    may_run_code: bool = False


@dataclass
class DraftedLoad:
    """A load for the engine's thread. Afterwards `draft` is None unless it was attached."""

    files: ModelFiles
    draft: Draft | None
    options: LoadOptions
    adapters: Sequence[Adapter]

    def __call__(self) -> tuple[Backend, Tokenizer]:
        draft, self.draft = self.draft, None
        options = replace(self.options, draft_model=draft.name if draft else None)
        backend, tokenizer = load_backend(self.files, options, self.adapters)
        if not draft or (draft.is_default and not backend.speculates):
            return backend, tokenizer
        try:
            add_draft(backend, tokenizer, draft.files, replace(options, trust_remote_code=draft.may_run_code))
        except DraftError as error:
            if not draft.is_default:
                raise
            logger.warning("Going on without a draft model: %s", error)
        else:
            logger.info("Its draft model is %s. To run without one, pass --draft-model none.", draft.name)
            self.draft = draft
        if self.draft or self.files.kind == "gguf" or options.weights != "exact":
            return backend, tokenizer
        del backend  # it was loaded without its self-draft
        give_back()
        return self()
