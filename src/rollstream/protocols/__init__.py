"""Translation between other APIs' requests and responses and our messages. Nothing here does I/O."""
