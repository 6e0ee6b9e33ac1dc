"""Only workers have this on their path."""
