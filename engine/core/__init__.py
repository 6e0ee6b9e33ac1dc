"""The engine's threads, its batch and its step loop."""
