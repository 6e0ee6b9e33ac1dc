// Prints what this machine can do on so many threads, at best, as JSON: bytes read from memory, and
// operations of each kind of product that it has, for each second.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

constexpr long BYTES = 512 << 20, TURNS = 4'000'000;
int threads;

template <class Job>
double best_seconds(Job job) {
  double best = 1e9;
  for (int attempt = 0; attempt < 25; ++attempt) {
    const auto began = std::chrono::steady_clock::now();
    std::vector<std::thread> running;
    for (int thread = 1; thread < threads; ++thread) running.emplace_back(job, thread);
    job(0);
    for (auto& thread : running) thread.join();
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count());
  }
  return best;
}

// Fourteen independent sums, in registers alone.
#define PRODUCTS(name, instruction, kind, operations)                                                    \
  std::printf(", \"" name "\": %g", 14. * operations * TURNS * threads / best_seconds([](int) {          \
    asm volatile("vzeroall");                                                                            \
    for (long turn = 0; turn < TURNS; ++turn)                                                            \
      asm volatile(".irp r,0,1,2,3,4,5,6,7,8,9,10,11,12,13\n" instruction " %" kind "14, %" kind "15, %" \
                   kind "\\r\n.endr");                                                                   \
  }))

int main(int, char** arguments) {
  threads = std::atoi(arguments[1]);
  char* memory = static_cast<char*>(mmap(nullptr, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  madvise(memory, BYTES, MADV_HUGEPAGE);
  std::memset(memory, 1, BYTES);
  std::printf("{\"bytes\": %g", BYTES / best_seconds([&](int thread) {
    for (long at = BYTES / threads * thread; at < BYTES / threads * (thread + 1); at += 64) {
      __builtin_prefetch(memory + at + 6144);
      static_cast<volatile char*>(memory)[at];
    }
  }));
#ifdef __AVX512VNNI__
  PRODUCTS("float32", "vfmadd231ps", "zmm", 32);
  PRODUCTS("int8", "vpdpbusd", "zmm", 128);
#elif defined(__AVX2__)
  PRODUCTS("float32", "vfmadd231ps", "ymm", 16);
  PRODUCTS("int8", "vpmaddubsw", "ymm", 32);  // its 64 operations take a second multiplication to add up
#endif
#ifdef __AVX512BF16__
  PRODUCTS("bfloat16", "vdpbf16ps", "zmm", 64);
#endif
  std::puts("}");
}
