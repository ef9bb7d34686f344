"""A fresh start: sets the run in a folder aside, whole, so that a new one can begin there."""
