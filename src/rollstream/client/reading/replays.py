"""Warns a trainer that is given what an earlier process of it has left in the run."""

import logging

from rollstream.client.step import Step

log = logging.getLogger(__name__)

_START_OVER = "To start over, use `rs.start(config, fresh=True)` or `--fresh`"


def warn_of_replay(step: Step, handed: int) -> None:
    """Warn of the first replayed step. `handed` is the last step that was handed out before."""
    span = f"steps {step.number} to {handed} are" if handed > step.number else f"step {step.number} is"
    log.warning(
        "%s replayed (see `step.replayed`): the rollouts are from before this trainer went back or restarted, so their "
        "rewards do not show what its present weights do. To have them generated anew, pass "
        "`replay=False` to `load_state_dict` or `for_trl`. %s. To branch off and keep this run, use `rollstream fork`",
        span,
        _START_OVER,
    )


def warn_of_no_state(name: str, step: int) -> None:
    log.warning(
        "reader %r goes on after step %d, where an earlier process left off, and no state was loaded. The engines have "
        "the weights that were last published, so this is right only if the model is that of step %d. %s. To resume, "
        "call `load_state_dict` with the state from the model's checkpoint",
        name,
        step,
        step,
        _START_OVER,
    )
