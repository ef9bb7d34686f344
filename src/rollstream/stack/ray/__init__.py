"""The Ray head and nodes that rollstream starts itself."""
