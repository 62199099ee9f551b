"""Rate-limit password guesses for each client address, with a leaky bucket."""

import ipaddress
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Final

FREE_FAILURES: Final = 5
SECONDS_PER_FAILURE: Final = 1
LONGEST_DELAY: Final = 5
MOST_ADDRESSES: Final = 4096

_LOOPBACK: Final = "loopback"


class Throttle:
    """Slows down guesses at a password.

    A right password waits as long as a wrong one would, or else a quick answer would tell a guesser which is right.

    Only failures fill a bucket. When it is full, a stranger's address is refused, while one that a user may share with
    the guesser is only delayed: this machine's, where tunnels end, and any that has logged in before.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._empty_at: OrderedDict[str, float] = OrderedDict()
        self._logged_in: OrderedDict[str, float] = OrderedDict()  # kept apart, so that failures cannot evict it

    def attempt(self, host: str, is_right: bool) -> float | None:
        """Count an attempt, and return the seconds to hold its answer back. None to refuse it, right or wrong."""
        address, now = _address(host), self._clock()
        allowance = FREE_FAILURES * SECONDS_PER_FAILURE
        backlog = max(self._empty_at.get(address, now) - now, 0)
        delay = max(backlog + SECONDS_PER_FAILURE - allowance, 0)
        if delay >= LONGEST_DELAY:
            if address != _LOOPBACK and address not in self._logged_in:
                return None
        elif not is_right:
            _remember(self._empty_at, address, now + backlog + SECONDS_PER_FAILURE)
        if is_right:
            _remember(self._logged_in, address, now)
        return min(delay, LONGEST_DELAY)


def _address(host: str) -> str:
    """Return one name for all the addresses that one client can choose among."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:  # a proxy may name anything
        return "unknown"
    if isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped:
        address = address.ipv4_mapped
    if address.is_loopback:
        return _LOOPBACK
    return str(address) if address.version == 4 else address.packed[:8].hex()


def _remember(table: OrderedDict[str, float], address: str, moment: float) -> None:
    table[address] = moment
    table.move_to_end(address)
    if len(table) > MOST_ADDRESSES:
        table.popitem(last=False)
