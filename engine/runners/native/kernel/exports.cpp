// The functions that Python calls.
#include "kernel.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

struct InstructionSet {
  const char* name;
  void (*step)(const Model&, const Batch&, Workspace&);
};

// Those that this processor runs, the fastest first.
const std::vector<InstructionSet> instruction_sets = [] {
  std::vector<InstructionSet> found;
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every processor that has these two has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back({"AVX2", step_avx2});
#endif
  found.push_back({"portable", step_portable});
  return found;
}();

}  // namespace

// Null past the last one.
EXPORT const char* instruction_set_name(int index) {
  return size_t(index) < instruction_sets.size() ? instruction_sets[index].name : nullptr;
}

EXPORT Workspace* open_workspace(int threads) { return new Workspace(threads); }
EXPORT void close_workspace(Workspace* space) { delete space; }

EXPORT void step(int instruction_set, const Model* model, const Batch* batch, Workspace* space) {
  instruction_sets[instruction_set].step(*model, *batch, *space);
}
