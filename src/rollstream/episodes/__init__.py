"""Episodes: turns are sampled and recorded token for token, then become graded experiences."""
