"""Checks verl's config against what this integration can honour, and against the run's config."""

import logging
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from pydantic import ValidationError

from rollstream.config import Config, SamplingConfig, TrainingConfig
from rollstream.config.section import Section, explain
from rollstream.errors import InputError

log = logging.getLogger(__name__)

MODE = "rollstream"
"""The value of `trainer.v1.trainer_mode`, and the name of the section beside it."""

_ROLLOUT, _MODEL = "actor_rollout_ref.rollout", "actor_rollout_ref.model"
_HONOURED = """
    n temperature top_k top_p ignore_eos seed val_kwargs prompt_length response_length calculate_log_probs
    log_prob_micro_batch_size log_prob_micro_batch_size_per_gpu log_prob_use_dynamic_bsz log_prob_max_token_len_per_gpu
"""
"""The settings under `rollout` that reach the tasks, or that verl's training workers read."""
_OF_ENGINES = """
    name nnodes n_gpus_per_node dtype gpu_memory_utilization enforce_eager cudagraph_capture_sizes free_cache_engine
    tensor_model_parallel_size data_parallel_size expert_parallel_size pipeline_model_parallel_size max_num_seqs
    max_num_batched_tokens max_model_len enable_chunked_prefill enable_prefix_caching scheduling_policy load_format
    layered_summon disable_log_stats multi_stage_wake_up engine_kwargs profiler agent.num_workers
    checkpoint_engine.update_weights_bucket_megabytes
"""
"""The settings under `rollout` that size and tune the engines which verl would have started."""

_NO_LORA = "only full weights are published from verl"
_UNSUPPORTED = {
    f"{_ROLLOUT}.multi_turn": "verl's tools do not run. Give the run `workflow: tools` and its own `tools`",
    f"{_ROLLOUT}.agent": "verl's agent loops do not run. Give the run a `workflow`",
    _ROLLOUT: "the run generates the rollouts, and does not take this setting from verl",
    f"{_MODEL}.lora_rank": _NO_LORA,
    f"{_MODEL}.lora_adapter_path": _NO_LORA,
    f"{_MODEL}.lora.rank": _NO_LORA,
    f"{_MODEL}.lora.adapter_path": _NO_LORA,
    f"{_MODEL}.mtp.enable_rollout": "the run's engines do not take this setting from verl",
    f"{_MODEL}.hf_config_path": "the run's engines read the config that is with the model",
    "actor_rollout_ref.actor.megatron.router_replay.mode": "expert routes are not handed to verl",
    "actor_rollout_ref.actor.veomni.router_replay.mode": "expert routes are not handed to verl",
    "actor_rollout_ref.actor.fsdp_config.qat.enable": "the run's engines take no quantised weights",
    "actor_rollout_ref.actor.megatron.qat.enable": "the run's engines take no quantised weights",
    "reward.reward_model.enable": "verl would start engines. Put the model under the run's `models`, for its `reward`",
    "distillation.enabled": "verl would start engines for the teacher",
    "trainer.v1.sampler": "the run retries failed samples, and its `training.max_staleness` bounds staleness",
    "algorithm.filter_groups.max_inflight_gen_batches": "the run's `training.max_staleness` bounds the read-ahead",
    "skip": "the run keeps its own rollouts, and replays them after a resume",
}
"""Why each of these settings, or any below it, must keep verl's default. The first that matches gives the reason."""


class VerlOptions(Section):
    """The section `trainer.v1.rollstream` of verl's config."""

    run: Path
    """The run's config file."""
    replay: bool = True
    """As in `Reader.load_state_dict`, for a trainer that resumes from a checkpoint."""
    in_flight: bool = False
    """As in `Delivery`."""
    rolling: bool = False
    """As in `Delivery`."""


def check_chosen(config: Any) -> None:
    """Raise InputError if verl's config has settings for a run, and chooses a trainer that would ignore them."""
    v1 = config.trainer.v1
    if (MODE in v1 or v1.trainer_mode == MODE) and not (config.trainer.use_v1 and v1.trainer_mode == MODE):
        raise InputError(
            f"verl trains on a run only with trainer.use_v1=true and trainer.v1.trainer_mode={MODE}, and would start "
            f"engines of its own: they are {config.trainer.use_v1} and {v1.trainer_mode}"
        )


