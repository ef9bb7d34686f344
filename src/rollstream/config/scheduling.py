"""Settings of the runners and the scheduler."""

from typing import Literal

from pydantic import Field, NonNegativeFloat

from rollstream.config.section import Section


class RunnersConfig(Section):
    """The `runners` section: the processes that run workflows."""

    count: int = Field(2, ge=1)
    """How many runner processes."""
    slots: int = Field(256, ge=1)
    """The most samples that run at once on each runner, besides those of [outside agents](gateway.md#slots)."""
    resources: dict[str, NonNegativeFloat] = {}
    """Ray resources that each runner reserves on its node: `CPU`, `GPU`, `memory` in bytes, or your own."""
    place: Literal["engines", "spread", "cpu_nodes"] = "engines"
    """Where runners go: beside the engines if they fit, evenly over all nodes, or only on nodes without GPUs."""
    start_timeout: float = Field(300, gt=0)
    """Seconds that a runner may take to start."""
    drain_timeout: float = Field(25, ge=0)
    """Seconds that `run` and `up` wait for running work after SIGTERM. What is left is resumed at the next start."""
    calls: dict[str, str] = {}
    """Functions that `run.call_runners` may run on every runner: names to `file.py:name` or `package.module:name`."""


class DynamicTimeout(Section):
    """The `scheduler.dynamic_timeout` section: a timeout that follows the observed times of training slices."""

    ratio: float = Field(3.0, gt=0)
    """An attempt may take this many times the mean time of a training slice, and never more than `timeout`."""
    warmup: int = Field(1, ge=1)
    """The number of training batches that must have closed before the dynamic timeout applies."""


class SchedulerConfig(Section):
    """The `scheduler` section: timeouts, retries and health checks."""

    timeout: float = Field(600, gt=0)
    """Seconds for one attempt at a sample."""
    dynamic_timeout: DynamicTimeout | None = None
    """Shorten the timeout to fit the observed times."""
    retries: int = Field(2, ge=0)
    """Further attempts after an exception or a timeout. The loss of a process does not count as one."""
    backoff: float = Field(0.5, ge=0)
    """Seconds before the first retry; it doubles with each."""
    pause_after_dead: int | None = Field(32, ge=1)
    """Pause admission if this many training tasks in a row die of one cause before any succeeds. Null never pauses."""
    slice_size: int | None = Field(None, ge=1)
    """The most samples of one task that go to one runner together. By default, `runners.slots`."""
    max_in_flight: int | None = Field(None, ge=1)
    """The most samples leased at once, over all runners."""
    heartbeat: float = Field(20, gt=0)
    """Seconds that a runner, an engine, a service, Redis or Ray may be silent before it is replaced as frozen."""
    leader_ttl: float = Field(5, gt=0)
    """Seconds of silence from the leading scheduler after which a standby takes over."""
    max_restarts: int = Field(5, ge=0)
    """Failed replacements in a row of one runner or engine before the run stops with an error."""
    orphan_timeout: float = Field(900, gt=0)
    """Seconds without any scheduler after which runners and engines exit."""
