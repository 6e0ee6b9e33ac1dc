"""The nouns that every layer shares: requests, events, errors and the exchange."""
