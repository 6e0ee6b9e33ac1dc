"""The form in which the CPU kernel keeps each matrix of a quantized checkpoint."""

from torchberry.engine.kernel.codes import takes_run
from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.network.codes import Codes
from torchberry.engine.network.program import Program
from torchberry.engine.network.weights import Linear


def codes_for(program: Program, checkpoint: Checkpoint, linear: Linear) -> Codes | None:
    """With None, a matrix that is quantized must be widened to float32 to keep its values."""
    codes = linear.read_codes(checkpoint) if _keeps_codes(program, checkpoint, linear) else None
    return codes if codes and takes_run(codes.run, linear.inputs) else None


def weight_bytes(program: Program, checkpoint: Checkpoint, plain: float) -> int:
    """From headers alone. A weight that is not quantized takes `plain` bytes."""
    total = program.parameters * plain
    for linear in program.linears:
        if linear.is_quantized(checkpoint):
            form = linear.coded_form(checkpoint)
            kept = (
                form.bytes_per_weight if form and _keeps_codes(program, checkpoint, linear) else 4
            )
            total += linear.outputs * linear.inputs * (kept - plain)
    return int(total)


def _keeps_codes(program: Program, checkpoint: Checkpoint, linear: Linear) -> bool:
    if not program.may_be_coded(linear):
        return False
    form = linear.coded_form(checkpoint)
    return form is not None and takes_run(form.tile.inputs, linear.inputs)
