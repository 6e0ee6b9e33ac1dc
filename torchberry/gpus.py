"""How many workers a model gets, and how TorchServe gives them their GPUs."""

from api.archive import EngineSettings


def worker_count(settings: EngineSettings) -> int:
    return 1


def placement(settings: EngineSettings) -> dict[str, object]:
    """TorchServe's own entries for the archive's model-config.yaml."""
    return {}
