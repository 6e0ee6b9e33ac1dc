// What Python hands to the kernel. binding.py mirrors these structs field by field.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "thread_pool.h"

// A panel is 16 output columns, stored input by input. A page of 16 tokens makes one panel of keys.
constexpr int PANEL = 16;
constexpr int PAIR = 2 * PANEL;

enum Precision : int32_t { FLOAT32, FLOAT16, BFLOAT16 };

struct Matrix {
  const void* panels;
  const float* bias;  // null where there is none
  int32_t outputs;    // padded to whole pairs of panels
  int32_t inputs;
};

struct Layer {
  const float *attention_norm, *mlp_norm, *query_norm, *key_norm;
  Matrix qkv, out, gate_up, down;
  int32_t window;  // 0 attends to everything
};

struct Model {
  int32_t precision, hidden, heads, kv_heads, head_dim, layer_count;
  float norm_epsilon, rotary_scale;
  const float *frequencies, *final_norm;
  const Layer* layers;
  Matrix embedding, lm_head;
  void* cache;  // [page][layer][kv head][keys, values][head_dim padded to whole panels][16]
};

struct Segment {
  int32_t rows;        // new tokens of this sequence
  int32_t past;        // its tokens that are in the cache already
  int32_t first_page;  // where its page table starts in Batch::pages
};

struct Batch {
  int32_t rows, segment_count, wanted_count;
  const int32_t *tokens, *positions, *pages, *wanted;
  const Segment* segments;
  const float* vectors;  // a negative token t has no embedding, but the vector that starts at ~t
  float* logits;         // [wanted_count][lm_head.outputs]
};

// What lasts from step to step: the threads, and buffers that only ever grow.
struct Workspace {
  explicit Workspace(int threads) : pool(threads), scratch(threads) {}
  ThreadPool pool;
  std::vector<float> residual, normed, qkv, attended, gated, rotation;
  std::vector<std::vector<float>> scratch;  // one for each thread
};

struct InstructionSet {
  const char* name;
  void (*step)(const Model&, const Batch&, Workspace&);
  void (*multiply)(Precision, const Matrix&, float* x, int rows, float* out, Workspace&);
};

extern const InstructionSet PORTABLE, AVX2;
