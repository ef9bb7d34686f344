"""Who runs what, and when. `policy` decides with no I/O; `term` carries it out; `fleet` keeps the actors alive."""
