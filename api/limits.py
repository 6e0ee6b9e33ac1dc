"""The stated limits of a request. docs/graphql.md lists them for users."""

TEXT_CHARACTERS = 1_000_000
"""All the prompts or messages of one request together."""
PROMPTS = 1024
MESSAGES = 4096
STOPS = 64
STOP_CHARACTERS = 256
