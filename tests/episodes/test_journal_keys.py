"""The keys of model calls, by which a rerun finds its replies in a journal that an earlier version wrote."""

from types import SimpleNamespace

import numpy as np
import pytest

from rollstream.config.root import POLICY
from rollstream.engines.protocol import Constraint, Request
from rollstream.episodes.journal.journal import Journal
from rollstream.episodes.sampler import Sampler
from rollstream.wire import Sampling


class KeySampler(Sampler):
    """A sampler that returns a call's key in place of its reply."""

    async def _reply(self, client, request, scope, key, *_):
        return key.hex()


async def key_of(constraint, prompts=(range(5),)):
    """Return the key of a turn with the last of these prompts, after turns with the others."""
    settings, info = SimpleNamespace(routed_experts=False), SimpleNamespace(max_length=1000)
    client = SimpleNamespace(name=POLICY, settings=settings, info=info, renderer=None)
    attempt = SimpleNamespace(models={POLICY: client}, last_digest=None, affinity=None)
    sampler = KeySampler(attempt, 0, Journal(None, "origin", 0))
    for prompt in prompts:
        key = await sampler.sample(Request(np.array(prompt, np.int32), Sampling(), 0, (), constraint))
    return key


@pytest.mark.parametrize(
    ("constraint", "stored"),
    [(None, "ba3cfb467a4a6590a94061e077070d5630"), (Constraint(regex="a"), "d37d6c5e11724d3c51bf65813f8a954a30")],
)
async def test_a_turn_has_the_key_that_stored_journals_know_it_by(constraint, stored):
    assert await key_of(constraint) == stored


async def test_each_grammar_has_its_own_key():
    assert await key_of(Constraint(grammar='start: "a"')) != await key_of(Constraint(grammar='start: "b"'))


@pytest.mark.parametrize("earlier", [[[0, 1]], [[0], [0, 1, 2]], [[0, 7]], [range(9)], [[0, 1], [3], [0, 1, 2]]])
async def test_a_key_follows_from_the_whole_prompt_and_from_no_earlier_one(earlier):
    key = await key_of(None, [*earlier, range(5)])
    assert key == await key_of(None)
    assert key != await key_of(None, [*earlier, [9, 1, 2, 3, 4]])
