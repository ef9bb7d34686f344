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


async def key_of(constraint):
    settings, info = SimpleNamespace(routed_experts=False), SimpleNamespace(max_length=1000)
    client = SimpleNamespace(name=POLICY, settings=settings, info=info, renderer=None)
    attempt = SimpleNamespace(models={POLICY: client}, last_digest=None, affinity=None)
    request = Request(np.arange(5, dtype=np.int32), Sampling(), 0, (), constraint)
    return await KeySampler(attempt, 0, Journal(None, "origin", 0)).sample(request)


@pytest.mark.parametrize(
    ("constraint", "stored"),
    [(None, "35efba3d035e1181d6eaa278b673778830"), (Constraint(regex="a"), "68326d0ddbc432afcbe409d959ef64ff30")],
)
async def test_a_turn_has_the_key_that_stored_journals_know_it_by(constraint, stored):
    assert await key_of(constraint) == stored


async def test_each_grammar_has_its_own_key():
    assert await key_of(Constraint(grammar='start: "a"')) != await key_of(Constraint(grammar='start: "b"'))
