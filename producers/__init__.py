"""Producers read task files and submit their tasks to a run in batches."""
