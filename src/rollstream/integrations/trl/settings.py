"""Translates a `GRPOConfig` into settings of the run, and refuses or reports those that have no counterpart."""

import dataclasses
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AutoConfig
from trl import GRPOConfig

from rollstream.config import Config, SamplingConfig
from rollstream.config.read import load_section
from rollstream.errors import InputError
from rollstream.integrations.trl.adapters import fits_an_adapter

log = logging.getLogger(__name__)

ORIGIN = "the trainer"
SAVE_THE_MODEL = (
    "save the model and its tokenizer with `save_pretrained`, and make that folder the run's `engine.model`"
)
NO_EVAL_UNDER_COLOCATE = (
    "under engine.colocate the engines sleep while TRL would evaluate: use the run's `eval` section instead of "
    "eval_dataset and evaluate()"
)
_GENERATION_KWARGS = {"max_new_tokens": "max_tokens", "stop_strings": "stop"}
"""transformers' names for settings of `sampling`. vLLM's names are ours."""
_TOP_LOGPROBS, _MAX_TOP_LOGPROBS = 64, 1024
_OF_TRLS_ENGINES = (
    "cache_implementation",
    "ds3_gather_for_generation",
    "transformers_continuous_batching_config",
    "use_transformers_continuous_batching",
    "vllm_enable_sleep_mode",
    "vllm_gpu_memory_utilization",
    "vllm_group_port",
    "vllm_mode",
    "vllm_model_impl",
    "vllm_server_base_url",
    "vllm_server_host",
    "vllm_server_port",
    "vllm_server_timeout",
    "vllm_tensor_parallel_size",
)
"""The settings that say where and how TRL generates. None of them changes what is sampled."""


def sampling_of(args: GRPOConfig, context_length: int) -> dict[str, Any]:
    """Return the run's `sampling`, as JSON values."""
    sampling = {
        "max_tokens": args.max_completion_length or context_length,
        "temperature": args.temperature,
        "top_p": args.top_p,
        "top_k": max(args.top_k or 0, 0),
        "min_p": args.min_p or 0.0,
        "repetition_penalty": args.repetition_penalty,
    }
    for given, value in (args.generation_kwargs or {}).items():
        name = _GENERATION_KWARGS.get(given, given)
        if name == "temperature" and value != args.temperature:
            raise InputError("TRL's loss ignores a temperature in generation_kwargs: set GRPOConfig.temperature")
        if name in SamplingConfig.model_fields:
            sampling[name] = value
        elif (given, value) != ("do_sample", True):
            known = ", ".join(SamplingConfig.model_fields)
            raise InputError(f"the run's engines have no generation_kwargs[{given!r}]: they take {known}")
    section = load_section(SamplingConfig, sampling, (), "GRPOConfig", Path())
    return section.model_dump(mode="json", exclude_unset=True)


def settings_of(trainer: Any, config: Config) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the settings that the trainer dictates, and those that it prefers where the run's config is silent."""
    args, model, text_config = trainer.args, trainer.model, trainer.model.config.get_text_config()
    sampling = sampling_of(args, getattr(text_config, "max_position_embeddings", 1 << 20))
    settings = {f"sampling.{name}": value for name, value in sampling.items()}
    settings |= {f"engine.chat_template_kwargs.{name}": value for name, value in trainer.chat_template_kwargs.items()}
    settings["tasks.n"] = args.num_generations
    if trainer.tools:
        settings |= {"workflow": "outside", "tools": []}
    if args.vllm_max_model_length:
        settings["engine.max_length"] = args.vllm_max_model_length
    # Without `groups_per_step` a step is one submitted batch, which for a data set is exactly TRL's.
    if config.plan or (config.training and config.training.groups_per_step):
        settings["training.groups_per_step"] = args.generation_batch_size // args.num_generations

    defaults: dict[str, Any] = {"training.max_staleness": 0, "seed": args.seed}
    if name := source_of(model):
        defaults["engine.model"] = name
    if args.trust_remote_code and config.engine.kind != "sim" and not config.engine.is_plugin:
        defaults["engine.args.trust_remote_code"] = True
    if fits_an_adapter(model):
        defaults["training.weights"] = "adapter"
    if args.vllm_importance_sampling_correction and (sampling["top_k"] or sampling["top_p"] < 1 or sampling["min_p"]):
        defaults["sampling.top_logprobs"] = min(
            sampling["top_k"] or _TOP_LOGPROBS, _MAX_TOP_LOGPROBS, text_config.vocab_size
        )
    return settings, defaults


