"""The trainer on a `sim` run, with verl's real config, data loader, reward workers and TransferQueue, and no model."""

import json
import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
import transfer_queue as tq
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from verl.experimental.reward_loop import RewardLoopWorker

from rollstream.errors import InputError, RollstreamError
from rollstream.integrations.verl.episodes import EpisodeWriter
from rollstream.integrations.verl.rollouts import VerlRollouts
from rollstream.integrations.verl.settings import check_verl
from rollstream.integrations.verl.trainer import STATE_FILE, RollstreamTrainer
from rollstream.stack.fork import fork
from rollstream.store import Store
from rollstream.store.recovery.resume import resume
from rollstream.util.bridge import BackgroundBridge
from tests.support.rig import Rig

pytestmark = [pytest.mark.verl, pytest.mark.filterwarnings("ignore::UserWarning")]

REWARD = """
def score(data_source, solution_str, ground_truth, extra_info, bonus):
    if ground_truth == "raise":
        raise ValueError("no score")
    right = float(ground_truth in solution_str)
    return {"score": right + bonus, "acc": right}
"""
WORKFLOWS = """
from pathlib import Path
import rollstream as rs

async def talk(task, ctx):
    if task.reference == "die" and not Path(__file__).with_name("mended").exists():
        raise rs.PermanentError("no reply")
    chat = ctx.chat(task.messages)
    await chat.generate()
    if task.reference in ("tool", "turns", "rewards", "ye"):
        chat.add("user", "again")
        await chat.generate()
    if task.reference == "rewards":
        return chat.experiences([0.0, 1.0])
    if task.reference == "ye":
        return chat.experiences(per_turn=True)[::-1]
    return chat.experiences(per_turn=task.reference == "turns")
"""
TALKING = {"workflow": "workflows.py:talk", "engine": {"max_length": 128}}
ROLLOUT = "actor_rollout_ref.rollout"


def verl_config(*overrides):
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", list(overrides))
    OmegaConf.resolve(config)
    return config


@pytest.fixture(scope="module")
def reward_workers(ray_address, tiny_model, tmp_path_factory):
    """verl's reward worker with a user's function, and one with verl's own scorers. TransferQueue is up too."""
    (file := tmp_path_factory.mktemp("reward") / "reward.py").write_text(REWARD)
    model, key = f"actor_rollout_ref.model.path={tiny_model}", "reward.custom_reward_function"
    custom = verl_config(model, f"{key}.path={file}", f"{key}.name=score", f"+{key}.reward_kwargs.bonus=10")
    ray.init(ray_address, log_to_driver=False)
    try:
        worker = ray.remote(num_cpus=0)(RewardLoopWorker)
        workers = {"custom": worker.remote(custom), "default": worker.remote(verl_config(model))}
        custom.transfer_queue.backend.SimpleStorage.num_data_storage_units = 1
        tq.init(custom.transfer_queue)
        yield workers
        tq.close()
    finally:
        ray.shutdown()


