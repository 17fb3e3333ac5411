"""The scheduler and the cache at full size, under a stand-in for the model that notices any wrong cell."""

import random

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lakectl.ingest.engine import Readout, Request
from lakectl.ingest.engine.cache import KVCache
from lakectl.ingest.engine.runner import Output
from lakectl.ingest.engine.scheduler import Scheduler

VOCABULARY = 9


def mix(context, token):
    return hash((tuple(context), token)) % 1_000_003


class HashingRunner:
    """Each token's cache entry, state and successor depend on every entry before it."""

    def __init__(self, n_pages, page_size):
        self.cache = KVCache(n_pages, page_size)
        self.cells = self.cache.layer(0, *[torch.zeros(1, 1, 1, 1, dtype=torch.int64)] * 2)[0].numpy()[:, 0, :, 0]

    def run(self, spans):
        self.cache.prepare()
        successors, states = [], []
        for span in spans:
            values = []
            for position, token in zip(span.positions, span.tokens, strict=True):
                values.append(mix(self.cells[span.pages].ravel()[:position].tolist(), token))
                page, offset = divmod(position, self.cache.page_size)
                self.cells[span.pages[page], offset] = values[-1]
            successors.append(values[-1] % VOCABULARY)
            states += [torch.tensor(values)[list(span.kept)]] * bool(span.kept)
        return Output(torch.eye(VOCABULARY)[successors], states, [])


def plain(prompt, max_new_tokens, stops):
    tokens, values = list(prompt), []
    while len(values) < len(tokens):
        values.append(mix(values, tokens[len(values)]))
        if len(values) == len(tokens) < len(prompt) + max_new_tokens and values[-1] % VOCABULARY not in stops:
            tokens.append(values[-1] % VOCABULARY)
    return tokens[len(prompt) :], values[len(prompt) - 1 :]


@settings(max_examples=150)
@given(
    seed=st.integers(0, 10**6),
    n_questions=st.integers(1, 25),
    n_slots=st.sampled_from([1, 7, 40, 256]),
    page_size=st.sampled_from([1, 4, 16]),
    room=st.sampled_from([64, 300, 5000]),  # tokens; the longest sequence has 58
    step_tokens=st.sampled_from([1, 50, 4096]),
    stops=st.sampled_from([(), (0,), range(VOCABULARY)]),
)
def test_every_sequence_sees_exactly_its_own_tokens(seed, n_questions, n_slots, page_size, room, step_tokens, stops):
    rng = random.Random(seed)

    def some(most):
        return rng.choices(range(VOCABULARY), k=rng.randint(1, most))

    header, hints = some(12), [some(8) for _ in range(3)]
    stems = [header + some(15) for _ in range(n_questions)]
    prompts = [stem + hint + some(3) for stem in stems for hint in hints for _ in range(rng.randint(1, 4))]
    requests = [
        Request(number, prompt, rng.randint(1, 20), lambda tokens, _: Readout([len(tokens), 0, len(tokens) // 2]))
        for number, prompt in enumerate(prompts)
    ]
    runner = HashingRunner(room // page_size, page_size)
    replies = list(Scheduler(runner, stops, n_slots, step_tokens).generate(requests, lambda _: None))
    assert sorted(reply.key for reply in replies) == list(range(len(prompts)))
    for reply in replies:
        tokens, values = plain(prompts[reply.key], requests[reply.key].max_new_tokens, stops)
        assert (reply.tokens, reply.states.tolist()) == (tokens, [values[-1], values[0], values[len(tokens) // 2]])
    assert runner.cache.n_free == runner.cache.n_pages
