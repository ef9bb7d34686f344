"""Benchmarks of long agent episodes, on the `sim` engine with a real tokenizer and chat template."""
