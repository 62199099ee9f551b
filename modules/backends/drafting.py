"""Give a model its draft model."""

from modules.backends.contract import Backend
from modules.errors import ModelError
from modules.weights.tokenizers.contract import Tokenizer


def attach_draft(backend: Backend, tokenizer: Tokenizer, draft: Backend, draft_tokenizer: Tokenizer) -> None:
    """Let `draft` draft for `backend`, or raise if it cannot."""
    ordinary = (token for token in tokenizer.ids.tolist() if token not in tokenizer.specials)
    is_same_size = draft_tokenizer.ids[-1] == tokenizer.ids[-1]
    if not is_same_size or any(draft_tokenizer.piece(token) != tokenizer.piece(token) for token in ordinary):
        raise ModelError("it has another vocabulary. Choose a small model of the same family.")
    if not draft.speculates:
        raise ModelError(f"it cannot roll back rejected tokens where it runs ({draft.description}).")
    backend.draft_model = draft