def options_of(config: Any) -> VerlOptions:
    """Return this integration's section of verl's config."""
    if not (section := config.trainer.v1.get(MODE)):
        raise InputError(f"name the run's config file in verl's: +trainer.v1.{MODE}.run=run.yaml")
    try:
        return VerlOptions.model_validate(OmegaConf.to_container(section))
    except ValidationError as error:
        raise InputError(f"trainer.v1.{MODE}: {explain(error)}") from None


def sampling_of(config: Any, *, validation: bool = False) -> dict[str, Any]:
    """Return verl's sampling settings under our names."""
    rollout = config.actor_rollout_ref.rollout
    shape = rollout.val_kwargs if validation else rollout
    return {
        "max_tokens": rollout.response_length,
        "temperature": float(shape.temperature),
        "top_p": float(shape.top_p),
        "top_k": max(shape.top_k, 0),
        "ignore_eos": rollout.ignore_eos,
    }


def check_verl(config: Any) -> None:
    """Raise InputError with every setting of verl's that cannot be honoured, and log those meant for its engines."""
    problems, of_engines = [], []
    for key, value in _changed(config):
        if any(_is_within(key, f"{_ROLLOUT}.{name}") for name in _OF_ENGINES.split()):
            of_engines.append(key.removeprefix("actor_rollout_ref."))
        elif any(_is_within(key, f"{_ROLLOUT}.{name}") for name in _HONOURED.split()):
            continue
        elif reasons := [reason for section, reason in _UNSUPPORTED.items() if _is_within(key, section)]:
            problems.append(f"{key}={value}: {reasons[0]}")
        elif _is_within(key, f"{_MODEL}.override_config") and not key.endswith(("_implementation", "dropout", "pdrop")):
            problems.append(f"{key}={value}: the run's engines would not have it. Put it in the model's config.json")
    if config.algorithm.adv_estimator == "remax":
        problems.append("algorithm.adv_estimator=remax: no greedy baseline is generated")
    if (filters := config.algorithm.filter_groups) and filters.enable and not filters.metric:
        problems.append("algorithm.filter_groups.enable=True: it needs a `metric`")
    if config.data.train_max_samples > 0 and config.data.shuffle and config.data.seed is None:
        problems.append("data.train_max_samples without data.seed: a resumed trainer would draw other rows")
    _refuse("verl's config has what rollstream cannot honour", problems)
    if of_engines:
        log.warning(
            "verl starts no engines, so the run's `engine` section applies in place of %s", ", ".join(of_engines)
        )


def check_run(config: Any, run: Config, stored: Mapping[str, Any]) -> TrainingConfig:
    """Raise InputError with every clash between verl's config and the run's, or else return the run's `training`.

    `run` is the config as its file has it, and `stored` as the run was started, with any overrides.
    """
    training = TrainingConfig.model_validate(stored["training"] or {})
    problems = [*_unfit(config, stored, training), *_clashes(config, run, stored)]
    _refuse(f"run {run.name!r} does not fit verl's config", problems)
    correction = config.algorithm.rollout_correction or {}
    is_corrected = any(correction.get(key) for key in ("rollout_is", "rollout_rs", "bypass_mode"))
    if (training.max_staleness or training.sync_every > 1) and not is_corrected:
        log.warning("the run's groups may be stale: set algorithm.rollout_correction.rollout_is=token to correct them")
    return training


def _unfit(config: Any, stored: Mapping[str, Any], training: TrainingConfig) -> Iterator[str]:
    """Yield what is wrong with the run's settings that verl has no counterpart for."""
    if training.max_staleness is None:
        yield "it needs a number in training.max_staleness: 0 takes turns as verl does, and 1 overlaps with training"
    if training.groups_per_step:
        yield "training.groups_per_step is set, and a step is a batch of verl's data.train_batch_size: leave it out"
    if training.stragglers != "wait":
        yield "training.stragglers is `drop`, and a step is a whole batch of verl's: leave it out"
    if training.transport != "folder":
        yield "training.transport is `ray`, and verl's workers are in a Ray cluster of their own: use `folder`"
    if training.weights == "adapter":
        yield f"training.weights is `adapter`, and {_NO_LORA}"
    if stored["engine"]["colocate"]:
        yield "engine.colocate is set, and verl's workers do not make way for the engines: give those other GPUs"
    for name in ("min_p", "repetition_penalty"):
        if stored["sampling"][name] != SamplingConfig.model_fields[name].default:
            yield f"sampling.{name} is set, which verl neither samples with nor has in its logprobs: leave it out"
    for key, theirs in (("tasks", "train_files"), ("stages", "train_files"), ("eval", "val_files")):
        if stored[key]:
            yield f"it has `{key}`, and verl's data.{theirs} are submitted to it: leave that out"
    if (advantage := stored["pipeline"]["advantage"]) and (advantage["use"] != "grpo" or advantage["args"]):
        yield "pipeline.advantage is set, and verl's algorithm.adv_estimator makes the advantages: leave it out"
    if stored["reward"] and config.reward.custom_reward_function.path:
        yield "it has a `reward`, so verl's reward.custom_reward_function would never be called: keep one of them"
    if stored["reward"] and (config.reward.reward_manager.name != "naive" or config.reward.sandbox_fusion.url):
        yield "it has a `reward`, so verl's reward.reward_manager would never be called: keep one of them"


