"""A matrix as it was published quantized, in one form whatever library wrote it."""

from dataclasses import dataclass
from typing import Literal

import torch

Kind = Literal["uint4", "uint8", "e2m1", "e4m3"]
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Codes:
    """A weight is `(level - zero) * scale`, where a level is what its code stands for."""

    kind: Kind
    codes: torch.Tensor
    """uint8 [outputs, inputs], one code in each. A small float's code is its bits."""
    run: int
    """So many inputs in a row share a scale and a zero. The last run may be shorter."""
    scales: torch.Tensor
    """[outputs, runs], in the narrowest of float16, bfloat16 and float32 that was stored."""
    zeros: torch.Tensor | int = 0
    """Whole numbers, as [outputs, runs] or one for all. Small floats have none."""
    order: torch.Tensor | None = None
    """Column i of `codes` is for input `order[i]`, where inputs were quantized out of order."""

    @property
    def bits(self) -> int:
        return 4 if self.kind in ("uint4", "e2m1") else 8

    def values(self) -> torch.Tensor:
        """float32 [outputs, inputs]."""
        runs = torch.arange(self.codes.shape[1]) // self.run
        zeros = self.zeros if isinstance(self.zeros, int) else self.zeros[:, runs]
        values = (self._levels() - zeros) * self.scales[:, runs].float()
        return values if self.order is None else values[:, self.order.argsort()]

    def _levels(self) -> torch.Tensor:
        if self.kind == "e4m3":
            return self.codes.view(torch.float8_e4m3fn).float()
        if self.kind == "e2m1":
            return torch.tensor([*E2M1, *(-each for each in E2M1)])[self.codes.long()]
        return self.codes.float()
