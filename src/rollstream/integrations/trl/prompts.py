"""Makes the run render a data set's prompts to the ids that TRL would, and checks that it does."""

import hashlib
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from rollstream.config import Config
from rollstream.errors import InputError
from rollstream.integrations.trl.rollouts import Rollout
from rollstream.integrations.trl.settings import source_of
from rollstream.rendering.template import RAW
from rollstream.util.files import atomic


def rendering_settings(trainer: Any, config: Config, prompt: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the settings that prompts like this one dictate, and those to prefer where the run's config is silent."""
    tokenizer, settings, defaults = trainer._tokenizer, dict[str, Any](), dict[str, Any]()
    source = source_of(tokenizer)
    if source and source != config.engine.model:
        defaults["engine.tokenizer"] = source
    if isinstance(prompt, str):
        if trainer.tools:
            raise InputError("`tools` need prompts that are lists of messages, and train_dataset has text")
        settings["engine.chat_template"] = RAW
        if tokenizer.bos_token and tokenizer.bos_token_id not in tokenizer("text")["input_ids"]:
            settings["engine.chat_template_kwargs.bos_token"] = ""
    elif trainer.chat_template:  # For tools, TRL replaces a template that rewrites earlier turns.
        defaults["engine.chat_template"] = _save(trainer.chat_template, Path(trainer.args.output_dir))
    elif not trainer._is_vlm and isinstance(template := tokenizer.chat_template, str):
        saved = (
            AutoTokenizer.from_pretrained(source, trust_remote_code=trainer.args.trust_remote_code) if source else None
        )
        if not saved or saved.chat_template != template:
            defaults["engine.chat_template"] = _save(template, Path(trainer.args.output_dir))
    return settings, defaults


def _save(template: str, folder: Path) -> str:
    """Write a template that the model's folder lacks, and return the file's path."""
    path = folder.resolve() / f"rollstream-{hashlib.sha256(template.encode()).hexdigest()[:12]}.jinja"
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as file:
        file.write(template.encode())
    return str(path)


def check_prompt(trainer: Any, prompt: Any, rollout: Rollout) -> None:
    """Raise InputError unless a rollout began with the ids that TRL makes of its prompt."""
    (theirs,), _, _ = trainer._tokenize_prompts([prompt])
    ours = rollout.experiences[0].prompt_ids.tolist()
    if ours != (theirs := list(map(int, theirs))):
        first = next(
            index for index, pair in enumerate(zip([*ours, -1], [*theirs, -2], strict=False)) if len(set(pair)) > 1
        )
        run_text, trl_text = (trainer._tokenizer.decode(ids[max(0, first - 8) : first + 16]) for ids in (ours, theirs))
        raise InputError(
            f"the run renders a prompt otherwise than the trainer's processing_class does: from token {first} the run "
            f"has {run_text!r} where TRL has {trl_text!r}. Give the run the same `engine.tokenizer`, "
            "`engine.chat_template` and, for images, `engine.processor_kwargs`"
        )
