"""The failure that ends a command."""


class CommandError(Exception):
    """Its message is the one line that the user sees."""
