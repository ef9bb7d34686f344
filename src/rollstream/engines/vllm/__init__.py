"""The vLLM engine, which runs `AsyncLLM` inside the engine's actor."""
