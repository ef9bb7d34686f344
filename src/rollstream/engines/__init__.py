"""Inference engines behind one protocol, the actor that hosts one, and the pool through which they are called."""
