"""`rollstream check --engine`: proof that the real engine gives true logprobs, also after weight updates."""
