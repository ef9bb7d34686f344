"""Transports carry a folder of safetensors from the trainer to the engines."""
