"""Ask a busy server again, after the time that it names or with exponential backoff."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Final, TypeVar

from modules.weights.download.progress import ProgressTracker

_BUSY: Final = (408, 429, 500, 502, 503, 504)
_BACKOFF_SECONDS: Final = (1, 2, 4, 8, 16)
_LONGEST_WAIT_SECONDS: Final = 600  # the Hub counts requests in windows of five minutes

_T = TypeVar("_T")


def retrying(request: Callable[[], _T], tracker: ProgressTracker) -> _T:
    from huggingface_hub.errors import HfHubHTTPError

    for backoff in _BACKOFF_SECONDS:
        try:
            return request()
        except HfHubHTTPError as error:
            asked = _retry_after(error.response.headers)
            seconds = backoff if asked is None else asked
            if error.response.status_code not in _BUSY or seconds > _LONGEST_WAIT_SECONDS:
                raise
        tracker.wait_to_retry(seconds)
    return request()


def refusal(status: int) -> str:
    """Return the words that follow a server's name in a message about this status."""
    return f"is busy (status {status}). Try again later." if status in _BUSY else f"refused it with status {status}."


def _retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the seconds to wait, from `Retry-After` as a number or a date, or from the Hub's `RateLimit`."""
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    if (value := headers.get("Retry-After", "")).isdecimal():
        return int(value)
    with suppress(ValueError):
        return parsedate_to_datetime(value).timestamp() - time.time()
    limit = parse_ratelimit_headers(headers)
    return limit.reset_in_seconds if limit and not limit.remaining else None
