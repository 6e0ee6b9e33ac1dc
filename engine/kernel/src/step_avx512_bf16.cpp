// The step for x86 processors with AVX-512 and its dot products of bytes and of bfloat16.
#include "kernel.h"

#ifdef __x86_64__
#define KERNEL_AVX512
#define KERNEL_BF16
#define KERNEL_TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16"
#include "x86.h"

const InstructionSet AVX512_BF16 = named("AVX-512 BF16");
#endif
