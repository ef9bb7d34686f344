"""Inference engines behind one protocol, the actor that hosts one, and the client through which they are called."""
