"""Benchmarks of the real engines: tokens a second through the whole stack, against the library by itself."""
