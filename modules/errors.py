"""Errors whose message is written for the user, and is shown without a traceback."""


class TokenloomError(Exception):
    """Something went wrong, and the message says why."""


class InputError(TokenloomError, ValueError):
    """A setting, prompt, name or file cannot be used as given."""


class ModelError(TokenloomError, RuntimeError):
    """A model could not be found, loaded or run."""


class UnsupportedError(ModelError):
    """A model's files are sound, but nothing here can run them."""


class UnavailableError(ModelError):
    """The server has no model at present."""


class ExtensionError(TokenloomError, RuntimeError):
    """An extension could not be loaded, or one of its hooks failed."""


class ContextError(InputError):
    """A prompt is too long for the context."""


class BusyError(TokenloomError):
    """The server has too much to do to take more."""


class FilterError(TokenloomError, RuntimeError):
    """A caller's filter failed."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch, cuBLAS and Triton each have their own words for it."""
    signs = ("out of memory", "allocate memory", "ALLOC_FAILED")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


def describe(error: BaseException) -> str:
    """One line for any exception. Libraries put the cause first and pages of advice after it."""
    if isinstance(error, TokenloomError):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
