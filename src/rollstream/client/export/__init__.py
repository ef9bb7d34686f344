"""`rollstream export`: a run's experiences as JSONL or Parquet."""
