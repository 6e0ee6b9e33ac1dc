"""Formats and tool calls, enforced token by token with llguidance."""
