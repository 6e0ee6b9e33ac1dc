"""The forms in which a GPU keeps matrices: dense, or as codes with their scales."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.network.codes import BITS, Codes, Kind
from torchberry.engine.network.program import Program
from torchberry.engine.network.weights import Linear

HALF_STEP = 64
"""A product takes twice so many inputs at a time. A byte of 4-bit codes has one of each half."""
MAX_FP8 = 448


@dataclass(frozen=True)
class Matrices:
    """One matrix, or a layer's experts. Each tensor has an entry for each."""

    values: Tensor
    """[matrices, outputs, inputs] of numbers, or of bytes that hold codes."""
    inputs: int
    factor: float
    biases: Tensor | None
    """With the factor in them."""
    kind: Kind | None = None
    run: int = 0
    scales: Tensor | None = None
    """[matrices, runs, outputs]."""
    zeros: Tensor | int = 0
    order: Tensor | None = None


def load(
    linears: Sequence[Linear],
    checkpoint: Checkpoint,
    device: torch.device,
    dtype: torch.dtype,
    keeps_codes: bool = False,
    in_fp8: bool = False,
) -> Matrices:
    """The linears are of one shape."""
    first, biases = linears[0], [each.read_bias(checkpoint) for each in linears]
    stacked = [bias.to(device, dtype) * first.scale for bias in biases if bias is not None]
    empty = Matrices(Tensor(), first.inputs, first.scale, torch.stack(stacked) if stacked else None)
    if in_fp8:
        parts = [_as_fp8(each.read(checkpoint).to(device)) for each in linears]
        codes, scales = map(torch.stack, zip(*parts, strict=True))
        return replace(empty, values=codes, kind="e4m3", run=first.inputs, scales=scales)
    if keeps_codes and (coded := _as_published(linears, checkpoint, device, empty)):
        return coded
    values = torch.empty((len(linears), first.outputs, first.inputs), dtype=dtype, device=device)
    for own, linear in zip(values, linears, strict=True):
        own.copy_(linear.read(checkpoint))
    return replace(empty, values=values)


def weight_bytes(program: Program, checkpoint: Checkpoint, dtype: torch.dtype, fp8: bool) -> int:
    """From headers alone."""
    total: float = program.parameters * dtype.itemsize
    for linear in program.linears:
        form, size = linear.coded_form(checkpoint), linear.outputs * linear.inputs
        if fp8 and program.may_be_rounded(linear):
            total -= size * (dtype.itemsize - 1)
        elif form and program.may_be_coded(linear) and _takes_run(form.tile.inputs, linear.inputs):
            total -= size * (dtype.itemsize - form.bytes_per_weight)
    return int(total)


def _takes_run(run: int, inputs: int) -> bool:
    return run >= inputs or run % HALF_STEP == 0 or run in (16, 32)


def _as_fp8(values: Tensor) -> tuple[Tensor, Tensor]:
    """With a scale for each output."""
    scales = (values.abs().amax(1).float() / MAX_FP8).clamp(min=1e-12)
    codes = (values.float() / scales[:, None]).to(torch.float8_e4m3fn)
    return codes.view(torch.uint8), scales[None]


def _as_published(
    linears: Sequence[Linear], checkpoint: Checkpoint, device: torch.device, empty: Matrices
) -> Matrices | None:
    """None unless all have like codes that the kernel takes."""
    each = [codes for linear in linears if (codes := linear.read_codes(checkpoint))]
    whole = Codes.joined([replace(codes, order=None) for codes in each]) if each else None
    if len(each) < len(linears) or not whole or not _takes_run(whole.run, empty.inputs):
        return None

    def by_run(tensor: Tensor) -> Tensor:
        return tensor.to(device).reshape(len(each), -1, tensor.shape[1]).mT.contiguous()

    values, order = whole.codes.to(device).unflatten(0, (len(each), -1)), None
    if BITS[whole.kind] == 4:
        halves = functional.pad(values, (0, -empty.inputs % (2 * HALF_STEP)))
        low, high = halves.unflatten(2, (-1, 2, HALF_STEP)).unbind(3)
        values = (low | high << 4).flatten(2)
    if any(codes.order is not None for codes in each):
        orders = [torch.arange(empty.inputs) if own.order is None else own.order for own in each]
        order = torch.stack(orders).to(device, torch.int32)
    scales = whole.scales.float() if whole.run >= empty.inputs else whole.scales
    return replace(
        empty,
        values=values.contiguous(),
        kind=whole.kind,
        run=min(whole.run, empty.inputs),
        scales=by_run(scales),
        zeros=whole.zeros if isinstance(whole.zeros, int) else by_run(whole.zeros),
        order=order,
    )
