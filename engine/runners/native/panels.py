"""Has the kernel pack a matrix into the panels that it multiplies."""

import torch

from torchberry.engine.runners.native.binding import Format, Matrix, Source, Workspace

FORMATS = {
    torch.float32: Format.FLOAT32,
    torch.float16: Format.FLOAT16,
    torch.bfloat16: Format.BFLOAT16,
}


def pack(
    workspace: Workspace,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    format: Format,
    gated: bool = False,
) -> Matrix:
    """`weight` is [outputs, inputs]. The matrix lasts as long as the workspace."""
    weight = weight.contiguous()
    bias = None if bias is None else bias.float().contiguous()
    addresses = weight.data_ptr(), None if bias is None else bias.data_ptr()
    packed = Matrix()
    workspace.pack(Source(*addresses, FORMATS[weight.dtype], *weight.shape, gated), format, packed)
    return packed
