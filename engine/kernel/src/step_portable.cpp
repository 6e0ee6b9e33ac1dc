// The step for any processor, in the compiler's generic vectors.
#include "kernel.h"

namespace {
#include "step.h"
}

const InstructionSet PORTABLE = named("portable");
