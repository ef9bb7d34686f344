"""The capabilities that an engine declares, and the refusal of a config or a request that needs another."""

from collections.abc import Iterator, Sequence

from rollstream.config import Config
from rollstream.config.root import POLICY
from rollstream.engines.protocol import EngineInfo, Request
from rollstream.errors import InputError, PermanentError
from rollstream.util.loading import suggest
from rollstream.wire import Sampling
from rollstream.wire.media import Media

_DEFAULTS = Sampling()
SETTINGS = frozenset(Sampling.__struct_fields__) - {"max_tokens"}
"""The capabilities that are named after a sampling setting. An engine without one gets only the setting's default."""
_KNOWN = SETTINGS.union(
    ("constraint", "grammar", "image", "routed_experts", "score_top_logprobs", "chunks", "sleep", "adapter")
)
_UNUSED_WHEN_GREEDY = ("temperature", "top_k", "top_p", "min_p")


def uses_adapters(config: Config, model: str) -> bool:
    """Return whether the run publishes adapters to this model's engines."""
    return model == POLICY and config.training is not None and config.training.weights == "adapter"


class Capabilities:
    """What one started engine can do."""

    def __init__(self, kind: str, info: EngineInfo) -> None:
        self._kind, self._declared, self._remedies = kind, frozenset(info.capabilities), info.remedies
        for name in sorted(self._declared - _KNOWN):
            raise InputError(f"the engine {kind!r} declares an unknown capability {name!r}: {suggest(name, _KNOWN)}")
        self._lacking_settings = sorted(SETTINGS - self._declared)

    def __contains__(self, name: str) -> bool:
        return name in self._declared

    def check_config(self, config: Config, model: str) -> None:
        """Raise InputError if the config asks more of this model's engine than it can do."""
        if config.engines[model].colocate and "sleep" not in self:
            raise InputError(f"engine.colocate: {self._refusal('sleep')}")
        if uses_adapters(config, model) and "adapter" not in self:
            raise InputError(f"training.weights: {self._refusal('adapter')}")
        if config.engines[model].routed_experts and "routed_experts" not in self:
            raise InputError(f"engine.routed_experts: {self._refusal('routed_experts')}")
        if config.engines[model].processor_kwargs and "image" not in self:
            raise InputError(f"engine.processor_kwargs: {self._refusal('image')}")
        for use in config.pipeline.operators if "score_top_logprobs" not in self else ():
            if use.use == "teacher" and use.args.get("model", "teacher") == model and use.args.get("top_logprobs"):
                raise InputError(f"`top_logprobs` of the operator {use.name!r}: {self._refusal('score_top_logprobs')}")
        if model == POLICY:
            for overrides in [source.sampling for source in config.sources] or [{}]:
                for name in self._unmet_settings(Sampling(**config.sampling.model_dump() | overrides)):
                    raise InputError(f"sampling.{name}: {self._refusal(name)}")

    def check_request(self, request: Request) -> None:
        """Raise PermanentError if the request asks more of the engine than it can do."""
        if self._lacking_settings:
            for name in self._unmet_settings(request.sampling):
                raise PermanentError(self._refusal(name))
        if request.constraint and "constraint" not in self:
            raise PermanentError(self._refusal("constraint"))
        if request.constraint and request.constraint.grammar and "grammar" not in self:
            raise PermanentError(f"a schema cannot be used beside `tools`: {self._refusal('grammar')}")
        self._check_media(request.media)

    def check_score(self, top_logprobs: int, media: Sequence[Media]) -> None:
        """Raise PermanentError if the engine cannot score with these arguments."""
        if top_logprobs and "score_top_logprobs" not in self:
            raise PermanentError(self._refusal("score_top_logprobs"))
        self._check_media(media)

    def _check_media(self, media: Sequence[Media]) -> None:
        for one in media:
            if one.kind not in self:
                raise PermanentError(self._refusal(one.kind))

    def _unmet_settings(self, sampling: Sampling) -> Iterator[str]:
        for name in self._lacking_settings:
            value, default = getattr(sampling, name), getattr(_DEFAULTS, name)
            if (value or default) and value != default and (sampling.temperature or name not in _UNUSED_WHEN_GREEDY):
                yield name

    def _refusal(self, name: str) -> str:
        remedy = self._remedies.get(name, "do without it, or use an engine that has it")
        return f"the engine {self._kind!r} lacks the capability {name!r}: {remedy}"
