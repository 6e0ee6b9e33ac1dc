"""The command: it packages models, and starts and watches TorchServe."""
