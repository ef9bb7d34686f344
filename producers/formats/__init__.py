"""From bytes to records: the formats that task files come in, each read as a stream."""
