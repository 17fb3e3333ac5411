from itertools import count

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lakectl.ingest.generation.forecast import Forecast
from lakectl.lake.arrays.writer import Response


@pytest.mark.parametrize(("n_replies", "limit", "spread"), [(200, 192, 0.1), (200, 2048, 0.1), (3000, 2048, 0.6)])
def test_the_forecast_is_near_the_truth_when_replies_end_in_waves(n_replies, limit, spread):
    """An engine of 200 slots that makes a token in a unit of time."""
    waiting = np.random.default_rng(0).lognormal(np.log(200), spread, n_replies).astype(int).clip(1, limit).tolist()
    total, running, now, said = sum(waiting), [], [0], []
    forecast = Forecast(n_replies, limit, lambda: now[0])
    while waiting or running:
        while waiting and len(running) < 200:
            running.append([waiting.pop(), 0])
        now[0] += len(running)
        forecast.add_tokens(len(running))
        for reply in running:
            reply[1] += 1
            if reply[0] == reply[1]:
                forecast.add_reply("run", Response({"n_tokens": reply[0]}, None))
        running = [reply for reply in running if reply[0] > reply[1]]
        said.append((now[0], forecast.seconds_left(), forecast.is_bound))
    assert all(elapsed + left >= total for elapsed, left, bound in said[1:] if bound)
    assert all(
        abs(elapsed + left - total) < 0.25 * total for elapsed, left, bound in said if not bound and elapsed > total / 4
    )
    assert said[-1][1] == 0


@pytest.mark.parametrize("n_replies", [200, 384, 2000])
def test_slow_prompts_are_not_taken_for_slow_tokens(n_replies):
    """Each step starts up to 10 of 200 replies. A prompt takes as long as 60 tokens, and a reply has 50."""
    n_waiting, running, now, said = n_replies, [], [0], []
    forecast = Forecast(n_replies, 50, lambda: now[0])
    while n_waiting or running:
        n_new = min(10, n_waiting, 200 - len(running))
        n_waiting, running = n_waiting - n_new, [age + 1 for age in [*running, *[0] * n_new]]
        now[0] += 60 * n_new + len(running)
        forecast.add_tokens(len(running))
        for _ in range(running.count(50)):
            forecast.add_reply("run", Response({"n_tokens": 50}, None))
        running = [age for age in running if age < 50]
        said.append((now[0], forecast.seconds_left()))
    assert [left is None for _, left in said] == [True] * 20 + [False] * (len(said) - 20)
    assert [elapsed + left for elapsed, left in said[20:]] == pytest.approx([110 * n_replies] * len(said[20:]), rel=0.1)


@given(limit=st.sampled_from([None, 1, 50]), steps=st.lists(st.tuples(st.integers(0, 5), st.booleans()), max_size=12))
def test_any_order_of_tokens_and_replies_gives_a_time_or_none(limit, steps):
    forecast = Forecast(12, limit, count().__next__)
    for n_tokens, ends in steps:
        forecast.add_tokens(n_tokens)
        if ends:
            forecast.add_reply("run", Response({"n_tokens": n_tokens}, None))
        left = forecast.seconds_left()
        assert left >= -1e-9 if left is not None else not forecast.n_replies
