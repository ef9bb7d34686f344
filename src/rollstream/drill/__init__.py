"""`rollstream drill`: injects faults into a real stack under load, and checks what a reader received."""
