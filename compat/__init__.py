"""Doors for the clients of other APIs."""
