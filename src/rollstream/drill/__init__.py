"""`rollstream drill`: faults against a real stack under load, judged by what a reader was given."""
