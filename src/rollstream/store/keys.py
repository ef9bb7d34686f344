"""The schema of a run in Redis: every key, and what it holds.

Each key is `rs:{NAME}:` and then one of the names below. Python and Lua (`K.name`) can reach a key only through this
list. The names and their contents are a stored format, `formats.REDIS_KEYS`. Records are MessagePack unless they are
said to be JSON, and a task's `seq` is its number within the run.

A run that has scorers also uses RQ's own keys, under `rq:`, for the queue `rollstream-NAME`.
"""

from enum import StrEnum, auto


def prefix(run: str) -> str:
    """Return the start of every key of a run. The braces put them all in one hash slot."""
    return f"rs:{{{run}}}:"


class Key(StrEnum):
    """The name of a key, after the run's prefix."""

    # The run as a whole.
    META = auto()
    """Hash of the run's identity, settings and counters.

    Identity: `format`, `id`, `created`; after a restore `life`, `restoring`, `restored`.
    Settings: `pacing`.
    Leadership: `leader`, `epoch`.
    Ledger: `seq`, `submitted`, `pending:KIND`, `scoring`, `lost`, `outcome:NAME`, `samples:NAME`, `tokens:NAME`,
    `reward_sum`, `reward_count`, `train_batches`, `closed_batches`, `ended`.
    Admission: `admitted:LANE`, `places`, `slices`, `slice_ms`, `bytes`, `full:disk`, `full:memory`.
    Log: `position`, `offset`, `sealed`, `acked`, `awaited`.
    Archive: `archived`, `archived_offset`, `archived_step`, `unarchived_bytes`, `archive_wanted`.
    Weights: `version`, `weights_step`.
    Runner calls: `calls`, `answered`.
    Gateway: `outside:COUNT`.
    """
    LEADER = auto()
    """String: the name of the leading scheduler. It expires, which lets a standby take over."""
    ACTORS = auto()
    """Hash: a replica id to its `ReplicaRecord`, as JSON."""
    PROCESSES = auto()
    """Hash: a process's name to its last heartbeat, a `Process` as JSON."""
    NOTES = auto()
    """Hash: the values of `Control` and of `Notes`, each as JSON."""
    CALLS = auto()
    """Stream: the latest calls on every runner, by number."""
    ANSWERS = auto()
    """Stream: the runners' answers to those calls, under the same numbers."""

    # Tasks.
    BATCHES = auto()
    """Hash: a batch's id to its `BatchRecord`."""
    BATCH_ORDER = auto()
    """List: the training batches that are not yet sealed, where a step is one batch."""
    TIMERS = auto()
    """Sorted set: open batches, by the time at which their deadline or grace period ends."""
    TASKS = auto()
    """Stream: training tasks by `seq`, from their submission to their outcome."""
    EVALS = auto()
    """Stream: eval tasks, likewise."""
    RETRIES = auto()
    """Stream: training tasks that were queued again, likewise. They are admitted first."""
    LIVE = auto()
    """Hash: the `seq` of each admitted task to its `LiveTask`, which has its slices and their leases."""
    INFLIGHT = auto()
    """Sorted set: the `seq` of each admitted training task, in the order of admission."""
    PARTS = auto()
    """Hash: `SEQ:INDEX` to samples that were committed while the rest of their group still runs."""
    EVENTS = auto()
    """Stream: lists of `Change` that wake the scheduler."""
    CLEANUPS = auto()
    """Hash: the id of each attempt whose clean-up hook has yet to run, to the runner that is to run it."""
    RESULTS = auto()
    """Stream: whole groups that await their verdict, read by the consumer group `pipeline`."""
    SCORES = auto()
    """Streams, as `scores:ASKER`: the scorers' reports to one pipeline worker. Each expires with its worker."""
    DEAD = auto()
    """Hash: a dead task's `seq` to its `Outcome`."""
    DEAD_TASKS = auto()
    """Hash: `SEQ` to a dead task and `SEQ:n` to its size; `SEQ:parts` and `SEQ:sizes` hold any samples that it had."""
    FINISHED = auto()
    """Hash: after a restore, each incomplete batch's id to the ids of its tasks that already have an outcome."""

    # The log.
    JOURNAL = auto()
    """Stream: every `wire.journal.Record`, by position. Archived records are trimmed, but for a tail."""
    EXPERIENCES = auto()
    """Stream: delivered groups by offset, until they are archived and acknowledged."""
    ASIDES = auto()
    """Stream: groups that are kept but not delivered, such as evals', by journal position, until they are archived."""
    UNSEALED = auto()
    """Sorted set: `OFFSET:BYTES` of the delivered groups that belong to no step yet."""
    STEPS = auto()
    """Stream: `Sealed` records by step, until they are archived and acknowledged."""
    READERS = auto()
    """Hash: a reader's name to the cursor of each of its ranks."""
    ARCHIVE_REQUESTS = auto()
    """Stream: the latest request to archive now, which wakes the archiver."""

    # Weights.
    VERSIONS = auto()
    """Hash: every version's number to its `Version`."""
    PUBLICATIONS = auto()
    """Hash: the number of each version whose files are still kept, to its `Published`."""
    WEIGHTS = auto()
    """Hash: `intake` is the engines' `ModelSpec`, and `serving` the leader's last `Serving` report."""
    WEIGHTS_NEWS = auto()
    """Stream: one entry, replaced on each publication or report, which wakes those who wait for one."""
    PUBLISHING = auto()
    """String: there while a trainer writes weights that it has yet to announce. It expires."""

    # Agent sessions: the samples that agents play through the gateway.
    OUTSIDE = auto()
    """Hash: a session's name, `SEQ-SAMPLE`, to its state."""
    OUTSIDE_OFFERS = auto()
    """Sorted set: `QUEUE:NAME` of the sessions that no agent has opened, in text order."""
    OUTSIDE_IDS = auto()
    """Hash: the sample id that an agent knows, to its session's name or, after its end, to how it ended."""
    OUTSIDE_ENDED = auto()
    """Sorted set: the sample ids that have ended, by time, so that old ones can be forgotten."""
    OUTSIDE_CALLS = auto()
    """Hash: `NAME:PART:NUMBER` to each call's `request`, `answer`, `turn` and `key`; `NAME:keyed:KEY` to its number."""
    OUTSIDE_NEWS = auto()
    """Stream: recent topics that have changed, which wake the gateway and the runners."""

    # Checkpoints: hashes of JSON values, each mirrored to a file in the run's folder.
    CHECKPOINT_CONFIG = auto()
    """Hash: the config that the run was last started with, without secrets."""
    CHECKPOINT_EXPLORER = auto()
    """Hash: the feeder's `FeederState`."""
    CHECKPOINT_STAGE = auto()
    """Hash: the stage that the feeder has reached."""
    CHECKPOINT_TRAINER = auto()
    """Hash: the reader state that the trainer last saved."""
    CHECKPOINT_SERVER = auto()
    """Hash: the gateway's URL."""
