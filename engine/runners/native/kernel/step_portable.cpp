// The step for any processor, in the compiler's generic vectors.
#include "kernel.h"

namespace {
#include "step.h"
}

void step_portable(const Model& model, const Batch& batch, Workspace& space) { step(model, batch, space); }
