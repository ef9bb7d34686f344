"""Starts and supervises a run's services on one machine, with an embedded Redis and a local Ray."""
