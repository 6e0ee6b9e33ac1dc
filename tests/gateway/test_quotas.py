import contextlib
from types import SimpleNamespace

import pytest

from tests.rigs.exchange import request_for
from torchberry.api.errors import ErrorCode, RequestError
from torchberry.api.events import Accepted, Ended
from torchberry.gateway.generation import Generation
from torchberry.gateway.quotas import Limits, Quotas


@pytest.fixture
def clock():
    return SimpleNamespace(now=0.0)


@contextlib.contextmanager
def using(quotas, caller, tokens=0):
    generation = Generation("model", request_for(1, 1))
    with quotas.generating(caller, generation):
        generation.apply(Accepted(tokens))
        yield generation


def wait_of(quotas, caller):
    try:
        with using(quotas, caller):
            return 0
    except RequestError as problem:
        assert problem.failure.code == ErrorCode.RATE_LIMITED
        return problem.failure.details["retry_after_seconds"]


def test_running_generations_count_and_the_stated_wait_is_enough(clock):
    quotas = Quotas(Limits(tokens_per_minute=600), lambda: clock.now)
    with using(quotas, "ann", 900):
        assert (wait_of(quotas, "ann"), wait_of(quotas, "bob")) == (31, 0)
    clock.now = 30
    assert wait_of(quotas, "ann") == 1
    clock.now = 31
    assert wait_of(quotas, "ann") == 0


def test_a_greedy_caller_gets_its_rate_and_one_minutes_burst(clock):
    quotas, used = Quotas(Limits(tokens_per_minute=1000), lambda: clock.now), 0
    clock.now = 3600  # an idle hour saves nothing up
    while clock.now < 3600 + 600:
        clock.now += 0.5
        with contextlib.suppress(RequestError), using(quotas, "ann", 70):
            used += 70
    assert used == pytest.approx(11 * 1000, abs=80)


def test_a_generation_frees_its_place_when_it_ends_and_not_when_it_has_been_read():
    quotas = Quotas(Limits(max_generations=1))
    with using(quotas, "ann") as generation:
        assert (wait_of(quotas, "ann"), wait_of(quotas, "bob")) == (1, 0)
        generation.apply(Ended())
        assert wait_of(quotas, "ann") == 0


@pytest.mark.parametrize(("caller", "wait"), [("jwt:ann", 1), ("key:1", 0), ("", 0)])
def test_by_default_only_browsers_are_limited(caller, wait):
    quotas = Quotas(Limits())
    with contextlib.ExitStack() as stack:
        for _ in range(8):
            stack.enter_context(using(quotas, caller))
        assert wait_of(quotas, caller) == wait


def test_callers_who_owe_nothing_are_forgotten(clock):
    quotas = Quotas(Limits(tokens_per_minute=100), lambda: clock.now)
    for number in range(50):
        with using(quotas, f"visitor {number}", 1000 if number == 7 else 10):
            pass
    clock.now = 61
    assert wait_of(quotas, "visitor 7") > 0
    assert list(quotas._accounts) == ["visitor 7"]
