"""Decides a scored group's verdict: delivered, evaluated, filtered or dead."""

import asyncio
from functools import partial

from rollstream.config import Config
from rollstream.errors import FormatError
from rollstream.monitoring.reduce import mean_logprob, summarize
from rollstream.pipeline.operators.chain import Chain
from rollstream.pipeline.raw import RawCopy
from rollstream.store.blobs.reference import SCRIPT_BYTES
from rollstream.store.tasks.results import Result, Verdict
from rollstream.wire import Group, decode_group
from rollstream.wire.codec import Payload
from rollstream.wire.failure import Failure, FailureError
from rollstream.wire.journal import GroupLayout
from rollstream.wire.limits import encode_within

Decision = tuple[Verdict, Payload]
"""A verdict with the encoded group to keep, which is empty if there is none."""


def dead(result: Result, error: BaseException) -> Decision:
    """Return the decision that dead-letters a result. The store keeps its samples for a retry, if it has room."""
    failure = Failure.of(error)
    return Verdict(result.id, result.seq, "dead", failure.message, failure.traceback), b""


async def decide(config: Config, chain: Chain, raw: RawCopy | None, result: Result, group: Group) -> Decision:
    """Apply the operators to a training group, and return any group's verdict with its payload.

    The summary describes the group before the operators, so pass rates and counts do not depend on them.
    """
    if raw:
        raw.save(group)
    summary = summarize(group)
    verdict = Verdict(result.id, result.seq, "delivered" if group.kind == "train" else "evaluated", summary=summary)
    if group.kind == "train":
        outcome = await chain.apply(group)
        if isinstance(outcome, str):
            verdict.outcome, verdict.reason = "filtered", outcome
        else:
            group = outcome
        if group.experiences and not chain.only_advantages:
            after = summarize(group).metrics
            if verdict.outcome == "delivered" and after.get("reward") != summary.metrics.get("reward"):
                summary.reward_after_operators = after.get("reward")
            summary.metrics = after | summary.metrics
    else:
        chain.check_eval(group)
    if verdict.outcome == "filtered":
        return verdict, b""
    if not config.pipeline.keep_text:
        for experience in group.experiences:
            experience.response, experience.messages = "", []
            experience.reasoning, experience.parsed_content = "", None
    encode = partial(encode_within, group, config.pipeline.max_group_bytes)
    # Copying gigabytes on the event loop would stop the small groups, and let other workers take over its claims.
    payload = await asyncio.to_thread(encode) if result.size > SCRIPT_BYTES else encode()
    if verdict.outcome == "delivered":
        verdict.layout, summary.logprob = GroupLayout.of(group), mean_logprob(group)
    if group.kind == "train" and not chain.runs_inline:
        # Encoding checks no types, and a group in the log that cannot be read would stop every reader at it.
        try:
            decode_group(payload)
        except FormatError as error:
            raise FailureError(Failure(f"an operator left a field of the wrong type: {error}")) from None
    return verdict, payload
