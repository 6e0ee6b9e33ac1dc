"""Checks a model, picks the path that serves it, and loads it."""
