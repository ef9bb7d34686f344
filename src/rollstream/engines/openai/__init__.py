"""The engine that calls an OpenAI-compatible server, such as `vllm serve`."""
