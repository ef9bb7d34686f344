"""The Python API for producers and trainers.

Each asyncio class does the work. Its blocking twin runs it on a background event loop, and has the full docstrings.
"""
