"""The transformers engine, which needs no GPU."""
