"""What a model family is written with: its stored form, its weights and its operations."""
