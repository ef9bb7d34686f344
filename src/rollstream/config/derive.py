"""Derives one config file from another, as `rollstream fork` does."""

import copy
import json
import os
from collections.abc import Iterable
from pathlib import Path

from rollstream.config.read import load_section
from rollstream.config.root import Config
from rollstream.config.yaml_text import as_yaml, read_yaml


def derive(source: Path, overrides: Iterable[str], target: Path, beside: Path) -> tuple[Config, str]:
    """Return the config of the file `source` as a new run with `overrides`, and the YAML that gives it in `target`.

    Unless the overrides say otherwise, the run is named for `target`, and its folder is a sibling of `beside`. Paths
    are relative to `source`, and stay as they were typed if `target` is in the same folder.
    """
    raw, base, new_base = read_yaml(source), source.resolve().parent, target.resolve().parent
    raw.pop("dir", None)
    config = load_section(Config, raw, [f"name={json.dumps(target.stem)}", *overrides], str(target), base)
    if "dir" not in raw and (folder := beside.parent / config.name) != config.dir:
        raw["dir"] = os.path.relpath(folder, base) if folder.is_relative_to(base) else str(folder)
        config.dir = folder
    if new_base != base:
        moved = load_section(Config, copy.deepcopy(raw), (), str(target), new_base)
        resolved = config.model_dump(mode="json", exclude_unset=True) | {
            "base": str(config.base),
            "dir": str(config.dir),
        }
        # Only the sections that have paths are replaced, since `redis` may name a secret as `${NAME}`.
        raw |= {key: value for key, value in resolved.items() if getattr(moved, key) != getattr(config, key)}
    return config, as_yaml(raw)
