"""The name under which archives of format 1 import the handler."""

from torchberry.handlers.handler import handle

__all__ = ["handle"]
