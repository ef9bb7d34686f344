"""General helpers that know nothing of rollouts."""
