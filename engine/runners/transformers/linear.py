"""Gives a transformers model's linear layers to the CPU kernel.

On the few rows of a decoding batch it is some three times as fast as torch's BLAS. The price is a
second, packed copy of their weights: a model's code may read the first one too.
"""

import functools
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from torchberry.engine.devices.memory import spare_memory
from torchberry.engine.kernel import binding
from torchberry.engine.kernel.packing import FORMATS, pack

MIN_SHARE = 0.9
"""Of the weights that are multiplied. torch keeps one thread, so little may be left to it."""


def use_kernel_for_linear_layers(model: Any, stored: torch.dtype, kernel: str) -> bool:
    """False if the model is left as it was."""
    linear: dict[Any, torch.Tensor]
    linear = {m: m.weight for m in model.modules() if type(m) is torch.nn.Linear}
    linear |= {m: m.weight.T for m in model.modules() if type(m) is Conv1D}
    others = [
        m for m in model.modules() if m not in linear and not isinstance(m, torch.nn.Embedding)
    ]
    ours = sum(weight.numel() for weight in linear.values())
    rest = sum(parameter.numel() for m in others for parameter in m.parameters(recurse=False))
    if model.dtype != torch.float32 or ours < MIN_SHARE * (ours + rest):
        return False
    exact = all(torch.equal(weight, weight.to(stored).float()) for weight in linear.values())
    dtype = stored if exact else torch.float32
    if spare_memory(torch.device("cpu"), 0) < 2 * ours * dtype.itemsize:
        return False
    workspace = binding.Workspace(kernel, torch.get_num_threads())
    for module, weight in linear.items():
        matrix = pack(workspace, weight, module.bias, FORMATS[dtype])
        module.forward = functools.partial(_linear, workspace, matrix, len(weight))
    torch.set_num_threads(1)  # its idle threads would spin on the kernel's cores
    return True


def _linear(
    workspace: binding.Workspace,
    matrix: binding.CMatrix,
    outputs: int,
    x: torch.Tensor,
) -> torch.Tensor:
    if x.dtype != torch.float32 or x.shape[-1] != matrix.inputs:
        raise ValueError(f"a layer of {matrix.inputs} inputs was given {x.dtype} {tuple(x.shape)}")
    x = x.contiguous()
    out = torch.empty((*x.shape[:-1], matrix.outputs))
    rows = x.numel() // matrix.inputs
    workspace.multiply(matrix, x.data_ptr(), rows, out.data_ptr())
    return out if outputs == matrix.outputs else out[..., :outputs].contiguous()
