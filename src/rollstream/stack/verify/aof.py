"""Checks and mends the embedded server's append-only files (AOF), which are a manifest, a base and the later writes.

The server's own binary does the checking. Commands in an AOF have no checksum, so only a broken structure is found.
"""

import os
import re
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rollstream.errors import DamagedError, FormatError, RollstreamError
from rollstream.stack.embedded import server_binary
from rollstream.stack.supervision.supervisor import Supervisor
from rollstream.stack.verify.aside import Aside
from rollstream.util.files import atomic, sync

_MANIFEST = "appendonly.aof.manifest"
_ENTRY = re.compile(r"file (appendonly\.aof\.(\d+)\.(?:base|incr)\.(?:aof|rdb)) seq \2 type ([bih])(?: \w+ \w+)*\n")
_GOOD_BYTES = re.compile(r"ok_up_to=(\d+)")
_RDB_SIGNATURE = re.compile(rb"REDIS\d{4}|VALKEY\d{3}")
_LOAD_FAILURE = re.compile(r"append.only|\baof\b|\brdb\b|bug report", re.IGNORECASE)
_OTHER_CAUSE = re.compile(r"permission denied|no space|make room|out of memory", re.IGNORECASE)


@dataclass(frozen=True)
class AofDamage:
    """What is wrong with the server's files, and how to keep the most of them."""

    message: str
    mend: Callable[[Aside], None]


def find_damage(data: Path, *, live: bool = False) -> AofDamage | None:
    """Return the first damage in the server's folder. On a `live` server, the last write may be under way."""
    folder = data / "appendonlydir"
    if not folder.is_dir() or not any(folder.iterdir()):
        return None
    manifest = folder / _MANIFEST
    lines = manifest.read_text(errors="replace").splitlines(keepends=True) if manifest.exists() else []
    entries = [entry for line in lines if (entry := _ENTRY.fullmatch(line))]
    names = [entry[1] for entry in entries if entry[3] != "h"]
    if not names or len(entries) < len(lines) or entries[-1][3] != "i":
        return _without_manifest(data, f"{_name(manifest)} is {'damaged' if manifest.exists() else 'missing'}")
    if lacking := [name for name in names if not (folder / name).exists()]:
        return _without_manifest(data, f"{_name(folder / lacking[0])} is missing, though the manifest lists it")
    *earlier, last = (folder / name for name in names)
    for path in earlier:
        if _check(path) is not None:
            return unusable(data, f"{_name(path)} is damaged")
    size = last.stat().st_size
    if (output := _check(last)) is None:
        return None
    good = int(analysed[1]) if (analysed := _GOOD_BYTES.search(output)) else None
    if live and last.stat().st_size > size and (good or 0) >= size:
        return None
    if good is None:
        return unusable(data, f"{_name(last)} is damaged")

    def truncate(aside: Aside) -> None:
        aside.copy(last)
        os.truncate(last, good)
        sync(last)

    how = "ends in zeros" if _ends_in_zeros(last) else "is damaged or cut short"
    return AofDamage(f"{_name(last)} {how}: only the first {good:,} of its {size:,} bytes can be loaded", truncate)


def _check(path: Path) -> str | None:
    """Return what the checker says of a file that is damaged, or None if it is sound."""
    if path.suffix == ".aof" and not path.stat().st_size:
        return None
    # The server becomes a checker when it is called by that name, and without `--fix` it writes nothing. Files are
    # given one by one, since Valkey 9 takes its own base for damaged when it is given the manifest.
    command = [f"redis-check-{path.suffix[1:]}", str(path)]
    done = subprocess.run(command, executable=server_binary(), capture_output=True, check=False)
    if done.returncode == 0:
        return None
    output = (done.stdout + done.stderr).decode(errors="replace").replace(str(path), path.name)
    if _OTHER_CAUSE.search(output):
        raise RollstreamError(f"cannot check {path}: {output.strip().splitlines()[-1]}")
    with path.open("rb") as file:
        if _RDB_SIGNATURE.match(file.read(9)) and re.search("RDB format version|Wrong signature", output):
            raise FormatError(
                f"{server_binary()} cannot read the format of {_name(path)}: use the server that wrote it, or move "
                "redis/ out of the run's folder to restore the run from its archive"
            )
    return output


def unusable(data: Path, what: str) -> AofDamage:
    return AofDamage(f"{what}, so nothing in {data.name}/ can be loaded", lambda aside: aside.move(data))


def refusal(supervisor: Supervisor) -> str:
    """Describe files that the checker passes and the server refuses, with the last line of the server's log."""
    return f"Redis refuses its files ({supervisor.log_tail('redis').rpartition(' | ')[2].rpartition(' # ')[2]})"


def is_load_failure(supervisor: Supervisor) -> bool:
    """Return whether the server has exited over the content of its files."""
    said = supervisor.log_tail("redis") if str(supervisor.failure).startswith("redis ") else ""
    return bool(_LOAD_FAILURE.search(said)) and not _OTHER_CAUSE.search(f"{said} {supervisor.failure}")


@contextmanager
def naming_damage(data: Path, supervisor: Supervisor) -> Iterator[None]:
    """Turn the error of a server that cannot load its files into one that names the damage and the remedy."""
    try:
        yield
    except RollstreamError as error:
        if error is not supervisor.failure or not is_load_failure(supervisor):
            raise
        found = find_damage(data)
        what = found.message if found else refusal(supervisor)
        raise DamagedError(f"in {data.parent}, {what}") from None


def _without_manifest(data: Path, what: str) -> AofDamage:
    """Return the damage of a manifest. It is written again only where no other files could be meant."""
    folder = data / "appendonlydir"
    bases, later = (list(folder.glob(f"appendonly.aof.*.{kind}")) for kind in ("base.???", "incr.aof"))
    numbers = {path.name.split(".")[2] for path in (*bases, *later)}
    if not len(bases) == len(later) == len(numbers) == 1:
        return unusable(data, what)
    (number,) = numbers

    def rewrite(aside: Aside) -> None:
        aside.copy(folder / _MANIFEST)
        with atomic(folder / _MANIFEST) as file:
            file.write(f"file {bases[0].name} seq {number} type b\nfile {later[0].name} seq {number} type i\n".encode())

    return AofDamage(what, rewrite)


def _ends_in_zeros(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() == b"\0"


def _name(path: Path) -> str:
    """Return a file's path within the run's folder, which is the same in a temporary copy."""
    return "/".join(path.parts[-3:])
