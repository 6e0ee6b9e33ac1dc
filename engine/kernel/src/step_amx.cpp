// The step for x86 processors with AMX, all of which have AVX-512 with its dot products.
#include "kernel.h"

#ifdef BUILDS_AMX
#include "amx_instructions.h"

#define KERNEL_AVX512
#define KERNEL_BF16
#define KERNEL_AMX
#define KERNEL_TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16"
#include "x86.h"

const InstructionSet AMX = named("AMX BF16");
#endif
