"""The journal's records: small, in one order, of all that has happened in a run. The archive keeps every one."""

from typing import Literal, get_args

import msgspec
import numpy as np

from rollstream.errors import InputError
from rollstream.wire.experience import Group
from rollstream.wire.task import Kind

OutcomeName = Literal["delivered", "evaluated", "filtered", "stale", "cancelled", "dead"]
OUTCOMES: tuple[OutcomeName, ...] = get_args(OutcomeName)
DROPPED: tuple[OutcomeName, ...] = ("filtered", "stale", "cancelled", "dead")
"""The outcomes of a training task that reaches no trainer."""
RECOVERY = ("tokens_resumed", "tokens_redone", "episodes_diverged", "episodes_restarted")
"""What a sample that has met a crash counts. Each count that is not 0 is among its metrics, as `NAME:sum`."""


class Summary(msgspec.Struct, omit_defaults=True):
    """The rewards, metrics and counts of a group, without its tokens. `rewards` are from before any operator ran."""

    rewards: list[float] = []
    """The reward of each sample that has a finite one."""
    metrics: dict[str, float] = {}
    """The group's metrics, with each sample weighing the same, and any that operators added."""
    samples: int = 0
    """The number of samples."""
    tokens: int = 0
    """The number of response tokens, over all samples."""
    oldest_version: int = 0
    """The oldest version of the weights that sampled a token."""
    newest_version: int = 0
    """The newest version of the weights that sampled a token."""
    taskset: str | None = None
    """The task's `taskset`."""
    row: int | None = None
    """The task's `row`."""
    reward_after_operators: float | None = None
    """The mean reward of a delivered group's samples, if the operators changed it."""
    logprob: float | None = None
    """The mean logprob of a delivered group's tokens to train on, if it has any."""


class GroupLayout(msgspec.Struct, array_like=True):
    """What a rank needs to know of another rank's group, so that all agree on a step without fetching all of it."""

    lengths: list[int] = []
    """The number of tokens in each experience, prompt included. It is empty if the layout was not recorded."""
    action_tokens: int = 0
    """The number of tokens to train on."""
    versions: list[int] = []
    """The versions of the weights that sampled a token."""

    @staticmethod
    def of(group: Group) -> "GroupLayout":
        lengths, action_tokens, versions = [], 0, set[int]()
        for one in group.experiences:
            lengths.append(len(one.prompt_ids) + len(one.response_ids))
            action_tokens += len(one.response_ids) if one.mask is None else int(np.count_nonzero(one.mask))
            for _, _, version in one.spans:
                versions.add(version)
        return GroupLayout(lengths, action_tokens, sorted(versions))


class Closing(msgspec.Struct, omit_defaults=True):
    """A rule for `Run.submit` that closes a batch before all its tasks have finished."""

    at_least: int | None = None
    """The number of delivered or evaluated tasks after which the batch closes."""
    grace: float = 0
    """The seconds to wait for more tasks once `at_least` is reached."""
    deadline: float | None = None
    """The seconds from its submission after which the batch closes."""
    rest: Literal["carry", "cancel", "partial"] = "carry"
    """What becomes of the unfinished tasks.

    With `carry` they go on and are delivered late. With `cancel` they are cancelled. With `partial` they are stopped,
    and delivered with the samples that had finished.
    """

    def __post_init__(self) -> None:
        if self.rest not in ("carry", "cancel", "partial"):
            raise InputError(f"rest is 'carry', 'cancel' or 'partial', not {self.rest!r}")
        if self.at_least is not None and self.at_least < 1:
            raise InputError("at_least must be 1 or more")
        if not all(0 <= seconds < 1e9 for seconds in (self.grace, self.deadline or 0)):
            raise InputError("grace and deadline are seconds, 0 or more")


class Entry(msgspec.Struct, kw_only=True, omit_defaults=True, tag_field="type"):
    """The fields that every journal record has."""

    position: int
    """The record's position in the run's journal, consecutive from 1."""
    time: float
    """When it was recorded, in Unix seconds by Redis's clock."""


class SetEpoch(msgspec.Struct, array_like=True):
    """Where one task set stood when the feeder picked a batch from it."""

    name: str
    epoch: int
    """The epoch of the batch's rows, from 0."""
    rows: int
    digest: int
    """The checksum of the set's first `rows` rows, which tells whether a row number still means the same task."""


class BatchStage(msgspec.Struct, array_like=True):
    """The stage that the feeder picked a batch in."""

    index: int = 0
    name: str = ""
    first_batch: int = 1
    """The number of the stage's first batch. It identifies the stage in a fork too, whose list of stages may differ."""


class Submitted(Entry, tag="submitted"):
    """The record of a batch's submission."""

    batch: str
    kind: Kind
    size: int
    """The number of tasks."""
    digest: str
    """A hash of the batch's content, which tells a repeated submission from a conflicting one."""
    first_seq: int
    """The sequence number of its first task. The others follow consecutively."""
    closing: Closing = msgspec.field(default_factory=Closing)
    rows: list[tuple[str, str]] = []
    """For a batch of the feeder, its `PlannedBatch.sets`, from which a repair reads its tasks again."""
    stage: BatchStage | None = None
    """For a training batch of the feeder, its stage. Formats before 4 have none."""
    epochs: list[SetEpoch] = []
    """For a training batch of the feeder, the epoch of each set in `rows`, likewise."""


