"""Reads the layouts in which public data sets come: their columns, options, conversations and tools."""
