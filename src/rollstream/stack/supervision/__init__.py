"""Process supervision: starting processes, restarting those that die, and ending them with all their children."""
