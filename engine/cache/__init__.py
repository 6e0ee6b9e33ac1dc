"""The KV cache as bookkeeping: its size, its pages, and who holds them. It touches no tensor."""
