"""A request's controls, with the model's own sampling wherever the client chose none."""

import msgspec

from torchberry.api.controls import BeamSearchType, Controls

RECOMMENDABLE = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class SamplingParams(Controls, frozen=True, kw_only=True):
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    @property
    def by_chance(self) -> bool:
        """If not, the likeliest token is picked."""
        return self.temperature != 0 and not self.greedy


def sampling_params(controls: Controls, recommended: dict[str, float]) -> SamplingParams:
    defaults = dict(recommended)
    if controls.beams and controls.beams.type is BeamSearchType.DETERMINISTIC:
        defaults = {name: each for name, each in defaults.items() if name == "repetition_penalty"}
    elif controls.beams and defaults.get("temperature") == 0:
        del defaults["temperature"]  # to ask for such beams is to ask for sampling
    given = {n: each for n, each in msgspec.structs.asdict(controls).items() if each is not None}
    return SamplingParams(**defaults | given)  # type: ignore[arg-type]
