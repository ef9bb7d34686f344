"""The Ray actors. A runner turns leases into commits, many workflows at once, and holds no model."""
