"""The cache as bookkeeping: its pages and states, and who holds them. It touches no tensor."""
