"""Deltas and adapters on a real stack: through both transports, to a replaced engine and to a restarted stack."""

import os
import signal
import tempfile
from pathlib import Path

import pytest

from rollstream.weights.transports.leftovers import abandoned
from tests.engines.test_delivered import assert_delivers, engine_process, own_stack


@pytest.mark.system
@pytest.mark.parametrize(("weights", "kinds"), [("delta", ["full", "delta", "delta"]), ("adapter", ["adapter"] * 3)])
def test_a_replaced_engine_and_a_restarted_stack_catch_up(tiny_model, tmp_path, monkeypatch, weights, kinds):
    from tests.support.tiny import load_tiny_model, perturb, with_lora

    model = with_lora(load_tiny_model(tiny_model)) if weights == "adapter" else load_tiny_model(tiny_model)
    engine, training = {"kind": "transformers", "model": str(tiny_model)}, {"weights": weights, "reader": "other"}
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    temporary = Path(tempfile.gettempdir())
    others = set(temporary.glob("rollstream-*/"))

    def publish(run, steps, transport):
        return [run.publish_weights(perturb(model, n, share=0.1), step=n, transport=transport).kind for n in steps]

    with own_stack(tmp_path, engine, training=training) as stack:
        assert publish(stack.run, (1, 2, 3), "ray") == kinds
        assert "RAY_AUTH_TOKEN" not in os.environ
        os.kill(engine_process(stack.run).pid, signal.SIGKILL)
        assert_delivers(stack.run, stack.groups, model, 3)
        assert publish(stack.run, (4, 5, 6), "folder") == kinds
    with own_stack(tmp_path, engine, training=training) as stack:
        stack.groups = (group for group in stack.groups if group.experiences[0].versions[0] != 3)
        assert_delivers(stack.run, stack.groups, model, 6)
    assert not abandoned(set(temporary.glob("rollstream-*/")) - others)
