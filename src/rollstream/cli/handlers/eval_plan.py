"""Finds the models that `rollstream eval` is to score, and builds the config of the run that scores them."""

import re
import secrets
import time
from pathlib import Path
from typing import Any

from rollstream.config import Config, load_config
from rollstream.config.tasks import SourceConfig
from rollstream.errors import InputError
from rollstream.producers.sources.files import natural_key


def find_models(given: str) -> tuple[str | None, list[Path]]:
    """Interpret the MODEL argument, as a model that replaces the config's or as checkpoints of the config's model.

    Returns `(model, [])` or `(None, checkpoints)`.
    """
    folder = Path(given).expanduser()
    if not folder.is_dir():
        if folder.exists() or given.startswith((".", "/", "~")):
            raise InputError(f"{given} is not a folder")
        return given, []
    found = {file.parent for file in folder.rglob("*.safetensors")}
    if not found:
        raise InputError(f"{given} has no checkpoint: no folder in it has .safetensors files")
    if found == {folder} and (folder / "config.json").exists() and any(folder.glob("tokenizer*")):
        return str(folder.resolve()), []
    # A trainer saves its last model in the folder itself, beside the numbered ones.
    return None, sorted(found, key=lambda checkpoint: (checkpoint == folder, natural_key(checkpoint)))


def step_of(checkpoint: Path) -> int | None:
    """Return the step in a checkpoint's path, as in `checkpoint-500` or `global_step_500/actor`, if it has one."""
    matches = (re.fullmatch(r"(?:checkpoint|(?:global_)?step)[-_]?(\d+)", part) for part in reversed(checkpoint.parts))
    return next((int(match[1]) for match in matches if match), None)


def eval_config(config: Config, model: str | None, has_checkpoints: bool) -> Config:
    """Return the config of a separate run that only evaluates, in its own folder under the run's `evals/`."""
    if not (sources := config.eval.tasks if config.eval else config.sources):
        raise InputError("nothing to score: the config has no `eval` and no `tasks` (try eval.tasks=FILE)")
    raw, stamp = config.model_dump(), f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    plan: dict[str, Any] = raw["eval"] or {"at_start": True}
    plan["tasks"] = [source.model_dump(include=set(SourceConfig.model_fields)) for source in sources]
    plan |= {"every": 1, "every_steps": None, "at_end": False}
    plan["at_start"] = plan["at_start"] or not has_checkpoints
    raw |= {"name": f"{config.name[:70]}-eval-{stamp}", "dir": config.dir / "evals" / stamp, "eval": plan}
    raw |= {"tasks": [], "stages": [], "steps": None, "training": None}
    raw["engine"] |= {"model": model or config.engine.model, "colocate": False}
    if config.ray == "local":  # The embedded server is used so that no keys are left behind in a shared one.
        raw["redis"] = "embedded"
    return load_config(raw)
