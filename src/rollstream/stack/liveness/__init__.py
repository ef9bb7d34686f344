"""Liveness: probing a process, and telling one that has frozen from one that is only slow."""
