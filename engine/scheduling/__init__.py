"""Which tokens run in each step, and which pages hold them. No tensor is touched here."""
