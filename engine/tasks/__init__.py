"""A request while it runs: samples or a beam search, and the events that they give."""
