"""Episodes in progress whose turns are kept in Redis."""
