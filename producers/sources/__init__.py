"""Task sources: files and data sets are read as rows, and rows are mapped to tasks."""
