"""Metrics and run status: reducers, eval scores, Prometheus, and the diagnosis of what a run is waiting for."""
