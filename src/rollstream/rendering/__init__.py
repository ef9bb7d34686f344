"""Rendering: messages to token ids through the chat template, and a reply's ids to reasoning, content and tool calls.

Other packages use `renderer.Renderer`.
"""
