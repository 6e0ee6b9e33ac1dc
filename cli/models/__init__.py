"""Finding a model, and packaging it as an archive."""