class Bench:
    """Starts runs and trainers in a test's folder."""

    def __init__(self, folder, model, make_config, exits, request):
        self.folder, self._model, self._make_config, self._exits = folder, model, make_config, exits
        self._request, self.bridge = request, BackgroundBridge()
        exits.callback(self.bridge.close)
        (folder / "workflows.py").write_text(WORKFLOWS)
        self.rows(["yes"] * 6)
        self.rows(["yes"], "test")

    def rows(self, truths, split="train", **columns):
        rows = [
            {"data_source": "toy", "prompt": [{"role": "user", "content": f"row {index}"}]}
            | {"reward_model": {"ground_truth": truth}, "extra_info": {"index": index}}
            | columns
            for index, truth in enumerate(truths)
        ]
        pq.write_table(pa.Table.from_pylist(rows), self.folder / f"{split}.parquet")

    def up(self, forked_at=None, **given):
        engine = {"model": str(self._model), "tokenizer": str(self._model), "args": {"replies": ["yes", "no"]}}
        given["engine"] = engine | given.get("engine", {})
        config = self._make_config(**{"training": {"max_staleness": 0}} | given)
        (self.folder / "run.yaml").write_text(json.dumps(config.model_dump(mode="json", exclude_unset=True)))

        async def start():
            if forked_at:
                await fork(self.rig.config, config, forked_at)
            await resume(store := Store(config.redis, config.name), config, owns_folder=True)
            await store.close()
            return await Rig(config).start()

        self.rig = rig = self.bridge.run(start())
        self._exits.callback(lambda: self.bridge.run(rig.stop()))

    def configured(self, *overrides):
        """Return a trainer that has checked its config and its data."""
        settings = f"""
            trainer.v1.trainer_mode=rollstream +trainer.v1.rollstream.run={self.folder}/run.yaml
            actor_rollout_ref.model.path={self._model} algorithm.adv_estimator=grpo {ROLLOUT}.n=8
            data.train_files={self.folder}/train.parquet data.val_files={self.folder}/test.parquet
            data.train_batch_size=2 data.max_response_length=8 data.dataloader_num_workers=0 data.shuffle=false
            trainer.default_local_dir={self.folder}/checkpoints
        """
        trainer = RollstreamTrainer(verl_config(*settings.split(), *overrides))
        self._exits.callback(trainer._run.close)
        trainer._init_tokenizer()
        trainer._init_dataloader()
        # Left to the garbage collector, a loader waits five seconds for each of its workers.
        self._exits.callback(lambda: getattr(trainer.train_dataloader._iterator, "_shutdown_workers", list)())
        return trainer

    def trainer(self, *overrides, reward="custom"):
        """Return a trainer that has resumed from any checkpoint, and whose actor has no weights."""
        trainer, handles = self.configured(*overrides), [self._request.getfixturevalue("reward_workers")[reward]]
        self.published = []

        def publish(_, step, how):
            self.published.append(step)
            trainer._run.publish_weights(None, step=step, timeout=60, **how)

        idle = dict.fromkeys(("wait_for_engines", "save_checkpoint", "load_checkpoint"), lambda *_, **__: None)
        trainer.actor_rollout_wg = SimpleNamespace(publish_weights=publish, **idle)
        trainer.reward_loop_manager = SimpleNamespace(reward_loop_worker_handles=handles)
        trainer._load_checkpoint()
        trainer.on_init_end()
        writer = EpisodeWriter.create(config=trainer.config, llm_client=None, reward_loop_worker_handles=handles)
        trainer._rollouts = VerlRollouts(trainer.config, trainer._run, trainer._feed, trainer._tasks, writer)
        trainer.agent_loop_manager = trainer._rollouts
        return trainer