def check_vocabulary(trainer: Any, config: Config) -> None:
    """Raise InputError if the script has resized the embeddings of the model that the engines load."""
    model, saved = trainer.model, None
    if (name := source_of(model)) and name == config.engine.model:
        with suppress(OSError, ValueError):  # The engines say why they cannot load it.
            saved = AutoConfig.from_pretrained(name, trust_remote_code=trainer.args.trust_remote_code)
    if saved and (theirs := saved.get_text_config().vocab_size) != (ours := model.config.get_text_config().vocab_size):
        raise InputError(f"the trainer's model has {ours} tokens, and {name} has {theirs}: {SAVE_THE_MODEL}")


def source_of(loaded: Any) -> str | None:
    """Return the name or the absolute folder that a model or a tokenizer was loaded from, if any."""
    name = loaded if isinstance(loaded, str) else getattr(loaded, "name_or_path", "")
    return os.path.abspath(name) if os.path.isdir(name) else name or None


def check_supported(args: GRPOConfig, config: Config, given: dict[str, Any]) -> None:
    """Raise InputError for what cannot be honoured, and warn of what has no effect. `given` are TRL's arguments."""
    has_dataset = given.get("train_dataset") is not None
    advantage = config.pipeline.advantage
    refusals = {
        "rollout_func cannot be used, since the run makes the rollouts: write it as a workflow": given.get(
            "rollout_func"
        ),
        "environment_factory is not supported: write the environment as a workflow": given.get("environment_factory"),
        "vllm_structured_outputs_regex is not supported: use a workflow that calls chat.generate(regex=...)": (
            args.vllm_structured_outputs_regex
        ),
        "both train_dataset and the run's config give tasks to train on: leave one out": has_dataset and config.plan,
        "without a train_dataset, GRPOConfig needs max_steps, for the learning rate's schedule": (
            not has_dataset and args.max_steps < 1
        ),
        "`tools` go with a train_dataset: for the run's own tasks, list them under `tools` in its config": (
            not has_dataset and given.get("tools")
        ),
        "DeepSpeed ZeRO-3 is not supported, since its shards cannot be published: use FSDP or ZeRO-2": (
            args.deepspeed_plugin and args.deepspeed_plugin.zero_stage == 3
        ),
        NO_EVAL_UNDER_COLOCATE: config.engine.colocate and given.get("eval_dataset") is not None,
        "TRL computes the advantages, so pipeline.advantage would have no effect: set GRPOConfig.scale_rewards": (
            advantage and advantage != type(config.pipeline)().advantage
        ),
        "loss_type 'vespo' needs a vllm_importance_sampling_mode of 'token_truncate' or 'token_mask'": (
            args.loss_type == "vespo"
            and args.vllm_importance_sampling_correction
            and args.vllm_importance_sampling_mode.startswith("sequence")
        ),
        "ignore_data_skip cannot be honoured, since a checkpoint says which steps it has seen": args.ignore_data_skip,
    }
    if refused := next((text for text, applies in refusals.items() if applies), None):
        raise InputError(refused)
    usual = {field.name: field.default for field in dataclasses.fields(GRPOConfig)}
    if (unused := [name for name in _OF_TRLS_ENGINES if getattr(args, name) != usual[name]]) and not args.process_index:
        log.warning("the run's `engine` section sets up generation, so these have no effect: %s", ", ".join(unused))
