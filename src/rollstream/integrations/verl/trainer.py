"""verl's PPO trainer with a run in place of its engines. Its loop, algorithms and checkpoints stay verl's."""

import json
import logging
from pathlib import Path
from typing import Any

import ray
from omegaconf import open_dict
from verl.experimental.reward_loop import migrate_legacy_reward_impl
from verl.trainer.ppo.utils import Role
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer
from verl.trainer.ppo.v1.trainer_base import PPOTrainer, register_trainer
from verl.utils.debug import marked_timer
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry

from rollstream.client.connect import connect
from rollstream.integrations.settings import running_config
from rollstream.integrations.verl.episodes import EpisodeWriter
from rollstream.integrations.verl.feed import VerlFeed
from rollstream.integrations.verl.rollouts import VerlRollouts
from rollstream.integrations.verl.rows import RowTasks, rows_of
from rollstream.integrations.verl.settings import MODE, check_run, check_verl, options_of
from rollstream.integrations.verl.worker import PublishingWorker
from rollstream.util.files import atomic

log = logging.getLogger(__name__)

STATE_FILE = "rollstream.json"
"""The file in a checkpoint's folder that has the reader's state."""
_JOIN_TIMEOUT = 60
"""The seconds to wait for a run that a script has started just before verl."""

RolloutReplicaRegistry.register(MODE, lambda: RolloutReplica)


@register_trainer(MODE)
class RollstreamTrainer(PPOTrainer):  # type: ignore[misc]
    """The trainer of `trainer.v1.trainer_mode=rollstream`. verl calls its methods."""

    _enable_hybrid_replicas = False
    train_dataloader: Any

    def __init__(self, config: Any) -> None:
        # `main_ppo` accepts the reward's older keys, such as `custom_reward_function`, and itself reads none of them.
        migrate_legacy_reward_impl(config)
        self._options = options_of(config)
        self._only_validates = config.trainer.val_only and config.trainer.val_before_train
        check_verl(config)
        self._run = connect(self._options.run, timeout=_JOIN_TIMEOUT)
        assert self._run.config
        self._training = check_run(config, self._run.config, running_config(self._run))
        with open_dict(rollout := config.actor_rollout_ref.rollout):
            rollout.agent.agent_loop_manager_class = f"{EpisodeWriter.__module__}.{EpisodeWriter.__name__}"
            # Even with no engines to start, verl imports their class and wants a node for them. It reserves none.
            rollout.name, rollout.nnodes = MODE, 1
        super().__init__(config)
        # In any other mode verl would keep rollouts in its checkpoint, and issue their prompts again on a resume.
        self.trainer_mode = "sync"

    def _build_replay_buffer(self) -> Any:
        """Return a buffer that neither filters nor refills, since it is given exactly the groups of a step."""
        return ReplayBuffer("sync", {}, None, "wait", {})

    def _setup(self) -> None:
        super()._setup()
        # verl starts a load balancer even for no engines, in a process that would import torch and then idle.
        ray.kill(self.llm_server_manager.global_load_balancer)

    def _init_dataloader(self) -> None:
        super()._init_dataloader()
        self._tasks = RowTasks(self.config, self.tokenizer)
        self._tasks.check(self.train_dataset, "train_files")
        self._tasks.check(self.val_dataset, "val_files")
        self._feed = VerlFeed(
            self._run,
            self._training,
            self._tasks,
            self.train_dataloader,
            lambda: rows_of(self._next_train_batch()),
            self._publish,
        )

    def _init_resource_pool_mgr(self) -> None:
        super()._init_resource_pool_mgr()
        self.role_worker_mapping[Role.Actor] = ray.remote(PublishingWorker)

    def _publish(self, step: int) -> None:
        how = {"in_flight": self._options.in_flight, "rolling": self._options.rolling}
        self.actor_rollout_wg.publish_weights(self._run.config, step, how)
        if not self._training.max_staleness:
            self.actor_rollout_wg.wait_for_engines()

    def _checkpoint_folder(self) -> Path:
        return Path(self.config.trainer.default_local_dir, f"global_step_{self.global_steps}")

    def on_init_end(self) -> None:
        trainer, state = self.config.trainer, None
        if self.global_steps:
            folder = (
                Path(trainer.resume_from_path) if trainer.resume_mode == "resume_path" else self._checkpoint_folder()
            )
            if (folder / STATE_FILE).exists():
                state = json.loads((folder / STATE_FILE).read_bytes())
            else:
                log.warning(
                    "%s was saved without rollstream: the run starts at its step 1, with the rows after it", folder
                )
        # Going back without a replay would void the later checkpoints, which a job that only validates must not do.
        self._feed.restore(state, replay=self._only_validates or (self._options.replay and state is not None))
        self.actor_rollout_wg.wait_for_engines()

    def _save_checkpoint(self) -> None:
        # The reader's state comes first, so that it is there whenever verl has recorded the checkpoint as its latest.
        with atomic(self._checkpoint_folder() / STATE_FILE) as file:
            file.write(json.dumps(self._feed.reader.state_dict()).encode())
        loader, self.train_dataloader = self.train_dataloader, self._feed
        try:
            super()._save_checkpoint()
        finally:
            self.train_dataloader = loader

    def fit(self, agent_loop_manager: EpisodeWriter) -> None:
        self._rollouts = VerlRollouts(self.config, self._run, self._feed, self._tasks, agent_loop_manager)
        with self._run:
            super().fit(self._rollouts)
            self.actor_rollout_wg.wait_for_engines()
            if not self._only_validates:
                self._run.end_of_data()

    def prepare_step(self) -> dict[str, float]:
        last = min(self.total_training_steps, self.steps_per_epoch * self.config.trainer.total_epochs)
        with marked_timer("gen", self.timing_raw):
            return self._rollouts.train(self.global_steps, last - self.global_steps + 1)

    def on_sample_end(self) -> None:
        """Do nothing: there are no engines of verl's to put to sleep."""

    def on_step_end(self) -> None:
        with marked_timer("update_weights", self.timing_raw):
            self._feed.finish()

    def on_validate_begin(self) -> None:
        self._feed.publish()
        self.actor_rollout_wg.wait_for_engines()
        self._rollouts.failed_in_validation = 0

    def _val_metrics_update(self, *arguments: Any, expected_acc_counts: Any = None) -> dict[str, float]:
        """Return verl's metrics of the samples that have a reward. With the counts, a failure would be a 0."""
        metrics: dict[str, float] = super()._val_metrics_update(*arguments)
        return metrics | {"val-aux/failed_samples": self._rollouts.failed_in_validation}
