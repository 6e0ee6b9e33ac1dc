"""Generation, as a library that knows no server."""
