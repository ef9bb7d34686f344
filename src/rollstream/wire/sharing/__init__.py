"""The tables by which a group stores once the arrays and messages that its experiences have in common."""
