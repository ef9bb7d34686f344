"""Recovery: checkpoints, the checks of a resume, and restoring Redis from the run's folder."""
