"""The dashboard: a read-only page, its JSON, and Prometheus metrics."""
