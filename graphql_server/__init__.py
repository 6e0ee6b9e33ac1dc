"""The Strawberry schema and its transports."""
