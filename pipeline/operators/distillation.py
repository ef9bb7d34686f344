"""The operator `teacher`, which adds an auxiliary model's logprobs to each experience, for on-policy distillation."""

import asyncio
from typing import Annotated

import msgspec
import numpy as np

from rollstream.config import Config
from rollstream.config.engine import MAX_TOP_LOGPROBS, EngineConfig
from rollstream.engines.models import Model, Models
from rollstream.errors import InputError
from rollstream.rendering.tokenizer import HuggingFaceTokenizer
from rollstream.util.loading import suggest
from rollstream.wire import Experience, Group
from rollstream.wire.experience import TEACHER_LOGPROBS, TEACHER_TOP_IDS, TEACHER_TOP_LOGPROBS

_TopK = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOP_LOGPROBS)]


async def teacher(group: Group, *, models: Models, model: str = "teacher", top_logprobs: _TopK = 0) -> Group:
    """Add the arrays `teacher_logprobs` and, with `top_logprobs`, `teacher_top_ids` and `teacher_top_logprobs`.

    They are at temperature 1, and 0 outside the action mask. The metric `teacher_kl` is the mean, over the action
    tokens, of the sampler's logprob minus the teacher's.
    """
    await asyncio.gather(*(_score(experience, models[model], top_logprobs) for experience in group.experiences))
    return group


async def _score(experience: Experience, model: Model, top_logprobs: int) -> None:
    scores = await model.score(experience.tokens, top_logprobs=top_logprobs, media=experience.media)
    names = (TEACHER_LOGPROBS, TEACHER_TOP_IDS, TEACHER_TOP_LOGPROBS)
    acted, arrays = experience.action_mask, {}
    for name, scored in zip(names, scores if top_logprobs else [scores], strict=False):
        arrays[name] = scored[experience.prompt_length - 1 :].copy()
        arrays[name][~acted] = 0
    experience.arrays = experience.arrays | arrays
    if acted.any():
        experience.metrics["teacher_kl"] = float(np.mean((experience.logprobs - arrays[TEACHER_LOGPROBS])[acted]))


def check_teacher(config: Config, model: str) -> None:
    """Raise InputError unless the config has this auxiliary model, and it reads each of the policy's ids alike."""
    if model not in config.models:
        raise InputError(f"the config's `models` has no {model!r}: {suggest(model, config.models)}")
    engines = config.engine, config.models[model]
    if engines[0].tokenizer_source == engines[1].tokenizer_source:
        return
    ours, theirs = map(_vocabulary, engines)
    if differing := [index for index, token in ours.items() if theirs.get(index) != token]:
        first = min(differing)
        raise InputError(
            f"the tokenizer of models.{model} differs from the policy's in {len(differing):,} ids, so it would score "
            f"another text: id {first} is {ours[first]!r:.40} to the policy, and {theirs.get(first)!r:.40} to it"
        )


def _vocabulary(engine: EngineConfig) -> dict[int, str]:
    name, revision = engine.tokenizer_source
    if not name:
        return {byte: f"byte {byte}" for byte in range(256)}
    tokenizer = HuggingFaceTokenizer(name, bool(engine.args.get("trust_remote_code")), revision)
    return {index: token for token, index in tokenizer.inner.get_vocab().items()}
