// The step for x86 processors with AVX-512 and its dot products of bytes (VNNI).
#include "kernel.h"

#ifdef __x86_64__
#define KERNEL_AVX512
#define KERNEL_TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"
#include "x86.h"

const InstructionSet AVX512 = named("AVX-512");
#endif