@pytest.fixture
def bench(tmp_path, tiny_model, make_config, request, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    with ExitStack() as exits:
        yield Bench(tmp_path, tiny_model, make_config, exits, request)


def step(trainer, save=False):
    """Go through a step of verl's loop but for the training, and return the rows that verl would train on."""
    trainer.global_steps, trainer.timing_raw = trainer.global_steps + 1, {}
    metrics = trainer.prepare_step()
    batch, _ = trainer.replay_buffer.sample(trainer.global_steps, "train", trainer.config.data.train_batch_size)
    data = tq.kv_batch_get(keys=batch.keys, partition_id="train")
    tq.kv_clear(keys=batch.keys, partition_id="train")
    if save:
        trainer._save_checkpoint()
    trainer.on_step_end()
    names = ("extra_info", "responses", "response_mask", "rollout_log_probs", "rm_scores", "num_turns", "session_id")
    columns = {name: [getattr(value, "data", value) for value in data[name]] for name in names}
    indexes = sorted({info["index"] for info in columns["extra_info"]})
    return SimpleNamespace(metrics=metrics, tags=batch.tags, keys=batch.keys, indexes=indexes, **columns)


def validate(trainer):
    trainer.on_validate_begin()
    return trainer._validate()


def test_verl_gets_the_sampled_tokens_and_logprobs_under_its_settings_and_scores_them_with_its_function(bench):
    bench.up(sampling={"temperature": 0.5})
    trainer = bench.trainer(f"{ROLLOUT}.temperature=0.5", f"{ROLLOUT}.top_k=7", f"{ROLLOUT}.top_p=0.9")
    got = step(trainer)
    sampled = next(trainer._run.reader("test").steps()).experiences

    assert len(got.keys) == 16 and got.indexes == [0, 1]
    assert {(e.sampling.temperature, e.sampling.top_k, e.sampling.top_p) for e in sampled} == {(0.5, 7, 0.9)}
    rows = zip(got.responses, got.rollout_log_probs, got.rm_scores, strict=True)
    assert sorted((ids.tolist(), logprobs.tolist(), float(score.sum())) for ids, logprobs, score in rows) == sorted(
        (e.response_ids.tolist(), e.logprobs.tolist(), 10.0 + (e.response == "yes")) for e in sampled
    )
    assert 10 < got.metrics["rollout/reward"] < 11


def test_without_a_function_verls_scorer_for_the_data_source_scores(bench):
    bench.rows(["7", "8"], data_source="math_dapo")
    bench.up(engine={"args": {"replies": ["answer:7"]}})
    got = step(bench.trainer(reward="default"))
    rewards = {(info["index"], float(score.sum())) for info, score in zip(got.extra_info, got.rm_scores, strict=True)}
    assert rewards == {(0, 1.0), (1, -1.0)}


def test_a_reward_of_the_runs_is_kept(bench):
    bench.up(reward="exact")
    assert {float(score.sum()) for score in step(bench.trainer()).rm_scores} == {0.0, 1.0}


def test_the_older_key_of_the_reward_function_is_read(bench):
    bench.up()
    config = bench.configured("custom_reward_function.path=mine.py", "custom_reward_function.name=f").config
    assert config.reward.custom_reward_function.path == "mine.py"


def test_messages_between_replies_are_masked_and_an_episode_may_be_several_rows(bench):
    bench.rows(["tool", "turns"])
    bench.up(**TALKING)
    trainer = bench.trainer()
    got = step(trainer)
    one, several = next(trainer._run.reader("test").steps()).groups
    if one.task.reference != "tool":
        one, several = several, one

    masks = [mask.tolist() for mask, info in zip(got.response_mask, got.extra_info, strict=True) if not info["index"]]
    assert sorted(masks) == sorted(e.action_mask.astype(int).tolist() for e in one.experiences)
    assert all(0 in mask and 1 in mask for mask in masks) and max(got.num_turns) == 4
    assert len(several.experiences) == 16 and sum(key.endswith("_1") for key in got.keys) == 8
    assert {float(score.sum()) for score in got.rm_scores} == {10.0}


def test_the_reward_gets_the_whole_reply_of_a_last_experience_that_is_shorter_than_an_earlier_one(bench):
    bench.rows(["ye"] * 2)
    bench.up(workflow=TALKING["workflow"], engine={"max_length": 128, "args": {"replies": ["yes"]}})
    assert {float(score.sum()) for score in step(bench.trainer()).rm_scores} == {11.0}


def test_an_episode_whose_turns_have_different_rewards_is_refused(bench):
    bench.rows(["rewards"] * 2)
    bench.up(**TALKING)
    with pytest.raises(InputError, match="different rewards"):
        step(bench.trainer())


def test_dead_tasks_and_failed_rewards_make_a_short_step_and_a_batch_with_nothing_is_passed_over(bench):
    bench.rows(["die", "yes", "raise", "yes", "die", "die", "yes", "yes", "raise", "raise"])
    bench.up(**TALKING)
    trainer = bench.trainer()
    first, second, third = step(trainer), step(trainer), step(trainer)

    assert [first.indexes, second.indexes, third.indexes] == [[1], [3], [6, 7]]
    assert (first.metrics["rollout/groups_dead"], second.metrics["rollout/reward_failures"]) == (1, 8)
    assert third.metrics["rollout/step"] == 4 and {tag["max_global_steps"] for tag in third.tags} == {2}
    with pytest.raises(RollstreamError, match=r"(?s)reward failed on every sample.*no score"):
        step(trainer)


def test_a_dead_task_that_is_retried_after_its_step_is_left_out_of_the_next(bench, caplog):
    bench.rows(["die", "yes", "yes", "yes"])
    bench.up(**TALKING)
    trainer = bench.trainer()
    step(trainer)
    (bench.folder / "mended").touch()
    batches = bench.rig.store.batches
    bench.bridge.run(batches.retry([dead.seq for dead in bench.bridge.run(batches.dead())]))
    trainer._run.batch("verl-1").wait(60)
    got = step(trainer)

    assert (got.indexes, len(got.keys), got.metrics["rollout/reward_failures"]) == ([2, 3], 16, 0)
    assert "step 2 has 1 retried tasks" in caplog.text


@pytest.mark.timeout(120)
@pytest.mark.parametrize("staleness", [0, 1])
def test_a_batch_that_the_run_has_lost_is_submitted_again(bench, monkeypatch, staleness):
    monkeypatch.setattr("rollstream.integrations.verl.feed._RESUBMIT_AFTER", 0.2)
    bench.up(training={"max_staleness": staleness})
    trainer, to_lose = bench.trainer(), ["verl-2"]
    submit = trainer._run.submit
    trainer._run.submit = lambda tasks, id_: to_lose.pop() if id_ in to_lose else submit(tasks, id_)
    assert [step(trainer).indexes for _ in range(3)] == [[0, 1], [2, 3], [4, 5]]


def test_filter_groups_reads_on_until_the_batch_is_full(bench):
    bench.rows(["never", "yes", "never", "never", "yes", "yes"] + ["never"] * 6)
    bench.up()
    settings = ("enable=true", "metric=acc", "max_num_gen_batches=3")
    trainer = bench.trainer(f"{ROLLOUT}.n=32", *(f"algorithm.filter_groups.{setting}" for setting in settings))
    got = step(trainer)

    assert got.indexes == [1, 4]
    assert got.metrics["training/filter_groups/evicted_samples"] == 3
    assert got.metrics["training/filter_groups/discarded_surplus_samples"] == 1
    with pytest.raises(RollstreamError, match="3 batches have given only 0 groups"):
        step(trainer)


def test_validation_has_the_present_weights_and_its_own_sampling_and_a_failure_is_no_zero(bench):
    bench.rows(["yes", "die", "raise"], "test")
    engine = {"max_length": 128, "args": {"replies": ["yes"]}}
    bench.up(workflow=TALKING["workflow"], engine=engine, training={"max_staleness": 0, "sync_every": 3})
    trainer = bench.trainer(f"{ROLLOUT}.val_kwargs.n=2")
    step(trainer)
    assert bench.published == [0]
    metrics = validate(trainer)

    assert bench.published == [0, 1]
    assert (metrics["val-core/toy/acc/mean@2"], metrics["val-aux/failed_samples"]) == (1, 4)


def test_a_trainer_that_resumes_at_any_step_of_an_epoch_gets_the_steps_that_its_checkpoint_has_not_seen(bench):
    bench.up(training={"max_staleness": 2})
    settings = ("data.shuffle=true", "trainer.total_epochs=2", "data.dataloader_num_workers=1")
    trainer = bench.trainer(*settings)
    trained = step(trainer, save=True).indexes
    for saved in range(1, 6):
        lost = step(trainer)
        trainer = bench.trainer(*settings)
        again = step(trainer, save=True)
        assert (bench.published[0], again.indexes, again.metrics["rollout/replayed"]) == (saved, lost.indexes, 1)
        trained += again.indexes

    assert sorted(trained[:6]) == sorted(trained[6:]) == list(range(6))
    with pytest.raises(InputError, match="there is no batch"):
        trainer._run.batch("verl-7").status()


def test_the_readers_state_is_written_before_any_of_verls_checkpoint(bench):
    bench.up()
    trainer = bench.trainer()
    trainer.actor_rollout_wg.save_checkpoint = lambda *_, **__: 1 / 0
    with pytest.raises(ZeroDivisionError):
        step(trainer, save=True)
    assert [path.name for path in (bench.folder / "checkpoints").rglob("*.*")] == [STATE_FILE]


@pytest.mark.parametrize("how", ["no checkpoint", "replay=false"])
def test_a_trainer_that_does_not_replay_gets_the_same_rows_generated_anew(bench, how):
    bench.up(training={"max_staleness": 1})
    trainer = bench.trainer()
    before = [step(trainer, save=how != "no checkpoint" and number == 1) for number in (1, 2, 3)]
    trainer = bench.trainer("+trainer.v1.rollstream.replay=false")
    after = [step(trainer) for _ in range(trainer.global_steps, 3)]

    assert [got.indexes for got in after] == [got.indexes for got in before[-len(after) :]]
    assert not any(got.metrics["rollout/replayed"] for got in after)


def test_a_job_that_only_validates_the_first_weights_leaves_the_checkpoints_usable(bench):
    bench.up()
    step(bench.trainer(), save=True)
    assert validate(bench.trainer("trainer.val_only=true", "trainer.resume_mode=disable"))
    assert step(bench.trainer()).indexes == [2, 3]


def test_a_checkpoint_of_plain_verl_goes_on_in_a_new_run(bench):
    bench.up()
    step(bench.trainer(), save=True)
    (bench.folder / "checkpoints" / "global_step_1" / STATE_FILE).unlink()
    bench.up(name="second-" + bench.rig.config.name, dir=bench.folder / "second")
    trainer = bench.trainer()
    got = step(trainer, save=True)

    assert (trainer.global_steps, got.indexes, got.metrics["rollout/step"]) == (2, [2, 3], 1)
    assert {tag["min_global_steps"] for tag in got.tags} == {1}
    assert step(bench.trainer()).indexes == [4, 5]


def test_changed_settings_are_refused_on_a_resume_and_go_on_in_a_fork(bench):
    bench.up(training={"max_staleness": 1})
    step(bench.trainer(), save=True)
    with pytest.raises(InputError, match=r"other tasks for step 2.*fork.*--step 1"):
        step(bench.trainer(f"{ROLLOUT}.n=4"))
    bench.up(1, training={"max_staleness": 1}, name="fork-" + bench.rig.config.name, dir=bench.folder / "fork")
    got = step(bench.trainer(f"{ROLLOUT}.n=4"))
    assert (got.indexes, len(got.keys)) == ([2, 3], 8)


def test_every_setting_that_cannot_be_honoured_is_refused_by_name(bench):
    refused = f"""
        {ROLLOUT}.multi_turn.enable=True {ROLLOUT}.multi_turn.tool_config_path=tools.yaml {ROLLOUT}.do_sample=False
        {ROLLOUT}.agent.default_agent_loop=tool_agent {ROLLOUT}.enable_rollout_routing_replay=True
        +{ROLLOUT}.repetition_penalty=1.2 {ROLLOUT}.logprobs_mode=raw_logprobs {ROLLOUT}.quantization=fp8
        actor_rollout_ref.model.lora_rank=8 +actor_rollout_ref.model.override_config.rope_theta=5
        algorithm.adv_estimator=remax reward.reward_model.enable=True distillation.enabled=True
        trainer.v1.sampler.sync_refill_failed_groups=True skip.rollout_tq.enable=True
        algorithm.filter_groups.enable=True algorithm.filter_groups.max_inflight_gen_batches=2
    """.split()
    with pytest.raises(InputError) as error:
        bench.configured(*refused, "algorithm.filter_groups.metric=null")
    named = [line.removeprefix("- ").partition(":")[0] for line in str(error.value).splitlines()[1:]]
    assert sorted(named) == sorted(setting.removeprefix("+") for setting in refused)


@pytest.mark.parametrize("choice", ["trainer.v1.trainer_mode=rollstream trainer.use_v1=false", ""])
def test_main_ppo_refuses_a_trainer_that_would_ignore_the_run(choice, monkeypatch):
    from verl.trainer import main_ppo  # As in a job, the integration is imported first.

    monkeypatch.setattr(main_ppo, "run_ppo", None)
    with pytest.raises(InputError, match=r"only with trainer\.use_v1=true and trainer\.v1\.trainer_mode=rollstream"):
        main_ppo.main(verl_config("+trainer.v1.rollstream.run=run.yaml", *choice.split()))


@pytest.mark.parametrize("backend", ["dp", "megatron", "veomni", "torchtitan"])
def test_no_default_of_verls_is_refused(backend):
    check_verl(verl_config(f"model_engine={backend}"))


def test_settings_of_verls_engines_are_named_in_a_warning(bench, caplog):
    bench.up()
    bench.configured(f"{ROLLOUT}.name=vllm", f"{ROLLOUT}.gpu_memory_utilization=0.6")
    assert "in place of rollout.name, rollout.gpu_memory_utilization" in caplog.text


def test_every_clash_with_the_run_is_refused_with_both_sides(bench):
    shutil.copytree(bench._model, bench.folder / "other")
    bench.up(
        sampling={"temperature": 1.0, "max_tokens": 9, "min_p": 0.1},
        engine={"chat_template_kwargs": {"enable_thinking": True}},
        training={"groups_per_step": 2},
        workflow=TALKING["workflow"],
        reward="exact",
    )
    with pytest.raises(InputError) as error:
        bench.configured(
            f"{ROLLOUT}.temperature=0.7",
            f"{ROLLOUT}.seed=3",
            f"actor_rollout_ref.model.path={bench.folder}/other",
            "+data.apply_chat_template_kwargs.enable_thinking=false",
            "reward.custom_reward_function.path=mine.py",
        )
    for expected in (
        f"sampling.temperature is 1.0, and verl's {ROLLOUT}.temperature is 0.7",
        "sampling.max_tokens is 9, and verl's data.max_response_length is 8",
        f"engine.model is '{bench._model}', and verl's actor_rollout_ref.model.path is '{bench.folder}/other'",
        "enable_thinking is True, and verl's data.apply_chat_template_kwargs.enable_thinking is False",
        f"seed is 0, and verl's {ROLLOUT}.seed is 3",
        "sampling.min_p is set",
        "training.max_staleness",
        "training.groups_per_step",
        "engine.max_length",
        "custom_reward_function would never be called",
    ):
        assert expected in str(error.value)


@pytest.mark.parametrize(
    ("columns", "setting", "problem"),
    [
        ({"images": [{"bytes": b"x"}]}, "", "val_files has media in the column 'images'"),
        ({"agent_name": "tool_agent"}, "", "row 0 of data.val_files: its agent_name is 'tool_agent'"),
        ({}, "data.max_prompt_length=23", "row 0 of data.train_files: its prompt has 24 tokens"),
    ],
)
def test_rows_that_would_not_be_treated_as_under_verl_are_refused_at_the_start(bench, columns, setting, problem):
    bench.rows(["yes"], "test", **columns)
    bench.up()
    with pytest.raises(InputError, match=problem):
        bench.configured(*setting.split())
