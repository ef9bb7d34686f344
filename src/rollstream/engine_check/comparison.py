"""Compares an engine's logprobs with a forward pass, at the start and after each of two weight updates."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from rollstream.check.findings import Finding, Status
from rollstream.config import Config
from rollstream.engine_check import limits
from rollstream.engine_check.scratch_run import ScratchRun, scratch_run
from rollstream.errors import RollstreamError, describe
from rollstream.monitoring.waiting import Wait
from rollstream.rendering.images import ImageProcessor
from rollstream.util.aio import race
from rollstream.util.formatting import size
from rollstream.wire import Experience, Floats
from rollstream.wire.weights import ModelSpec

log = logging.getLogger(__name__)

_UPDATES = 2
"""A process's first publication is never a delta, and only a second adapter has one to replace."""
_WANTED_MOVE, _LEAST_MOVE = 15, 5
"""How far a change should move the logprobs, and how far it must for the update to be proved, in tolerances."""
_MAX_CHANGES = 6


async def check_real_engine(config: Config) -> list[Finding]:
    """Start the config's engine in a run of its own, test it, and return what was found."""
    check = _EngineCheck(config)
    if reason := await limits.why_not_start(config):
        check.report("not_checked", "engine", reason)
        return check.findings
    try:
        async with scratch_run(config) as run:
            await race(run.stack.failed(), check.run(run))
    except RollstreamError as error:
        kind, failure = check.stage
        check.report("error", kind, f"{failure}: {error}")
    else:
        for part in limits.left_out(config):
            check.report("not_checked", "engine", part)
    return check.findings


class _NoForwardPassError(Exception):
    """This process cannot compute the reference, which says nothing about the engine."""


@contextmanager
def _forward_pass() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = describe(error).splitlines()[0]
        raise _NoForwardPassError(f"transformers cannot run or change the model on this CPU: {cause}") from error


