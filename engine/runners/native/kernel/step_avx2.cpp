// The step for x86 processors with AVX2, FMA and F16C.
#include "kernel.h"

#ifdef __x86_64__
#include <immintrin.h>

// Only this namespace may use the instructions: whatever else the file holds runs on any x86.
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c")
#endif

#define KERNEL_AVX2
namespace {
#include "step.h"
}

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const InstructionSet AVX2{"AVX2", step, multiply};
#endif
