"""Which programs the Triton kernels can walk. Asking needs no Triton."""

from torchberry.engine.network.program import Program
from torchberry.engine.runners import plain_torch


def lacks(program: Program) -> str | None:
    if any(each.head_dim % 2 for each in program.attentions):
        return "heads of an odd size on a GPU"
    return plain_torch.lacks(program)
