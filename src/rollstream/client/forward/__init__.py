"""What a trainer uses around its forward pass, to reproduce the engine's logprobs and to check that it has."""
