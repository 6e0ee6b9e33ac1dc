"""The language-model server for web frontends. Each subpackage is a link to a top-level folder."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
