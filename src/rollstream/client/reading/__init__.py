"""The parts of a reader: what it warns of, and how it goes back, skips lost groups and follows a moved model."""
