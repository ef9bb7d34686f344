"""What a workflow is written against, and how one is loaded and run."""
