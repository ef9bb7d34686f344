"""What the commands print: progress, the status report and the final summary."""
