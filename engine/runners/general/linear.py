"""A faster `nn.Linear` for the few rows of a decoding batch on a CPU."""

from typing import Any

import torch

FEW_ROWS = range(2, 33)


class FewRowsLinear(torch.nn.Linear):
    """With few rows, BLAS is up to three times as fast when the weights are the left operand."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.numel() // self.in_features not in FEW_ROWS:
            return super().forward(input)
        product = (self.weight @ input.reshape(-1, self.in_features).T).T.contiguous()
        if self.bias is not None:
            product += self.bias
        return product.view(*input.shape[:-1], -1)


def speed_up_linear_layers(model: Any) -> None:
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = FewRowsLinear
