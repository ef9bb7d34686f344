"""The summary that `rollstream run` prints at the end."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean

from rollstream.cli.display.pace import Pace
from rollstream.cli.handlers.dead import describe_briefly
from rollstream.client.evals import evaluations
from rollstream.config import Config
from rollstream.monitoring.data_quality import data_warnings
from rollstream.store import Store
from rollstream.store.log.archive import LostGroupError
from rollstream.store.log.history import History
from rollstream.store.tasks.ledger import Ledger
from rollstream.util.formatting import counted, one_line
from rollstream.util.logs import redact
from rollstream.wire import Group, decode_group
from rollstream.wire.journal import Outcome
from rollstream.wire.messages import labelled_text

Row = tuple[str, str]


async def summary(store: Store, history: History, pace: Pace, config: Config, arguments: Sequence[str]) -> str:
    """Return the summary's text. `arguments` are the user's config path and overrides, for the suggested commands."""
    ledger = await store.ledger()
    rows = _totals(ledger)
    if config.eval or ledger.outcomes["evaluated"]:
        found = await evaluations(config, store, history, wait=False)
        rows += [("" if index else "Eval", evaluation.line()) for index, evaluation in enumerate(found)]
    speed = f"{pace.rate:,.0f} tokens/s ({pace.tokens:,} tokens in {pace.seconds:.1f} s)"
    rows.append(("Speed", speed if pace.tokens else "no tokens were delivered this time"))
    with suppress(LostGroupError):
        if ledger.offset:
            rows += _example(decode_group((await history.groups_at([await _best_early_offset(history)]))[0]))
    commands = [("ui", []), ("export", ["rollouts.parquet"])]
    if ledger.outcomes["dead"]:
        rows.append(("First dead", describe_briefly((await store.batches.dead())[0])))
        commands.insert(0, ("dead list", []))
    if ledger.breaker:
        rows.append(("Stopped", ledger.breaker.explain().removeprefix("paused: ")))
    else:
        rows += [("Warning", warning.message) for warning in await data_warnings(store)]
    rows.append(("Data", str(config.dir)))
    for index, (command, extra) in enumerate(commands):
        rest = shlex.join([arguments[0], *extra, *arguments[1:]])
        rows.append(("" if index else "Next", redact(f"rollstream {command} {rest}")))
    return "\n".join(f"{label:<13}{text}" for label, text in rows)


def _totals(ledger: Ledger) -> list[Row]:
    counts = ledger.outcomes | {"pending": ledger.pending}
    outcomes = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    rows = [("Tasks", f"{ledger.submitted:,}: {outcomes}")]
    if ledger.mean_reward is not None:
        samples = sum(ledger.samples.values()) - ledger.samples["evaluated"]
        rows.append(("Mean reward", f"{ledger.mean_reward:.3f} over {counted(samples, 'sample')}"))
    lengths = {name: f"{ledger.tokens[name] / count:,.0f} tokens" for name, count in ledger.samples.items() if count}
    if lengths:
        named = (f"{length} where {name}" for name, length in lengths.items())
        rows.append(("Mean length", ", ".join(named if len(lengths) > 1 else lengths.values())))
    return rows


async def _best_early_offset(history: History) -> int:
    """Return the offset of the group with the highest mean reward in the journal's first page, or else 1.

    In a group that is mostly right, a rewarded reply is unlikely to be a lucky one.
    """
    outcomes = [r for r in await history.records(0) if isinstance(r, Outcome) and r.offset and r.summary.rewards]
    return max(outcomes, key=lambda outcome: fmean(outcome.summary.rewards)).offset if outcomes else 1


def _example(group: Group) -> list[Row]:
    """Return rows that show a group's prompt and its best reply, which among equals is one that finished."""
    best = max(group.experiences, key=lambda experience: (experience.reward or 0, experience.finish_reason == "stop"))
    prompt = labelled_text(group.task.messages[-1].get("content")) if group.task.messages else group.task_id
    answer = one_line(best.response) or f"({counted(len(best.response_ids), 'token')})"
    reward = "" if best.reward is None else f"  (reward {best.reward:g})"
    return [("Sample", one_line(prompt)), ("", f"-> {answer}{reward}")]
