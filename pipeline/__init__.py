"""From the results stream to the log: whole groups, their advantages and outcomes, and the archive."""
