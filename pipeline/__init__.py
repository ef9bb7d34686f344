"""The pipeline scores each finished group, applies the operators, records its outcome, and archives the log."""