class _EngineCheck:
    """The steps of the check. Those that use torch run on a thread, since the event loop supervises the run."""

    _model: Any
    _dtype: str
    _samples: list[Experience]
    _exact: Floats
    """The logprobs of `_samples` by a forward pass of the weights that the engine should have."""
    _tolerance: float

    def __init__(self, config: Config) -> None:
        self._config = config
        self._adapter = bool(config.training and config.training.weights == "adapter")
        self._quantisation_gap = 0.0
        self._processor: ImageProcessor | None = None
        self.findings: list[Finding] = []
        self.stage = "engine", "it does not start"
        """The kind of finding that an error is from now on, and the start of its message."""

    def report(self, status: Status, kind: str, message: str, remedy: str | None = None) -> None:
        self.findings.append(Finding(status, kind, "engine", message, remedy=remedy))

    async def run(self, run: ScratchRun) -> None:
        log.info("Starting the engine.")
        wait = Wait(run.stack.store, "the engine to start", None)
        while not (model_spec := await run.stack.store.weights.model_spec()):
            await wait.check()
            await asyncio.sleep(0.1)
        self.stage = "engine", "it does not generate"
        if model_spec.images:
            self._processor = ImageProcessor.of(self._config.engine)
        self._samples = await run.sample()
        dtype = model_spec.layout and model_spec.layout.dtype
        self._dtype = dtype or "bfloat16"
        precision = f"in {dtype}" if dtype else "in a dtype that it does not tell, so that bfloat16's tolerance applies"
        self.report("ok", "engine", f"{model_spec.kind} generates with {model_spec.model}, {precision}")
        try:
            if reason := limits.why_not_compare(model_spec.layout):
                raise _NoForwardPassError(reason)
            if not await self._check_start(model_spec):
                self.report("not_checked", "weight_update", "weight updates, since the logprobs are wrong before any")
            elif reason := limits.why_not_publish(self._config):
                self.report("not_checked", "weight_update", f"weight updates: {reason}")
            else:
                for _ in range(_UPDATES):
                    if not await self._check_update(run):
                        break
            if model_spec.images and not any(each.media for each in self._samples):
                self.report("not_checked", "logprobs", "logprobs after an image, since the first tasks have none")
        except _NoForwardPassError as error:
            compared = any(finding.kind == "logprobs" for finding in self.findings)
            what = "weight updates" if compared else "logprobs and weight updates"
            self.report("not_checked", "weight_update" if compared else "logprobs", f"{what}: {error}")

    async def _check_start(self, model_spec: ModelSpec) -> bool:
        """Compare the first samples with the model's own weights, and return whether the check can go on."""
        log.info("Running a forward pass on the CPU.")
        layout, args = model_spec.layout, self._config.engine.args
        await asyncio.to_thread(self._load, layout.dtype if layout else None)
        gap = await asyncio.to_thread(self._compare)
        if gap <= self._tolerance:
            self.report("ok", "logprobs", self._verdict(gap))
            return True
        quantised = (layout and layout.quantization) or args.get("kv_cache_dtype", "auto") != "auto"
        if quantised and np.isfinite(gap):
            remedy = (
                "Quantisation may explain it. A trainer will see this gap, so correct for it with importance weights."
            )
            self.report("warning", "logprobs", self._verdict(gap), remedy)
            self._quantisation_gap, self._tolerance = gap, self._tolerance + 2 * gap
            return True
        remedy = (
            "Check that the server runs `engine.model`, unquantised."
            if self._config.engine.url
            else "Take out any of `engine.args` that change the model's output, or try another `engine.kind`."
        )
        self.report("error", "logprobs", self._verdict(gap), remedy)
        return False

    async def _check_update(self, run: ScratchRun) -> bool:
        """Publish changed weights and compare new samples with them. Return whether they agree."""
        log.info("Changing and publishing the weights, %d of %d.", run.step, _UPDATES)
        moved = await asyncio.to_thread(self._change, run.step)
        self.stage = "weight_update", f"update {run.step} fails"
        publication = await run.client.publish_weights(self._model, step=run.step)
        self._samples = await run.sample()
        gap = await asyncio.to_thread(self._compare)
        config = run.stack.config
        assert config.training
        sent = f"{publication.kind}, {size(publication.bytes)} by {config.training.transport}"
        woken = ", to a sleeping engine" if config.engine.colocate else ""
        update = f"update {publication.version} ({sent}{woken}, {publication.seconds:.1f} s)"
        message = f"{update} moved logprobs by {moved:.2f}. After it, {self._verdict(gap)}"
        remedy = "Do not train with this set-up. Try another `training.weights` or `engine.kind`, and report this."
        versions = {int(version) for each in self._samples for version in each.versions}
        if versions != {publication.version}:
            self.report("error", "weight_update", f"after {update}, tokens have versions {sorted(versions)}", remedy)
        elif not gap <= self._tolerance:
            self.report("error", "weight_update", f"{message}: some of the engine's weights are stale or wrong", remedy)
        elif moved < _LEAST_MOVE * self._tolerance:
            self.report("warning", "weight_update", f"{message}, but so small a change could hide a stale layer")
        else:
            self.report("ok", "weight_update", message)
        agrees = self.findings[-1].status != "error"
        if publication.version == _UPDATES and publication.kind != config.training.weights:
            self.report("not_checked", "weight_update", f"a {config.training.weights}, since none was sent")
        return agrees

    def _verdict(self, gap: float) -> str:
        tokens = sum(len(each.response_ids) for each in self._samples)
        figures = f"{gap:.2g} on average, {'within' if gap <= self._tolerance else 'beyond'} the {self._tolerance:.2g}"
        if after_images := sum(len(each.response_ids) for each in self._samples if each.media):
            parts = f"{tokens - after_images} logprobs after text and {after_images} after an image"
            return f"{parts} differ from a forward pass by at most {figures} that rounding explains"
        return f"{tokens} logprobs differ from a forward pass by {figures} that rounding explains"

    @_forward_pass()
    def _load(self, dtype: str | None) -> None:
        from rollstream.engine_check.reference import load_model

        self._model = load_model(self._config.engine, dtype, images=self._processor is not None)

    @_forward_pass()
    def _compare(self) -> float:
        """Run the forward pass of the samples, set the tolerance, and return the engine's mean gap."""
        from rollstream.engine_check.reference import logprobs_of, mean_gaps, tolerance_of

        self._exact = logprobs_of(self._model, self._samples, self._processor)
        self._tolerance = tolerance_of(self._model, self._samples, self._processor, self._exact, self._dtype)
        self._tolerance += 2 * self._quantisation_gap
        if not np.isfinite(self._tolerance + self._exact.sum()):
            raise FloatingPointError(f"its activations overflow {self._dtype}")
        return max(mean_gaps(self._samples, np.concatenate([each.logprobs for each in self._samples]), self._exact))

    @_forward_pass()
    def _change(self, update: int) -> float:
        """Change the weights until the last samples' logprobs have moved far enough, and return by how much."""
        from rollstream.engine_check import changes
        from rollstream.engine_check.reference import logprobs_of, mean_gaps

        if self._adapter and update == 1:
            self._model = changes.with_adapter(self._model, self._config.engine.args.get("max_lora_rank"))
        change = changes.change_adapter if self._adapter else changes.change_weights
        for attempt in range(_MAX_CHANGES):
            change(self._model, update * _MAX_CHANGES + attempt)
            changed = logprobs_of(self._model, self._samples, self._processor)
            if (moved := min(mean_gaps(self._samples, changed, self._exact))) >= _WANTED_MOVE * self._tolerance:
                break
        return moved
