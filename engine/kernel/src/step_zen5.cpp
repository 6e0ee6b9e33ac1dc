// step_avx512_bf16.cpp for AMD's Zen 5. Only its prefetching differs, so its results are the same bits.
#include "kernel.h"

#ifdef __x86_64__
#define KERNEL_AVX512
#define KERNEL_BF16
#define KERNEL_ZEN5
#define KERNEL_TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16"
#include "x86.h"

const InstructionSet ZEN5 = named("AVX-512 BF16");
#endif
