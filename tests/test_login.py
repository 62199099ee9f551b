"""Wrong passwords and keys are slowed down, and right ones are not locked out."""

import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address
from types import SimpleNamespace

import httpx2
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from modules.api.guards import throttle
from modules.api.guards.throttle import FREE_FAILURES, LONGEST_DELAY, MOST_ADDRESSES, Throttle
from tests.scripted import scripted
from tests.servers import serving

# These name no machine, and are only ever passed as text.
STRANGER, USER = "192.0.2.1", "192.0.2.2"


def over_websocket(http, secret):
    url = str(http.base_url.copy_with(scheme="ws", path="/queue/join"))
    with pytest.raises(InvalidStatus):
        connect(url, additional_headers={"x-api-key": secret}, proxy=None)


GUESSES = {
    "bearer": lambda http, secret: http.get("/v1/models", headers={"Authorization": f"Bearer {secret}"}),
    "x-api-key": lambda http, secret: http.get("/v1/models", headers={"x-api-key": secret}),
    "basic": lambda http, secret: http.get("/v1/models", auth=("me", secret)),
    "form": lambda http, secret: http.post("/login", data={"username": "me", "password": secret}),
    "websocket": over_websocket,
}


@pytest.fixture
def http(tmp_path):
    with (
        scripted() as model,
        serving(model, tmp_path, tab=None, key="secret", logins=[("me", "secret")]) as server,
        httpx2.Client(base_url=server.url, timeout=30) as client,
    ):
        yield client


@pytest.fixture
def clock():
    return SimpleNamespace(now=0.0)


@pytest.fixture
def limiter(clock):
    return Throttle(lambda: clock.now)


@pytest.mark.parametrize("way", GUESSES)
def test_every_way_of_guessing_is_slowed_down(http, way):
    start = time.monotonic()
    for number in range(FREE_FAILURES + 1):
        GUESSES[way](http, f"guess {number}")
    assert time.monotonic() - start >= throttle.SECONDS_PER_FAILURE


def test_a_flood_from_the_same_machine_locks_nobody_out(http):
    with ThreadPoolExecutor(30) as pool:
        wrong = [pool.submit(GUESSES["bearer"], http, f"guess {number}") for number in range(30)]
        wrong[FREE_FAILURES].result()
        assert GUESSES["basic"](http, "secret").status_code == 200
        assert {each.result().status_code for each in wrong} == {401}


def test_behind_a_proxy_a_guesser_is_refused_while_others_and_sessions_go_on(http, monkeypatch):
    def status(address, secret=None, path="/v1/models"):
        return http.get(path, headers={"X-Forwarded-For": address, "x-api-key": secret or ""}).status_code

    monkeypatch.setattr(throttle, "SECONDS_PER_FAILURE", 3600)
    assert [status(STRANGER) for _ in range(20)] == [401] * 20  # no password is no guess
    assert [status(STRANGER, "wrong") for _ in range(FREE_FAILURES + 1)] == [401] * FREE_FAILURES + [429]
    assert [status(STRANGER, "secret"), status(STRANGER, path="/health"), status(USER, "secret")] == [429, 200, 200]
    GUESSES["form"](http, "secret")
    assert status(STRANGER) == 200


def test_parallel_guesses_get_one_answer_a_second_and_a_right_one_looks_no_different(limiter, clock):
    answered = 0
    for tick in range(6000):
        clock.now = tick / 100
        answered += limiter.attempt(STRANGER, False) is not None
    assert 60 <= answered <= 60 + FREE_FAILURES + LONGEST_DELAY
    assert limiter.attempt(USER, True) == 0
    clock.now += 2
    assert limiter.attempt(STRANGER, True) == limiter.attempt(STRANGER, False) > 0
    clock.now += FREE_FAILURES + LONGEST_DELAY
    assert limiter.attempt(STRANGER, False) == 0


def test_an_address_that_has_logged_in_is_only_delayed(limiter):
    assert [limiter.attempt(USER, True) for _ in range(100)] == [0] * 100
    for _ in range(1000):
        limiter.attempt(USER, False)
    assert limiter.attempt(USER, True) == LONGEST_DELAY


@pytest.mark.parametrize("spelling", ["2001:db8::{:x}", "host {}", STRANGER])
def test_addresses_that_one_client_can_choose_count_as_one(limiter, spelling):
    delays = [limiter.attempt(spelling.format(number), False) for number in range(20)]
    assert delays[-1] is None
    assert (limiter.attempt(f"::ffff:{STRANGER}", False) is None) == (spelling == STRANGER)


def test_many_addresses_take_bounded_memory_and_evict_no_user(limiter):
    limiter.attempt(USER, True)
    tracemalloc.start()
    try:
        for number in range(8 * MOST_ADDRESSES):
            limiter.attempt(str(ip_address("2001:db8::") + (number << 64)), False)
        assert tracemalloc.get_traced_memory()[0] < 400 * MOST_ADDRESSES
    finally:
        tracemalloc.stop()
    assert None not in [limiter.attempt(USER, False) for _ in range(20)]
