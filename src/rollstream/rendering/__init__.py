"""Rendering: messages to token ids through the chat template, and a reply's text to tool calls."""
