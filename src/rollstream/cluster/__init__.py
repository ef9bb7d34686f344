"""The actors that runners and engines live in: their ids and handles, on Ray (`ray/`) or in this process (`local`)."""
