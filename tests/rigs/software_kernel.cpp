// One AVX-512 kernel, chosen by the KERNEL_ macros, with software for what the processor lacks.
#include "kernel.h"
#include "software_amx.h"

#define KERNEL_AVX512
#ifdef __AVX512BF16__
#define KERNEL_TARGET "avx512bf16"
#else
#define KERNEL_TARGET "avx2,fma,f16c"
#define AVX512_INSTRUCTIONS "software_avx512.h"
#endif
#include "x86.h"

// Whichever the processor is found to have comes first.
constexpr InstructionSet ONLY = named(KERNEL_NAME);
const InstructionSet PORTABLE = ONLY, AVX2 = ONLY, AVX512 = ONLY, AVX512_BF16 = ONLY, ZEN5 = ONLY, AMX = ONLY;

#include "exports.cpp"
