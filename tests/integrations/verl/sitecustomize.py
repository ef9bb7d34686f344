"""Shortens the start of verl's dozen processes, which collect garbage for much of the time that they import torch."""

import gc

gc.set_threshold(200_000, 20, 20)
