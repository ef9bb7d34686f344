"""Actors: what the services need of them, and the two kinds (on Ray, and in this process)."""
