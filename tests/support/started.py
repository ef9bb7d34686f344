"""Starts an engine by itself, with no actor and no run."""

import os
from contextlib import asynccontextmanager
from unittest import mock

from rollstream.config.engine import EngineConfig
from rollstream.engines.registry import make_engine

EVERY_CASE = bool(os.environ.get("ROLLSTREAM_TEST_ALL"))
"""Whether to run the cases that are left out of CI, since vLLM takes half a minute to start for each."""


@asynccontextmanager
async def started(model, kind="transformers", uses_adapters=False, **settings):
    engine = make_engine(EngineConfig(kind=kind, model=str(model), **settings))
    engine.uses_adapters = uses_adapters
    try:
        with mock.patch.dict(os.environ):  # vLLM sets variables that other tests' processes should not inherit.
            await engine.start()
        yield engine
    finally:
        await engine.close()
