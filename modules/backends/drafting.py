"""Give a model its draft model."""

from modules.backends.contract import Backend
from modules.errors import ModelError
from modules.weights.tokenizers.contract import Tokenizer


def attach_draft(backend: Backend, tokenizer: Tokenizer, draft: Backend, draft_tokenizer: Tokenizer) -> None:
    """Let `draft` draft for `backend`, or raise if it cannot."""
    if not draft.speculates:
        raise ModelError(f"it cannot roll back rejected tokens where it runs ({draft.description}).")
    draft.become_draft()
    backend.draft_model, backend.self_draft = draft, None
    backend.draft_tokenizers = None if _share_vocabulary(tokenizer, draft_tokenizer) else (tokenizer, draft_tokenizer)


def _share_vocabulary(target: Tokenizer, draft: Tokenizer) -> bool:
    ordinary = (token for token in target.ids.tolist() if token not in target.specials)
    return draft.ids[-1] == target.ids[-1] and all(draft.piece(token) == target.piece(token) for token in ordinary)
