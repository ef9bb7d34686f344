"""The checks of rewards: which tasks they refuse, and what they pay for made-up replies."""
