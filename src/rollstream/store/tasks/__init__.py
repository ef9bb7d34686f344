"""Tasks in Redis, from submission through leases and scoring to their outcome in the ledger."""
