"""A sample's journal, from which its model calls and recorded steps are answered when its workflow runs again."""
