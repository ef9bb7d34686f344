"""The schema of a run in Redis: every key, and what it holds.

Each key is `rs:{NAME}:` and then one of the names below. Python and Lua (`K.name`) can reach a key only through this
list. The names and their contents are a stored format, `formats.REDIS_KEYS`. Records are MessagePack unless they are
said to be JSON. A task's `seq` is its number within the run. A lane is one of the streams `tasks`, `evals` and
`retries`. In stored names, `outside` means agent sessions. Any payload of samples or of a group may be a
`blobs.reference.Reference`.

A run that has scorers also uses RQ's own keys, under `rq:`, for the queue that `scoring_queue` names.
"""

from enum import StrEnum, auto


def prefix(run: str) -> str:
    """Return the start of every key of a run. The braces put them all in one hash slot."""
    return f"rs:{{{run}}}:"


def scoring_queue(run: str) -> str:
    """Return the name of a run's RQ queue."""
    return f"rollstream-{run}"


class Key(StrEnum):
    """The name of a key, after the run's prefix."""

    # The run as a whole.
    META = auto()
    """Hash of the run's identity, settings and counters.

    Identity: `format`, `id`, `created`.
    Restore: `life` (a random token of the latest one), `restoring` (1 while it runs), `restored` (when it ended).
    Settings: `pacing`, a record.
    Leadership: `leader` (the last holder of the lock), `epoch`.
    Ledger: `seq`, `submitted`, `pending:KIND`, `scoring`, `lost`, `outcome:NAME`, `samples:NAME`, `tokens:NAME`,
    `recovery:NAME`, `reward_sum`, `reward_count`, `train_batches`, `closed_batches`, `ended` (1 at the end of the
    training data).
    Admission: `admitted:LANE` (the last `seq` admitted or skipped), `skipped:LANE:POOL` (see `lib/pools.lua`),
    `admitted:late` (how many skipped tasks have been admitted), `places` (the last score given out in `inflight`),
    `full:disk` and `full:memory` (messages, while full), `deaths` (the circuit breaker's record of the latest deaths of
    one cause).
    Memory (see `tasks/lua/lib/memory.lua`): `bytes` (of the groups in `experiences` and `asides`), `work_bytes`,
    `unowned_bytes`, `episode_bytes`, `dead_bytes`, `other_bytes`.
    Dynamic timeout: `slices` and `slice_ms`, the number and total time of the training slices that succeeded.
    Log: the latest `position`, `offset` and `sealed` step; the last step that the trainer has `acked` and `awaited`.
    Archive: `archived` (a position), `archived_offset`, `archived_step`, `unarchived_bytes`, `archive_wanted`
    (the position up to which a flush was requested).
    Weights: `version` (the latest), `weights_step` (the trainer step of the oldest weights being served).
    Rewinds: `rewound` (the latest one's position), `rewound_step`, `rewound_offset` (the last offset before it),
    `awaited_version` (the first that may generate after it, until one is loaded), `rewinding_until` (a time).
    Runner calls: `calls` and `answered`, the last number of each.
    Gateway: `outside:COUNT`, for each of `agent_sessions.COUNTS`.
    """
    LEADER = auto()
    """String: the name of the leading scheduler. It expires, which lets a standby take over."""
    ACTORS = auto()
    """Hash: a replica id to its `ReplicaRecord`, as JSON."""
    PROCESSES = auto()
    """Hash: a process's name to its last heartbeat, a `Process` as JSON."""
    NOTES = auto()
    """Hash: the values of `Control` and of `StatusNotes`, each as JSON."""
    CALLS = auto()
    """Stream: the latest calls on every runner, by number. An entry has `token`, and `call` as JSON."""
    ANSWERS = auto()
    """Stream: the runners' `answers` to those calls, as JSON, under the same numbers."""

    # Tasks.
    BATCHES = auto()
    """Hash: a batch's id to its `BatchRecord`.

    The record has more fields that only Lua reads: `digest`, `first_seq`, `closing`, `number` (among the training
    batches), `enough` (its grace period has begun) and `kept` (the ids of the tasks that were used before a fork).
    """
    BATCH_ORDER = auto()
    """List: the ids of the training batches that are not yet sealed, in a run where a step is one batch."""
    TIMERS = auto()
    """Sorted set: the ids of the open batches that have a deadline or a grace period, by the time at which it ends."""
    REFUSED = auto()
    """String, which expires: Redis has just refused a batch for lack of memory."""
    TASKS = auto()
    """Stream: training tasks by `seq`, from their submission to their outcome.

    An entry has the encoded `task`, and a `head` with the fields that Lua needs: batch, id, kind, n, the batch's
    number, and its workflow, empty for the default. Format 1 has no workflow there.
    """
    EVALS = auto()
    """Stream: eval tasks, including retried ones, with entries as in `tasks` and `retries`."""
    RETRIES = auto()
    """Stream: training tasks that were queued again under a new `seq`. They are admitted first.

    They are dead tasks that were retried, and stale groups to generate again. An entry is as in `tasks`, and also has
    `sizes` and `parts` if the task kept its samples. Its `head` then has their `bytes` and `blobs`, as in `live`.
    """
    LIVE = auto()
    """Hash: the `seq` of each admitted task to its `LiveTask`, which has its slices and their leases.

    The record has more fields that only Lua reads: `lane`, `number` (its batch's), `place` (its score in `inflight`),
    `parts` (how many it has in `parts`), `result` (its entry in `results`), `bytes` (of its payloads in either),
    `blobs` (the references among those), `workflow`, `late` (its number in `admitted:late`, if it was skipped),
    `journalled` (whether it has any key in `episodes`), and each slice's `origin` (its first lease's token).
    """
    INFLIGHT = auto()
    """Sorted set: the `seq` of each admitted training task that has no outcome, in the order of admission."""
    PARTS = auto()
    """Hash: `SEQ:N` to the Nth payload of samples that a task has committed, until its group goes to `results`."""
    EPISODES = auto()
    """Hash: the journals of samples that are not committed (see `episodes/journals.py`).

    `SEQ:SAMPLE` is a journal's head: its `episode`, its numbers of `batches`, `pieces` and `bytes`, the `runner` that
    wrote last, and the name of any `cleanup`. `SEQ:SAMPLE:N` is its Nth piece.
    """
    EPISODE_STEPS = auto()
    """Sorted set: `SEQ:SAMPLE` of running training tasks, by the trainer step of the oldest weights in its turns."""
    EVENTS = auto()
    """Stream: entries that wake the scheduler. Each has `changes`, a list of `Change` that may be empty."""
    CLEANUPS = auto()
    """Hash: each clean-up that has yet to run, to `ACTOR` or `ACTOR/TOKEN` of the runner that owns it.

    Its name is an attempt's id, or `episode/` and the id of an episode that has ended.
    """
    RESULTS = auto()
    """Stream: generated groups that await their verdict, read by the consumer group `pipeline`.

    An entry has the task's `seq`, its committed payloads joined in `parts`, and their `sizes`.
    """
    SCORES = auto()
    """Streams, as `scores:WORKER`: each `ScoreReport` for one pipeline worker. A stream expires with its worker."""
    DEAD = auto()
    """Hash: a dead task's `seq` to its `Outcome`."""
    DEAD_TASKS = auto()
    """Hash: `SEQ` to an encoded dead task, `SEQ:n` to its number of samples, and `SEQ:workflow` to its workflow.

    In format 1 it also had the fields `SEQ:parts` and `SEQ:sizes` of `dead_samples`.
    """
    DEAD_SAMPLES = auto()
    """Hash: the samples of the tasks that died after generation.

    `SEQ:parts` and `SEQ:sizes` are as in `results`, and `SEQ` is a record of their `bytes` and `blobs`, as in `live`.
    """
    FINISHED = auto()
    """Hash: after a restore, each incomplete batch's id to the ids of its tasks that already have an outcome."""
    MISSING = auto()
    """Hash: after a repair, a batch's id to the ids of the tasks whose groups it lost, until it is sent again."""
    LOST_GROUPS = auto()
    """Hash: the offset of each delivered group that a repair found lost, to its `Lost` record."""

    # The log.
    JOURNAL = auto()
    """Stream: every `wire.journal.Record`, by position. Archived records are trimmed, but for a tail.

    An entry has the `record`. The entry of a `dead` outcome also has the encoded `task`.
    """
    EXPERIENCES = auto()
    """Stream: delivered groups by offset, until they are archived and, if the run has a trainer, acknowledged."""
    ASIDES = auto()
    """Stream: groups that are kept but not delivered, such as evals', by journal position, until they are archived."""
    UNSEALED = auto()
    """Sorted set: `OFFSET:BYTES:LAYOUT` of the delivered groups that belong to no step yet. `LAYOUT` may be missing.

    The score is the group's step where a step is one batch, its place in the order of admission where steps wait for
    stragglers, and otherwise its offset.
    """
    STEP_COUNTS = auto()
    """Hash: the counts and rewards of the training outcomes that belong to no step yet (see `lib/step_counts.lua`).

    A delivered group is under its offset. Dropped tasks are added up under `batch:ID` while their batch is in
    `batch_order`, and otherwise under `next`.
    """
    STEPS = auto()
    """Stream: `Sealed` records by step, until they are archived and, if the run has a trainer, acknowledged."""
    READERS = auto()
    """Hash: a reader's name to its `ranks`, each with its owner's `token`, `step`, `offset` and `awaited` step.

    A rank also has the last step that it was `handed`, and `joins`: the step from which another rank has gone on with
    no replay, until this one does too.
    """
    ARCHIVE_REQUESTS = auto()
    """Stream: the latest request to archive now or to delete blobs, which wakes the archiver."""

    # Blobs.
    BLOB = auto()
    """Hashes, as `blob:ID`: the byte at which each piece of a blob starts, to that piece."""
    BLOBS = auto()
    """Hash: a blob's id to the number of its bytes that have been written."""
    BLOB_TOTALS = auto()
    """Sorted set: the `seq` of each task that has blobs, by their total size."""
    UNOWNED_BLOBS = auto()
    """Sorted set: the ids of the blobs that no other key refers to, by the time at which they expire."""
    EXPERIENCE_BLOBS = auto()
    """Sorted set: the references in `experiences`, by offset."""
    ASIDE_BLOBS = auto()
    """Sorted set: the references in `asides`, by journal position."""

    # Weights.
    VERSIONS = auto()
    """Hash: every version's number to its `Version`."""
    PUBLICATIONS = auto()
    """Hash: the number of each version whose files are still kept, to its `Published`."""
    WEIGHTS = auto()
    """Hash: `intake` is the engines' `ModelSpec`, and `serving` the leader's last `Serving` report."""
    WEIGHTS_NEWS = auto()
    """Stream: one entry, replaced on each publication or `Serving` report, which wakes processes that wait for one."""
    PUBLISHING = auto()
    """String, which expires: `writing` while a trainer writes weights, and `held` while they wait for evals."""

    # Agent sessions: the samples that agents play through the gateway.
    OUTSIDE = auto()
    """Hash: a session's name, `SEQ-SAMPLE` padded with zeros, to its record (see `episodes/lua/lib/sessions.lua`)."""
    OUTSIDE_OFFERS = auto()
    """Sorted set: `QUEUE:NAME` of the sessions that no agent has opened, in text order."""
    OUTSIDE_IDS = auto()
    """Hash: the sample id that an agent knows, to a record with its session's name in `seat`.

    After the session's end, the record has its `ending` instead, and the digest of any `verdict`.
    """
    OUTSIDE_ENDED = auto()
    """Sorted set: the sample ids that have ended, by time, so that old ones can be forgotten."""
    OUTSIDE_CALLS = auto()
    """Hash: the agents' calls, by session name and call number.

    `NAME:request:NUMBER` is a call's request until it is answered, and then `NAME:answer:NUMBER` is its answer.
    Until then, `NAME:deltas:NUMBER` counts the pieces of a streamed reply, each of which is `NAME:delta:NUMBER:INDEX`.
    `protocols/mailbox.py` has the forms of all three.
    `NAME:key:NUMBER` has the call's idempotency key and its request's digest, and `NAME:keyed:KEY` maps either of those
    back to the number. Up to format 2, `NAME:turn:NUMBER` had the call's turn, which is now in the sample's journal.
    """
    OUTSIDE_NEWS = auto()
    """Stream: recent topics that have changed, which wake the gateway and the runners."""

    # Checkpoints: hashes of JSON values, each mirrored to a file in the run's folder.
    CHECKPOINT_CONFIG = auto()
    """Hash: the config that the run was last started with, without secrets, the `run_id` and the `copy_id`."""
    CHECKPOINT_EXPLORER = auto()
    """Hash: the feeder's `FeederState`."""
    CHECKPOINT_STAGE = auto()
    """Hash: the stage that the feeder has reached."""
    CHECKPOINT_TRAINER = auto()
    """Hash: the reader state that the trainer last saved."""
    CHECKPOINT_SERVER = auto()
    """Hash: the gateway's URL."""
