// Compiles the step for the instructions that KERNEL_TARGET names.
#include <immintrin.h>

#define PRAGMA(words) _Pragma(#words)
#define EXPANDED_PRAGMA(words) PRAGMA(words)

// Only this namespace may use the instructions: whatever else the file holds runs on any x86.
#ifdef __clang__
EXPANDED_PRAGMA(clang attribute push(__attribute__((target(KERNEL_TARGET))), apply_to = function))
#else
#pragma GCC push_options
EXPANDED_PRAGMA(GCC target(KERNEL_TARGET))
#endif

namespace {
#include "step.h"
}

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif
