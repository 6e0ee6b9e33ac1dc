"""Memory, transfers and ranks, for whatever computes in torch."""
