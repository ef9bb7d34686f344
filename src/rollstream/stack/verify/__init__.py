"""`rollstream verify`: finds the damage in a run's folder, and repairs it."""
