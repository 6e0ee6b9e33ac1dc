"""Has the kernel pack a matrix into panels, multiply by it, and read its rows back."""

import torch

from torchberry.engine.kernel.binding import CMatrix, CStoredMatrix, WeightFormat, Workspace

GROUP = 64
"""Inputs that are stored together."""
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


def multiply(workspace: Workspace, matrix: CMatrix, x: torch.Tensor) -> torch.Tensor:
    """float32 [..., inputs] to [..., outputs], padded to whole panels."""
    if x.dtype != torch.float32 or x.shape[-1] != matrix.inputs:
        raise ValueError(f"a layer of {matrix.inputs} inputs was given {x.dtype} {tuple(x.shape)}")
    x, out = x.contiguous(), torch.empty((*x.shape[:-1], matrix.outputs))
    workspace.multiply(matrix, x.data_ptr(), x.numel() // matrix.inputs, out.data_ptr())
    return out


def unpack(workspace: Workspace, matrix: CMatrix, rows: torch.Tensor) -> torch.Tensor:
    """As float32 [..., inputs]."""
    rows = rows.long().contiguous()
    if ((rows < 0) | (rows >= matrix.outputs)).any():
        raise IndexError(f"a row is outside a matrix of {matrix.outputs}")
    out = torch.empty((*rows.shape, matrix.inputs + -matrix.inputs % GROUP))
    workspace.unpack(matrix, rows.data_ptr(), rows.numel(), out.data_ptr())
    return out[..., : matrix.inputs].contiguous()
