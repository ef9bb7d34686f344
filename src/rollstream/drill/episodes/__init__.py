"""`rollstream drill --episodes`: kills processes under long episodes, and counts what is generated or applied again."""
