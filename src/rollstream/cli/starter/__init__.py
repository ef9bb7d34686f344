"""The files that `rollstream init` writes."""
