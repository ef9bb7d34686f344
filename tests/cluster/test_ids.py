"""The text forms of actor ids, which Redis stores and Ray names actors by."""

import pytest

from rollstream.cluster.ids import QUARANTINE, ActorId, ReplicaId
from rollstream.errors import FormatError


@pytest.mark.parametrize(
    ("text", "actor"),
    [
        ("runner-0.1", ActorId(ReplicaId.runner(0), 1)),
        ("quarantine.12", ActorId(QUARANTINE, 12)),
        ("engine-policy-3.2", ActorId(ReplicaId.engine("policy", 3), 2)),
        ("engine-policy-1.5b-2-0.7", ActorId(ReplicaId.engine("policy-1.5b-2", 0), 7)),
    ],
)
def test_an_id_and_its_text_give_each_other(text, actor):
    assert (str(actor), ActorId.parse(text)) == (text, actor)


@pytest.mark.parametrize("text", ["", "runner-0", "runner.1", "engine-0.1", "trainer-0.1"])
def test_other_text_is_refused(text):
    with pytest.raises(FormatError, match="is not the name of a runner"):
        ActorId.parse(text)
