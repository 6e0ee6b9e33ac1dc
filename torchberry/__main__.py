"""`python -m torchberry`."""

from torchberry.cli import app

app(prog_name="torchberry")
