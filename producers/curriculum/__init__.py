"""The curriculum: how task sets are mixed, and which rows of each come next."""
