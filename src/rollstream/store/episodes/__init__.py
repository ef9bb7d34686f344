"""Episodes in progress: their journals, and the mailboxes of those that outside agents play."""
