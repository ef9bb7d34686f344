"""Builds the engine that a config names, and imports only that one."""

from importlib import import_module
from importlib.util import find_spec

from rollstream.config.engine import EngineConfig
from rollstream.engines.common import check_model
from rollstream.engines.protocol import Engine
from rollstream.errors import InputError

# Each kind's module, class and required packages. The rollstream extra of the same name installs those packages.
_KINDS = {
    "vllm": ("rollstream.engines.vllm.engine", "VllmEngine", ["vllm"]),
    "transformers": ("rollstream.engines.transformers.engine", "TransformersEngine", ["torch", "transformers"]),
    "openai": ("rollstream.engines.openai.engine", "OpenAIEngine", ["transformers"]),
    "sim": ("rollstream.engines.sim", "SimEngine", []),
}


def resolve_kind(config: EngineConfig, has_gpu: bool) -> str:
    """Return the config's kind of engine, with `auto` resolved for this machine."""
    if config.kind != "auto":
        return config.kind
    return "vllm" if has_gpu and find_spec("vllm") else "transformers"


def check_engine(config: EngineConfig) -> None:
    """Raise InputError for any problem that shows quickly on the engine's machine, without loading the model."""
    if config.kind == "sim":
        make_engine(config)
        return
    _require_packages(resolve_kind(config, has_gpu=False))
    check_model(config)
    if config.url:
        from rollstream.engines.openai.server import check_reachable

        check_reachable(config.url)


def _require_packages(kind: str) -> None:
    for package in _KINDS[kind][2]:
        if not find_spec(package):
            raise InputError(f"the {kind} engine needs {package}: install rollstream with its [{kind}] extra")


def make_engine(config: EngineConfig, has_gpu: bool = False) -> Engine:
    _require_packages(kind := resolve_kind(config, has_gpu))
    module, name, _ = _KINDS[kind]
    engine: Engine = getattr(import_module(module), name)(config)
    return engine
