"""`python -m torchberry`."""

from torchberry.cli.main import app

app(prog_name="torchberry")
