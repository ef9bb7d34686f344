"""Adapters for other libraries, each imported only by those who use that library."""
