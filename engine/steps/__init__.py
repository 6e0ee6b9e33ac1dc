"""Two ways to take a step: tokens picked on the host, or on a device that runs ahead of it."""