class Outcome(Entry, tag="outcome"):
    """The journal's record of how a task ended. `Batch.outcomes` yields these."""

    seq: int
    """The task's sequence number in the run. A retry gets a new one."""
    batch: str
    """The id of the task's batch."""
    task_id: str
    """The task's id."""
    kind: Kind
    """Whether the task is for training or for an eval."""
    outcome: OutcomeName
    """How it ended. A `filtered` group was dropped by an operator, and a `stale` one by pacing. `dead` is a failure."""
    reason: str = ""
    """Why it was not delivered or evaluated: the operator's name, say, or the error's message."""
    traceback: str = ""
    """The traceback of a dead task's error, if there is one."""
    offset: int = 0
    """The group's number among the run's delivered groups, consecutive from 1, or 0 if it was not delivered."""
    size: int = 0
    """The size in bytes of the stored group, or 0 if none is kept."""
    summary: Summary = msgspec.field(default_factory=Summary)
    """The group's rewards and metrics. It is empty for a dead or cancelled task."""
    payload: bytes = b""
    """A dead task as it was submitted, so that it can be retried after a restore. Only the archive fills it in."""
    removed: bool = False
    """Whether the group was damaged, and a repair has taken it out of its file. Only the archive fills it in."""


class Retried(Entry, tag="retried"):
    """The record of a retry, which undoes the `dead` outcome of the task that was numbered `seq`."""

    seq: int
    batch: str
    task_id: str


class Lost(Entry, tag="lost"):
    """The record that a repair found no sound copy of an archived group."""

    outcome_position: int
    """The position of the group's outcome."""
    batch: str
    task_id: str
    offset: int = 0
    again: bool = False
    """Whether this undoes the `delivered` outcome, so that the task runs when its batch is submitted again."""
    summary: Summary = msgspec.field(default_factory=Summary)
    """What that outcome added to the run's totals."""


class Closed(Entry, tag="closed"):
    """The record that a batch has closed, and why."""

    batch: str
    reason: str


class StepCounts(msgspec.Struct):
    """The training tasks that were dropped on the way to a step, by outcome, and the reward with them included."""

    filtered: int = 0
    stale: int = 0
    cancelled: int = 0
    dead: int = 0
    reward: float | None = None
    """The mean reward from before any operator, over the step's groups and the dropped ones, if any has a reward."""


class Sealed(Entry, tag="sealed"):
    """The record of a step, which fixes its groups for good."""

    step: int
    offsets: list[int] = []
    """The offsets of the step's groups."""
    size: int = 0
    """The size in bytes of those groups."""
    batch: str | None = None
    """The id of the step's batch, if each step is one submitted batch."""
    layouts: list[GroupLayout] = []
    """The layout of each group. Format 1 has none, and those of groups from before a restore are empty."""
    counts: StepCounts | None = None
    """What was dropped on the way to the step. Formats before 4 have none."""


class Published(Entry, tag="published"):
    """The record of a version of the weights, announced once its files were complete."""

    version: int
    step: int
    """The last step that the trainer had trained on."""
    name: str
    """The name under which its transport stores it."""
    transport: str | None = None
    """The transport that has its files, or None if it has no files, which only the `sim` engine accepts."""
    engines: list[int] | None = None
    """The indexes of the engines that are to load it, or None for all."""
    in_flight: bool = False
    rolling: bool = False
    kind: Literal["full", "delta", "adapter"] = "full"
    base: str | None = None
    """The name of the publication that a delta applies to."""


class Refused(Entry, tag="refused"):
    """The record that an engine could not load a version, so that the engines keep the one before."""

    version: int
    reason: str


class BatchRewind(msgspec.Struct, omit_defaults=True):
    """What a rewind does to one batch."""

    batch: str
    outcomes: dict[OutcomeName, int] = {}
    """The change in the count of each outcome. The tasks of those that are undone become pending."""
    dead: list[int] = []
    """The sequence numbers of the dead tasks that can no longer be retried."""
    withdrawn: bool = False
    """Whether the pending tasks leave the ledger, to be submitted anew by the feeder or by a fork's producer."""
    kept: list[str] = []
    """The ids of the tasks that stay used, which are skipped if a withdrawn batch is submitted anew."""
    requeued: list[str] = []
    """The ids of the tasks that are queued again, in a batch that is not withdrawn."""


class Parent(msgspec.Struct):
    """The run that a fork was made from, as it was then. It may have been moved or deleted since."""

    name: str
    id: str
    dir: str
    task_sets: list[str] = []
    """For each task set, the settings that turn its rows into tasks, as JSON."""


class Rewound(Entry, tag="rewound"):
    """The record that the run goes on after `step`, and numbers its next step `step + 1`.

    What came after that step is superseded: it stays in the archive, and `Lineage` tells it from the rest. A fork's
    journal is its parent's up to one of these.
    """

    step: int
    batches: list[BatchRewind] = []
    totals: dict[str, float] = {}
    """The change in each of the run's totals of samples, tokens and rewards."""
    order: list[str] = []
    """Where each step is one batch, the batches of the next steps."""
    parent: Parent | None = None
    """The run that this one was forked from here, or None if its own trainer went back."""


Record = Submitted | Outcome | Retried | Lost | Closed | Sealed | Published | Refused | Rewound
