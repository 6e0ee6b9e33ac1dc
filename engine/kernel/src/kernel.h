// What Python hands to the kernel. binding.py mirrors these structs field by field.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#include "arena.h"
#include "thread_pool.h"

// Older compilers come with assemblers that do not know its instructions.
#if defined(__x86_64__) && defined(__linux__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define BUILDS_AMX
#endif

constexpr int PAGE = 16;   // tokens
constexpr int PANEL = 32;  // outputs of a matrix that are stored together
constexpr int GROUP = 64;  // inputs of a panel that are stored together

// How a matrix is kept: see formats.h. Only the first three are ever a checkpoint's.
enum WeightFormat : int32_t { FLOAT32, FLOAT16, BFLOAT16, CODED_BFLOAT16, INT8 };

// A matrix as a checkpoint has it.
struct Source {
  const void* weights;  // [outputs][inputs]
  const float* bias;    // null where there is none
  int32_t format, outputs, inputs;
  int32_t gated;  // the first half of the outputs are gates, and the second their ups
};

struct Matrix {
  const char* panels;
  const float* bias;
  int32_t format;
  int32_t outputs;  // padded to whole panels
  int32_t inputs;
};

struct Layer {
  const float *attention_norm, *mlp_norm, *query_norm, *key_norm;
  Matrix qkv, out, gate_up, down;
  int32_t window;  // 0 attends to everything
};

struct Model {
  int32_t caches_floats, hidden, heads, kv_heads, head_dim, layer_count;
  float norm_epsilon, rotary_scale;
  const float *frequencies, *final_norm;
  const Layer* layers;
  Matrix embedding, lm_head;
  void* cache;  // [page][layer][kv head], each a Page of cache.h
};

// One sequence's rows.
struct Span {
  int32_t first_row, rows;
  int32_t past;        // its tokens that are in the cache already
  int32_t first_page;  // where its page table starts in StepInput::pages
};

struct StepInput {
  int32_t rows, span_count, wanted_count, replaced_count;
  const int32_t *tokens, *positions;
  const Span* spans;
  const int32_t *pages, *wanted;
  const int32_t* replaced;  // the rows that take one of `embeddings` in place of their token's
  const float* embeddings;
};

struct Probs {
  static constexpr int BLOCK = 256;  // ids whose weights are added up together
  const float* scores;
  float* weights;  // padded to whole blocks
  float* sums;     // one for each block
  int32_t count;
};

// Memory that starts on a cache line, and only ever grows.
class Buffer {
 public:
  template <class T>
  T* hold(size_t count) {
    const size_t lines = count * sizeof(T) / sizeof(Line) + 1;
    if (lines_.size() < lines) lines_.resize(lines);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> lines_;
};

// What lasts from step to step.
struct Workspace {
  explicit Workspace(int threads) : pool(threads), scratch(threads) {}
  Arena weights, patches;
  ThreadPool pool;
  Buffer residual, inputs, qkv, attended, gated, rotation;
  std::vector<Buffer> scratch;  // one for each thread
};

struct InstructionSet {
  const char* name;
  Matrix (*pack)(const Source&, WeightFormat, Workspace&);
  void (*step)(const Model&, const StepInput&, float* logits, Workspace&);
  void (*multiply)(const Matrix&, float* x, int rows, float* out, Workspace&);
  void (*weigh)(const Probs&, float best, float inverse_temperature);
  void (*keep_ahead)(const Probs&, float score, int id);
};

extern const InstructionSet PORTABLE, AVX2, AVX512, AVX512_BF16, ZEN5, AMX;
