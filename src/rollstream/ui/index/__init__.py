"""An index of a run's outcomes in a temporary SQLite file, and the lists, curves and searches that it answers."""