def _clashes(config: Any, run: Config, stored: Mapping[str, Any]) -> Iterator[str]:
    """Yield each setting that both configs have, with different values."""
    engine, model, rollout = stored["engine"], config.actor_rollout_ref.model, config.actor_rollout_ref.rollout
    template = engine["chat_template"]
    if template and (file := run.base / template).is_file():
        template = file.read_text("utf-8")
    pairs = [
        ("engine.model", _located(engine["model"]), f"{_MODEL}.path", _located(model.path)),
        ("engine.chat_template", template, f"{_MODEL}.custom_chat_template", model.custom_chat_template or template),
    ]
    if engine["tokenizer"] or model.tokenizer_path:
        own, theirs = engine["tokenizer"] or engine["model"], model.tokenizer_path or model.path
        pairs.append(("engine.tokenizer", _located(own), f"{_MODEL}.tokenizer_path", _located(theirs)))
    if f"{_ROLLOUT}.seed" in dict(_changed(config)):
        pairs.append(("seed", stored["seed"], f"{_ROLLOUT}.seed", rollout.seed))
    # Each task carries these two sets of verl's settings, so they clash only with a value that the run was given.
    for name, value in sampling_of(config).items():
        own = stored["sampling"][name]
        if name in run.sampling.model_fields_set or own != SamplingConfig.model_fields[name].default:
            theirs = "data.max_response_length" if name == "max_tokens" else f"{_ROLLOUT}.{name}"
            pairs.append((f"sampling.{name}", own, theirs, value))
    for name, value in config.data.apply_chat_template_kwargs.items():
        own = engine["chat_template_kwargs"].get(name, value)
        pairs.append((f"engine.chat_template_kwargs.{name}", own, f"data.apply_chat_template_kwargs.{name}", value))
    for own_key, own, their_key, theirs in pairs:
        if own != theirs:
            yield f"its {own_key} is {own!r:.200}, and verl's {their_key} is {theirs!r:.200}"
    longest = rollout.prompt_length + rollout.response_length
    if stored["workflow"] != "chat" and (engine["max_length"] or longest + 1) > longest:
        yield (
            "its workflow may make several replies, so its engine.max_length must bound an episode as verl's "
            f"data.max_prompt_length and data.max_response_length do: set it to {longest} or less"
        )


def _located(name: str) -> str:
    """Return a folder's absolute path, or else the name as it is."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if name and folder.is_dir() else name


def _changed(config: Any) -> Iterator[tuple[str, Any]]:
    """Yield each dotted key whose value is not verl's default. A default that refers to another key is passed over."""
    defaults = _defaults()
    derived = [key for key, default in defaults.items() if str(default).startswith("${")]
    for key, value in _leaves(OmegaConf.to_container(config)):
        if value != defaults.get(key) and not any(_is_within(key, section) for section in derived):
            yield key, value


@cache
def _defaults() -> dict[str, Any]:
    """Return verl's default for each dotted key, with the keys that only its other training back ends have."""
    folder, names = files("verl.trainer.config"), ("megatron_trainer", "veomni_trainer", "trainer")
    shipped = [yaml.safe_load((folder / f"_generated_ppo_{name}.yaml").read_text("utf-8")) for name in names]
    return {key: value for config in shipped for key, value in _leaves(config)}


def _leaves(node: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in node.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _is_within(key: str, section: str) -> bool:
    return f"{key}.".startswith(f"{section}.")


def _refuse(what: str, problems: list[str]) -> None:
    if problems:
        raise InputError("\n- ".join([f"{what}:", *problems]))
