// The step for Arm processors that have dot products of bytes. The rest of it is the portable one.
#include "kernel.h"

#ifdef BUILDS_DOTPROD
#define KERNEL_DOTPROD

namespace {
#include "step.h"
}

const InstructionSet DOTPROD = named("NEON dotprod");
#endif
