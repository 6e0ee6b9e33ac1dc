"""The stated limits of a request. docs/graphql.md lists them for users."""

TEXT_CHARACTERS = 1_000_000
"""All the prompts or messages of one request together."""
PROMPTS = 1024
MESSAGES = 4096
STOPS = 64
STOP_CHARACTERS = 256
CHOICES = 128
BEAMS = 31
TOP_LOGPROBS = 20
SEQUENCES = 1024
"""Entries in each of `stop_tokens`, `eos_tokens`, `bad_words` and `bad_word_tokens`."""
SEQUENCE_LENGTH = 256
"""Tokens or characters in one such entry."""
EMBEDDING_VALUE = 1e6

OUTPUT_BYTES = 64 << 20
"""All choices of one generation together: TOKEN_BYTES for a token or an alternative, and logits."""
TOKEN_BYTES = 128
