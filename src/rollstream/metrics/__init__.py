"""From samples to numbers: reducers, and the account of a run that `status` gives."""
