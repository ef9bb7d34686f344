"""The logprobs that the GRPO example trains on, under each kind of config."""

import runpy

import numpy as np
import pytest

import rollstream as rs
from tests.support.toy import EXAMPLES

pytestmark = pytest.mark.slow


def action_logprobs(model, **fields):
    experience = rs.Experience(prompt_ids=[3, 4], response_ids=[5, 6], logprobs=[0, 0], **fields)
    return runpy.run_path(EXAMPLES / "train.py")["action_logprobs"](model, rs.collate([experience])).tolist()


@pytest.mark.parametrize(("penalty", "arrays"), [(1.2, {}), (1, {"constrained": np.ones(2, np.bool_)})])
def test_a_rule_that_cannot_be_reproduced_is_ignored_with_a_warning(tiny_model, penalty, arrays):
    from tests.support.tiny import load_tiny_model

    model = load_tiny_model(tiny_model)
    with pytest.warns(UserWarning, match="ignores that rule"):
        found = action_logprobs(model, sampling=rs.Sampling(temperature=0.5, repetition_penalty=penalty), arrays=arrays)
    assert found == action_logprobs(model, sampling=rs.Sampling(temperature=0.5)) != action_logprobs(model)


def test_a_batchs_routes_are_replayed():
    from tests.support.experts import LAYERS, tiny_moe

    model, routes = tiny_moe(), np.tile(np.array([0, 1], np.uint8), (3, LAYERS, 1))
    first, other = (action_logprobs(model, input_arrays={"routed_experts": routes + shift}) for shift in (0, 2))
    assert first != other
