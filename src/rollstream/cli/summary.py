"""What `run` prints: a line of progress, and a summary at the end."""

import shlex
import time
from collections.abc import Sequence
from typing import Any

from rollstream.config import Config
from rollstream.store import Store
from rollstream.store.history import History
from rollstream.store.ledger import Ledger
from rollstream.wire import decode_group

_BAR = 20


class Pace:
    """Tokens a second since this command's first task began to run, so neither loading nor earlier runs count."""

    def __init__(self, ledger: Ledger) -> None:
        self._before = sum(ledger.tokens.values())
        self._began: float | None = None
        self._looked = time.monotonic()
        self.tokens, self.seconds = 0, 0.0

    def update(self, account: dict[str, Any]) -> None:
        now, tokens = time.monotonic(), sum(account["tokens"].values()) - self._before
        up = {process["role"] for process in account["processes"] if process.get("state", "up") == "up"}
        if self._began is None and (tokens or (account["running"] and {"engine", "runner"} <= up)):
            self._began = self._looked
        if self._began is not None and tokens > self.tokens:
            self.tokens, self.seconds = tokens, now - self._began
        self._looked = now

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0


def progress_line(account: dict[str, Any], pace: Pace) -> str:
    done, total = account["submitted"] - account["pending"], account["submitted"]
    filled = _BAR * done // max(total, 1)
    parts = [f"[{'#' * filled}{'.' * (_BAR - filled)}] {done:,}/{total:,} tasks"]
    if account["outcomes"]["dead"]:
        parts.append(f"{account['outcomes']['dead']:,} dead")
    if account["mean_reward"] is not None:
        parts.append(f"reward {account['mean_reward']:.2f}")
    if pace.rate:
        parts.append(f"{pace.rate:,.0f} tokens/s")
    return " | ".join([*parts, account["waiting_for"]])


async def summary(store: Store, history: History, pace: Pace, config: Config, arguments: Sequence[str]) -> str:
    ledger = await store.ledger()
    outcomes = ", ".join(f"{count:,} {name}" for name, count in ledger.outcomes.items() if count)
    rows = [("Tasks", f"{ledger.submitted:,}: {outcomes}")]
    if ledger.mean_reward is not None:
        rows.append(("Mean reward", f"{ledger.mean_reward:.3f} over {sum(ledger.samples.values()):,} samples"))
    speed = f"{pace.rate:,.0f} tokens/s ({pace.tokens:,} tokens in {pace.seconds:.1f} s)"
    rows.append(("Speed", speed if pace.tokens else "nothing was generated this time"))
    if ledger.offset:
        group = decode_group((await history.groups_at([1]))[0])
        best = max(group.experiences, key=lambda experience: experience.reward or 0)
        asked = str(group.task.messages[-1].get("content")) if group.task.messages else group.task_id
        rows += [("Sample", _short(asked)), ("", f"-> {_short(best.response)}  (reward {best.reward})")]
    if ledger.outcomes["dead"]:
        first = (await store.batches.dead())[0]
        rows.append(("First dead", f"task {first.task_id!r}: {_short(first.reason)}"))
    path, overrides = shlex.quote(arguments[0]), "".join(f" {shlex.quote(word)}" for word in arguments[1:])
    rows += [("Data", str(config.dir)), ("Next", f"rollstream export {path} rollouts.parquet{overrides}")]
    rows.append(("", f"rollstream status {path}{overrides}"))
    return "\n".join(f"{label:<13}{text}" for label, text in rows)


def _short(text: str) -> str:
    flat = " ".join(text.split())
    return flat if len(flat) <= 200 else flat[:197] + "..."
