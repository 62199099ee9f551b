"""Why a model did not load, in words that say what to do."""

from collections.abc import Iterator
from contextlib import contextmanager
from pickle import UnpicklingError
from typing import Final

from safetensors import SafetensorError

from modules.errors import ModelError, describe, is_out_of_memory

NEEDS_CODE: Final = "it needs to run Python code of its own. If you trust its authors, pass --trust-remote-code."


class DraftError(ModelError):
    """The draft model cannot be used, though the target model might load without it."""


@contextmanager
def draft_errors(name: str | None) -> Iterator[None]:
    """Turn any failure into a DraftError that names the draft model."""
    try:
        yield
    except Exception as error:
        raise DraftError(f"its draft model {name} cannot be used: {explain_failure(error)}") from error


def explain_failure(error: Exception) -> str:
    if is_out_of_memory(error):
        return (
            "there is not enough memory. Close other programs, lower --cache-size, use --weights int8 or int4, "
            "or spread the model with --gpu-memory or --cpu-memory."
        )
    if isinstance(error, UnpicklingError):
        return "it is not a plain file of tensors, and anything else in it could run code."
    if isinstance(error, SafetensorError | EOFError) or "PytorchStreamReader" in str(error):
        return "a file of weights is damaged or incomplete. Download it again."
    if "trust_remote_code" in str(error):
        return NEEDS_CODE
    return describe(error)
