"""Tells a model's or a tokenizer's folder that has moved from another folder, by a fingerprint of its files."""

import hashlib
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

log = logging.getLogger(__name__)

Role = Literal["model", "tokenizer"]
_PATTERNS: dict[Role, tuple[str, ...]] = {
    "model": ("*.safetensors", "*model*.bin", "*.gguf", "config.json"),
    "tokenizer": ("tokenizer*", "vocab*", "merges.txt", "*.model", "*.tiktoken", "*_tokens*.json"),
}
_BLOCK_BYTES = 16 << 10
_BLOCKS = 1024
"""About how many blocks a fingerprint reads, spread evenly over the files. Smaller folders are read whole."""


def source_of(saved: Mapping[str, Any], role: Role) -> str:
    """Return the name or folder of the model or the tokenizer in a config's JSON values."""
    return str(saved["engine"].get(role) or saved["engine"]["model"])


def fingerprints(saved: Mapping[str, Any], before: Mapping[str, Any] | None, *, refresh: bool) -> dict[str, str]:
    """Return the fingerprints to store with the config `saved`, by role.

    Those that were stored `before` are kept where the folder cannot be seen, and unless `refresh` also where its path
    is the same.
    """
    found: dict[str, str] = {}
    for role in _PATTERNS:
        source, stored = source_of(saved, role), (before or {}).get("fingerprints", {}).get(role)
        kept = stored if before and source_of(before, role) == source else None
        if value := (kept if kept and not refresh else _fingerprint(source, role) or kept):
            found[role] = value
    return found


def is_same(role: Role, before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Return whether two configs' JSON values name the same model, or the same tokenizer."""
    old, new = source_of(before, role), source_of(now, role)
    # A trainer may save its weights over those that the run began with, so a folder that stays is not compared.
    if old == new or not (os.path.isabs(old) and os.path.isabs(new)):
        return old == new or _is_unseen_folder(old, new)
    theirs = before.get("fingerprints", {}).get(role) or _fingerprint(old, role)
    if theirs and (ours := _fingerprint(new, role)):
        return theirs == ours
    if os.path.relpath(old, before["base"]) == os.path.relpath(new, now["base"]):
        return True  # The folder has moved or was copied along with its project.
    if os.path.exists(old) or Path(old).name != Path(new).name:
        return False
    log.warning("%s is taken for the run's %s, which was in %s: there is nothing to compare it with", new, role, old)
    return True


def _is_unseen_folder(old: str, new: str) -> bool:
    """Return whether one name is a folder's path, and the other is how a host without that folder reads the config."""
    path, name = (old, new) if os.path.isabs(old) else (new, old)
    return os.path.isabs(path) and not os.path.isabs(name) and Path(path).name == name


def _fingerprint(source: str, role: Role) -> str | None:
    """Return a digest of the names, sizes and sampled content of a folder's files, or None if it has none."""
    if not os.path.isabs(source):
        return None
    with suppress(OSError):
        files = sorted({file for pattern in _PATTERNS[role] for file in Path(source).glob(pattern) if file.is_file()})
        return _digest(files) if files else None
    return None


def _digest(files: Sequence[Path]) -> str:
    sizes, digest = [file.stat().st_size for file in files], hashlib.sha256()
    stride = max(_BLOCK_BYTES, sum(sizes) // _BLOCKS)
    for path, size in zip(files, sizes, strict=True):
        digest.update(b"%b %d\n" % (os.fsencode(path.name), size))
        with path.open("rb", buffering=0) as file:
            for start in range(0, size, stride):
                digest.update(os.pread(file.fileno(), _BLOCK_BYTES, start))
    return digest.hexdigest()[:32]
