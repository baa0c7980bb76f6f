import asyncio

import pytest

from orchestrator.runtime.retries import Backoff, retry


@pytest.fixture
def longest_pauses(monkeypatch):
    monkeypatch.setattr("random.uniform", lambda low, high: high)


def test_pauses_double_up_to_their_cap_until_the_retries_are_used_up(longest_pauses):
    backoff = Backoff(4, first_delay_s=1, max_delay_s=5)
    assert [backoff.next_pause() for _ in range(5)] == [1, 2, 4, 5, None]


def test_a_servers_wait_is_added_unless_it_exceeds_the_budget(longest_pauses):
    backoff = Backoff(9, first_delay_s=1, max_sleep_s=10)
    assert [backoff.next_pause(wait_s) for wait_s in (4, 6, 4)] == [5, None, 5]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("errors", "expected", "attempts"),
    [
        ([KeyError(1), KeyError(2)], "done", 3),
        ([KeyError(1), KeyError(2), KeyError(3)], "KeyError(3)", 3),
        ([OSError(1)], "OSError(1)", 1),
    ],
)
def test_only_the_named_error_is_retried_and_the_last_is_raised(
    is_async, errors, expected, attempts
):
    made, pauses = [], iter([0, 0.001])

    async def attempt():
        made.append(None)
        if len(made) <= len(errors):
            raise errors[len(made) - 1]
        return "done"

    def pause_after(error):
        return asyncio.sleep(0, next(pauses, None)) if is_async else next(pauses, None)

    try:
        result = asyncio.run(retry(attempt, KeyError, pause_after))
    except Exception as error:
        result = repr(error)
    assert (result, len(made)) == (expected, attempts)
