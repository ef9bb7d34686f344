"""`rollstream check`: tests a config's tasks, template and rewards with no services and no model weights."""
