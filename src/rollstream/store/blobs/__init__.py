"""Blobs: payloads that are too large for one Redis command, stored in pieces and passed on by reference."""
