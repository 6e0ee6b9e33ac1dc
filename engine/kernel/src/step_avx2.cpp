// The step for x86 processors with AVX2, FMA and F16C.
#include "kernel.h"

#ifdef __x86_64__
#define KERNEL_AVX2
#define KERNEL_TARGET "avx2,fma,f16c"
#include "x86.h"

const InstructionSet AVX2 = named("AVX2");
#endif
