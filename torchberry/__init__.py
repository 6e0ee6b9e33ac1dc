"""The command: it packages models, and starts and watches TorchServe."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
