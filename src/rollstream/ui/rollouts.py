"""The data behind the rollout browser: pages of outcomes, newest first, and one group token by token."""

import asyncio
from functools import cache
from typing import Any

import numpy as np

from rollstream.errors import UnavailableError
from rollstream.rendering.tokenizer import Tokenizer
from rollstream.store.log.history import History
from rollstream.util.logs import redact
from rollstream.wire import Experience, Group, Ids
from rollstream.wire.journal import Outcome

_PAGE_SIZE = 50
_WINDOW = 256
_MAX_RECORDS_SEARCHED = 50_000
_MAX_TOKENS_PER_CHARACTER = 4


async def search(history: History, before: int, outcome: str, text: str) -> dict[str, Any]:
    """Return a page of the outcomes before journal position `before`, filtered by `outcome` and `text`.

    `text` is searched for in task and batch ids. The result's `older` is the next page's `before`, or None.
    """
    found: list[Outcome] = []
    end, floor = before - 1, max(0, before - _MAX_RECORDS_SEARCHED)
    while end > floor and len(found) <= _PAGE_SIZE:
        start = max(floor, end - _WINDOW)
        try:
            window = await _outcomes(history, start, end)
        except UnavailableError:
            if not found:
                raise
            break
        found += [
            record
            for record in reversed(window)
            if outcome in ("", record.outcome) and (text in record.task_id or text in record.batch)
        ]
        end = start
        await asyncio.sleep(0)
    older = found[_PAGE_SIZE - 1].position if len(found) > _PAGE_SIZE else end + 1 if end else None
    return {"rows": [row(record) for record in found[:_PAGE_SIZE]], "older": older}


async def outcome_at(history: History, position: int) -> Outcome | None:
    return next(iter(await _outcomes(history, position - 1, position)), None)


async def _outcomes(history: History, after: int, end: int) -> list[Outcome]:
    """Return the outcomes whose journal positions are above `after` and at most `end`."""
    found = []
    while after < end and (records := await history.records(after)):
        found += [record for record in records if isinstance(record, Outcome) and record.position <= end]
        after = records[-1].position
    return found


def row(outcome: Outcome) -> dict[str, Any]:
    """Describe an outcome for the browser's list."""
    summary = outcome.summary
    return {
        "position": outcome.position,
        "task": outcome.task_id,
        "batch": outcome.batch,
        "outcome": outcome.outcome,
        "reason": redact(outcome.reason),
        "reward": sum(summary.rewards) / len(summary.rewards) if summary.rewards else None,
        "length": summary.tokens / summary.samples if summary.samples else None,
    }


def group_detail(group: Group, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """Describe a group token by token. Without a tokenizer, the page shows ids beside the stored text."""
    task = group.task
    return {
        "messages": [{"role": str(m.get("role")), "content": str(m.get("content") or "")} for m in task.messages],
        "reference": task.reference,
        "experiences": [_experience(experience, tokenizer) for experience in group.experiences],
    }


def _experience(experience: Experience, tokenizer: Tokenizer | None) -> dict[str, Any]:
    return {
        "sample": experience.sample,
        "turn": experience.turn,
        "reward": experience.reward,
        "advantage": experience.advantage,
        "finish_reason": experience.finish_reason,
        "metrics": experience.metrics,
        "response": experience.response,
        "prompt_length": experience.prompt_length,
        "prompt": tokenizer.decode(experience.prompt_ids, special=True) if tokenizer else None,
        "ids": experience.response_ids.tolist(),
        "pieces": pieces(tokenizer, experience.tokens, experience.prompt_length) if tokenizer else None,
        "logprobs": experience.logprobs.tolist(),
        "mask": experience.action_mask.tolist(),
        "versions": experience.versions.tolist(),
    }


def pieces(tokenizer: Tokenizer, tokens: Ids, first: int) -> list[str]:
    """Return the text of each token from `first` on. A character split over several tokens goes to the last of them."""
    ids = tuple(tokens.tolist())

    @cache
    def decode(window_ids: tuple[int, ...]) -> str:
        return tokenizer.decode(np.array(window_ids, np.int32), special=True)

    # Each piece is decoded together with the one before, since some tokenizers drop a space at the start of a text.
    texts, start, shown = [], max(0, first - 1), first
    for end in range(first + 1, len(ids) + 1):
        before, after = decode(ids[start:shown]), decode(ids[start:end])
        if after.endswith("\ufffd") and end - shown < _MAX_TOKENS_PER_CHARACTER and end < len(ids):
            texts.append("")
        else:
            texts.append(after[len(before) :] if after.startswith(before) else decode(ids[shown:end]))
            start, shown = shown, end
    return texts
