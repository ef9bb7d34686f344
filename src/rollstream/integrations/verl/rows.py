"""Makes tasks from the rows of verl's data sets, and refuses the rows that a run would not treat as verl does."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from verl.utils.tokenizer import normalize_token_ids

from rollstream.errors import InputError
from rollstream.integrations.verl.settings import sampling_of
from rollstream.wire import Task

Row = dict[str, Any]
"""A row as verl's data set gives it, with the `uid` that verl's trainer adds."""

_ADDED_BY_VERL = ("raw_prompt", "dummy_tensor", "uid", "global_steps")


def rows_of(batch: Any) -> list[Row]:
    """Split one of verl's TensorDicts of prompts into its rows."""
    names = set(batch.keys()) - {"validate"}
    return [{name: row[name] for name in names} for row in batch.unbind(0)]


class RowTasks:
    """Makes tasks under verl's settings."""

    def __init__(self, config: Any, tokenizer: Any) -> None:
        data, rollout = config.data, config.actor_rollout_ref.rollout
        # A look-up in verl's config takes longer than making a task, so each is done once.
        self._media_columns = data.image_key, data.video_key, data.audio_key
        self._not_data = {*_ADDED_BY_VERL, data.prompt_key}
        self._n = {False: rollout.n, True: rollout.val_kwargs.n}
        self._sampling = {validation: sampling_of(config, validation=validation) for validation in (False, True)}
        self._tokenizer = tokenizer
        self._prompt_limit = None if data.filter_overlong_prompts else rollout.prompt_length
        self._template_kwargs = _plain(dict(data.apply_chat_template_kwargs), "data.apply_chat_template_kwargs")

    def check(self, dataset: Any, files: str) -> None:
        """Raise InputError for the first row that would be refused, so that none stops the training later on."""
        table: Any = getattr(dataset, "dataframe", None)
        for column in self._media_columns:
            if column in getattr(table, "column_names", ()) and any(table[column]):
                raise InputError(f"data.{files} has media in the column {column!r}, and only text is taken from verl")
        for index in range(len(dataset)):
            try:
                self._task(row := dataset[index], "", validation=False)
                self._check_length(row)
            except InputError as error:
                raise InputError(f"row {index} of data.{files}: {error}") from None

    def make(self, rows: Sequence[Row], *, validation: bool = False) -> list[Task]:
        """Return a task for each row, whose id is the row's index in `rows`."""
        return [self._task(row, str(index), validation=validation) for index, row in enumerate(rows)]

    def _task(self, row: Mapping[str, Any], id_: str, *, validation: bool) -> Task:
        if (agent := row.get("agent_name")) not in (None, "single_turn_agent"):
            raise InputError(f"its agent_name is {agent!r}, and verl's agent loops do not run: use the run's workflow")
        if not row.get("__do_sample__", True):
            raise InputError("its __do_sample__ is false, and training rows are sampled with `rollout.temperature`")
        for message in row["raw_prompt"]:
            if isinstance(parts := message["content"], list) and any(part.get("type") != "text" for part in parts):
                raise InputError("its prompt has an image, a video or a sound, and only text is taken from verl")
        data = {name: _plain(row[name], f"the column {name!r}") for name in sorted(row.keys() - self._not_data)}
        truth = (data.get("reward_model") or {}).get("ground_truth")
        return Task(
            id=id_,
            messages=_plain(row["raw_prompt"], "the prompt"),
            reference=truth if truth is None or isinstance(truth, str) else json.dumps(truth),
            n=int(row.get("__rollout_n__", self._n[validation])),
            data=data,
            sampling=self._sampling[validation],
            chat_template_kwargs=self._template_kwargs,
        )

    def _check_length(self, row: Mapping[str, Any]) -> None:
        if self._prompt_limit is None:
            return
        ids = self._tokenizer.apply_chat_template(
            row["raw_prompt"], add_generation_prompt=True, tokenize=True, **self._template_kwargs
        )
        if (length := len(normalize_token_ids(ids))) > (limit := self._prompt_limit):
            raise InputError(
                f"its prompt has {length} tokens, data.max_prompt_length is {limit}, and a run never cuts a prompt: "
                "raise the limit, or set data.filter_overlong_prompts=true"
            )


def _plain(value: Any, what: str) -> Any:
    """Return a copy of a value in the types that a task can hold."""

    def as_builtin(other: Any) -> Any:
        if hasattr(other, "tolist"):
            return other.tolist()
        if isinstance(other, Mapping | Sequence):
            return dict(other) if isinstance(other, Mapping) else list(other)
        raise InputError(f"{what} holds a {type(other).__name__}, which a task cannot carry")

    return msgspec.to_builtins(value, enc_hook=as_builtin)
