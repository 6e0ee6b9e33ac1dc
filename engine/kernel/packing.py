"""Has the kernel pack a matrix into the panels that it multiplies."""

import torch

from torchberry.engine.kernel.binding import CMatrix, CStoredMatrix, WeightFormat, Workspace

FORMATS = {
    torch.float32: WeightFormat.FLOAT32,
    torch.float16: WeightFormat.FLOAT16,
    torch.bfloat16: WeightFormat.BFLOAT16,
}


def pack(
    workspace: Workspace,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    format: WeightFormat,
    gated: bool = False,
) -> CMatrix:
    """`weight` is [outputs, inputs]. The matrix lasts as long as the workspace."""
    weight = weight.contiguous()
    bias = None if bias is None else bias.float().contiguous()
    addresses = weight.data_ptr(), None if bias is None else bias.data_ptr()
    packed = CMatrix()
    workspace.pack(
        CStoredMatrix(*addresses, FORMATS[weight.dtype], *weight.shape, gated), format, packed
    )
    return packed
