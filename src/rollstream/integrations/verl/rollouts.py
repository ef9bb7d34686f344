"""Gets verl the episodes of a training step or of a validation."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rollstream.client.run import Run
from rollstream.errors import RollstreamError
from rollstream.integrations.verl.episodes import EpisodeWriter, VerlEpisode, episodes_of
from rollstream.integrations.verl.feed import VerlFeed
from rollstream.integrations.verl.rows import Row, RowTasks, rows_of
from rollstream.monitoring.reduce import by_sample
from rollstream.wire import Group

log = logging.getLogger(__name__)

_MAX_FRUITLESS_STEPS = 20
"""The run's steps in a row that may give nothing to train on, before the trainer stops."""


class VerlRollouts:
    """The source of verl's episodes. Its `generate_sequences` is what verl's validation calls."""

    def __init__(self, config: Any, run: Run, feed: VerlFeed, tasks: RowTasks, writer: EpisodeWriter) -> None:
        self._config, self._run, self._feed, self._tasks, self._writer = config, run, feed, tasks, writer
        self.failed_in_validation = 0
        """The samples of validation rows that have ended with no reward, since the caller last reset this."""

    def train(self, step: int, steps_left: int) -> dict[str, float]:
        """Write the episodes of verl's step `step`, and return their metrics.

        That takes one step of the run, or more where one has no token to train on or `filter_groups` leaves too few.
        """
        size, filters = self._config.data.train_batch_size, self._config.algorithm.filter_groups
        metric = filters.metric if filters and filters.enable else None
        kept: list[list[VerlEpisode]] = []
        counts, read, fruitless = Counter[str](), 0, 0
        while True:
            delivered, sampled, rows = self._feed.read(steps_left)
            groups = self._scored(sampled, rows, step - delivered.number)
            counts["rollout/reward_failures"] += sum(len(by_sample(group)) for group in sampled) - sum(map(len, groups))
            if metric:
                varied = [group for group in groups if len(group) == 1 or len({e.value(metric) for e in group}) > 1]
                counts["training/filter_groups/evicted_samples"] += len(groups) - len(varied)
                groups = varied
            if not any(turn.action_mask.any() for group in groups for e in group for turn in e.experiences):
                groups = []
            kept, read, fruitless = kept + groups, read + 1, 0 if groups else fruitless + 1
            if len(kept) >= (size if metric else 1):
                break
            if fruitless == _MAX_FRUITLESS_STEPS or (metric and read == filters.max_num_gen_batches):
                raise RollstreamError(
                    f"{read} batches have given only {len(kept)} groups to train on for step {step}: the others were "
                    "filtered, masked or dead. `rollstream status` counts the run's, and `rollstream dead list` has why"
                )
            self._feed.finish()
        if metric:
            counts["training/filter_groups/discarded_surplus_samples"] = len(kept) - size
        uids = [group[0].row["uid"] for group in kept[:size]]
        # verl's replay buffer waits for a whole batch of prompts, of which failed ones may be a part.
        uids += [f"missing{index}" for index in range(size - len(uids))]
        self._writer.write([episode for group in kept[:size] for episode in group], uids, step, validation=False)
        return delivered.metrics | dict(counts) | {"rollout/step": delivered.number}

    def generate_sequences(self, prompts: Any) -> None:
        """Run a batch of verl's validation as an eval, and write its episodes."""
        rows = rows_of(prompts)
        step = rows[0]["global_steps"]
        tasks = self._tasks.make(rows, validation=True)
        batch = self._run.submit(tasks, kind="eval")
        if dead := [outcome for outcome in batch.outcomes() if outcome.outcome != "evaluated"]:
            if len(dead) == len(rows):
                raise RollstreamError(f"every task of a validation batch has failed: {dead[0].reason}")
            log.error("%d validation tasks have failed, and are left out: %s", len(dead), dead[0].reason)
        groups = self._scored(list(batch.groups()), rows, step - self._feed.number)
        episodes = [episode for group in groups for episode in group]
        self.failed_in_validation += sum(task.n for task in tasks) - len(episodes)
        self._writer.write(episodes, [row["uid"] for row in rows], step, validation=True)

    def _scored(self, groups: Sequence[Group], rows: Sequence[Row], shift: int) -> list[list[VerlEpisode]]:
        """Return each group's scored episodes, in the order of the rows. `shift` is verl's step less the run's."""
        versions = {version for group in groups for turn in group.experiences for _, _, version in turn.spans}
        published = self._run._bridge.run(self._run._inner._store.weights.versions(versions - {0}))
        steps = {0: shift} | {number: version.step + shift for number, version in published.items()}
        temperature = self._config.actor_rollout_ref.rollout.temperature
        episodes = [
            episode
            for group in sorted(groups, key=lambda group: int(group.task_id))
            for episode in episodes_of(group, rows[int(group.task_id)], steps, temperature)
        ]
        by_row: dict[str, list[VerlEpisode]] = {}
        for episode in self._writer.score(episodes):
            by_row.setdefault(episode.row["uid"], []).append(episode)
        return list(by_row.values())
