"""`torchberry serve`: its settings, its ports and its run."""
