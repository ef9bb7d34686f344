"""Makes the run begin and end a completion with the ids that TRL would, and checks that it does."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from transformers import AutoTokenizer
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

from rollstream.config import Config
from rollstream.errors import InputError
from rollstream.integrations.trl.dataset import Row, messages_of
from rollstream.integrations.trl.rollouts import Rollout, Rollouts, experiences_in
from rollstream.integrations.trl.settings import SAVE_THE_MODEL, source_of
from rollstream.rendering.template import RAW
from rollstream.util.files import atomic


def rendering_settings(trainer: Any, config: Config, prompt: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the settings that prompts like this one dictate, and those to prefer where the run's config is silent."""
    tokenizer, settings, defaults = trainer._tokenizer, dict[str, Any](), dict[str, Any]()
    source, folder, saved = source_of(tokenizer), Path(trainer.args.output_dir).resolve(), None
    if source:
        with suppress(OSError, ValueError):
            saved = AutoTokenizer.from_pretrained(source, trust_remote_code=trainer.args.trust_remote_code)
    if saved is None or _changeable_parts(saved) != _changeable_parts(tokenizer):
        defaults["engine.tokenizer"] = _save_tokenizer(trainer, folder)
    elif source != config.engine.model:
        defaults["engine.tokenizer"] = source
    if isinstance(prompt, str):
        if trainer.tools:
            raise InputError("`tools` need prompts that are lists of messages, and train_dataset has text")
        settings["engine.chat_template"] = RAW
        if tokenizer.bos_token and tokenizer.bos_token_id not in tokenizer("text")["input_ids"]:
            settings["engine.chat_template_kwargs.bos_token"] = ""
    elif trainer.chat_template:  # For tools, TRL replaces a template that rewrites earlier turns.
        defaults["engine.chat_template"] = _save_template(trainer.chat_template, folder)
    return settings, defaults


def _changeable_parts(tokenizer: Any) -> str:
    """Return what a script may have changed of a tokenizer, other than how it pads."""
    parts = [tokenizer.chat_template, tokenizer.bos_token, tokenizer.eos_token, tokenizer.get_added_vocab()]
    return json.dumps(parts, sort_keys=True)


def _name_for(text: str) -> str:
    return f"rollstream-{hashlib.sha256(text.encode()).hexdigest()[:12]}"


def _save_template(template: str, folder: Path) -> str:
    """Write a template that the model's folder lacks, and return the file's path."""
    with atomic(path := folder / f"{_name_for(template)}.jinja") as file:
        file.write(template.encode())
    return str(path)


def _save_tokenizer(trainer: Any, folder: Path) -> str:
    """Write a tokenizer that no folder has, unless another rank or an earlier trainer did, and return its path."""
    vocabulary = json.dumps(trainer._tokenizer.get_vocab(), sort_keys=True)
    path = folder / _name_for(_changeable_parts(trainer._tokenizer) + vocabulary)
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder) as temporary:
        trainer.processing_class.save_pretrained(written := Path(temporary, "tokenizer"))
        try:
            written.rename(path)
        except OSError:
            if not path.exists():
                raise
    return str(path)


def add_end_of_turn(trainer: Any) -> None:
    """Tell TRL the token that ends a turn, which it looks up only for a data set of messages.

    Without it TRL would take every completion for truncated, and `mask_truncated_completions` would mask them all.
    """
    if trainer.processing_class.chat_template:
        token = get_chat_template_end_of_turn_token_id(trainer.processing_class)
        if token is not None:
            trainer.eos_token_ids = [*trainer.eos_token_ids, token]


def check_ends(trainer: Any, rollouts: Rollouts) -> None:
    """Raise InputError if a reply goes on after a token at which TRL would have ended it."""
    for experience in experiences_in(rollouts):
        ids, sampled = experience.response_ids[:-1], experience.action_mask
        passed = ids[np.isin(ids, trainer.eos_token_ids) & sampled[:-1] & sampled[1:]]
        if len(passed) and not experience.sampling.ignore_eos:
            raise InputError(
                f"the run's engines go on after {trainer._tokenizer.decode(passed[:1])!r}, where TRL ends a "
                f"completion: {SAVE_THE_MODEL}"
            )


def check_prompts(trainer: Any, config: Config, rows: Sequence[Row], rollouts: Rollouts, *, are_old: bool) -> None:
    """Raise InputError unless each rollout began with the ids that TRL makes of its row's prompt.

    Rollouts that `are_old` may be from another day, so they are not compared if the template writes the date.
    """
    if are_old and "strftime_now" in str(trainer.chat_template or trainer.processing_class.chat_template):
        return
    for row, rollout in zip(rows, rollouts, strict=True):
        # The config's own settings for images win over the processor's.
        if rollout and not (rollout.experiences[0].media and config.engine.processor_kwargs):
            _check_prompt(trainer, row["prompt"] if isinstance(row["prompt"], str) else messages_of(row), rollout)


def _check_prompt(trainer: Any, prompt: Any, rollout: Rollout) -> None:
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
