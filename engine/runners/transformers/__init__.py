"""The transformers runner, for every decoder or encoder-decoder model that is not native."""
