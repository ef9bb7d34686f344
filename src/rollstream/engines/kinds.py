"""Makes the engine that a config names, importing only that one."""

from importlib import import_module
from importlib.util import find_spec

from rollstream.config.engine import EngineConfig
from rollstream.engines.protocol import Engine
from rollstream.errors import InputError

# Each kind's class, and the package that it needs, which is also the name of our extra.
_KINDS = {
    "vllm": ("rollstream.engines.vllm", "VllmEngine", "vllm"),
    "transformers": ("rollstream.engines.transformers", "TransformersEngine", "transformers"),
    "openai": ("rollstream.engines.openai", "OpenAIEngine", "transformers"),
    "sim": ("rollstream.engines.sim", "SimEngine", "numpy"),
}


def resolve_kind(config: EngineConfig, has_gpu: bool) -> str:
    if config.kind != "auto":
        return config.kind
    return "vllm" if has_gpu and find_spec("vllm") else "transformers"


def make_engine(config: EngineConfig, has_gpu: bool = False) -> Engine:
    kind = resolve_kind(config, has_gpu)
    module, name, needs = _KINDS[kind]
    if not find_spec(needs):
        raise InputError(f"the {kind} engine needs {needs}: install rollstream with its [{kind}] extra")
    engine: Engine = getattr(import_module(module), name)(config)
    return engine
