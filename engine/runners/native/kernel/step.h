// One whole step of the model, mirroring forward.py. It is compiled once for each instruction set.

#include "lanes.h"
#include "linear.h"
#include "attention.h"

inline void rms_norm(const float* x, const float* weight, int size, float epsilon, float* out) {
  Lanes squares = {};
  int i = 0;
  for (; i + LANES <= size; i += LANES) squares = multiply_add(load(x + i), load(x + i), squares);
  float sum = total(squares);
  for (; i < size; ++i) sum += x[i] * x[i];
  const float scale = 1 / std::sqrt(sum / size + epsilon);
  for (i = 0; i < size; ++i) out[i] = x[i] * scale * weight[i];
}

// `rotation` holds head_dim / 2 cosines, then as many sines.
inline void rotate(float* head, const float* rotation, int head_dim) {
  const int half = head_dim / 2;
  for (int d = 0; d < half; ++d) {
    const float a = head[d], b = head[d + half], cosine = rotation[d], sine = rotation[d + half];
    head[d] = a * cosine - b * sine;
    head[d + half] = b * cosine + a * sine;
  }
}

template <class W>
void embed(const Matrix& embedding, int token, float* out) {
  const W* panel = static_cast<const W*>(embedding.panels) + size_t(token / PANEL) * embedding.inputs * PANEL;
  for (int k = 0; k < embedding.inputs; ++k) {
    Lanes columns[2];
    widen(panel + k * PANEL, columns);
    out[k] = columns[token % PANEL / LANES][token % LANES];
  }
}

inline Rows rows_of(std::vector<float>& buffer, int rows, int width) {
  // The extra panel keeps rows whose width is a power of two out of each other's cache sets.
  const size_t stride = padded(width, PAIR) + PANEL;
  buffer.resize(std::max(buffer.size(), rows * stride + PANEL));
  const size_t to_cache_line = -reinterpret_cast<uintptr_t>(buffer.data()) % 64 / sizeof(float);
  return {buffer.data() + to_cache_line, stride};
}

template <class Job>
void each_row(ThreadPool& pool, int rows, const Job& job) {
  constexpr int ROWS = 4;
  pool.run((rows + ROWS - 1) / ROWS, [&](int task, int) {
    for (int row = task * ROWS; row < std::min(rows, (task + 1) * ROWS); ++row) job(row);
  });
}

template <class W, class KV>
void forward(const Model& model, const Batch& batch, Workspace& space) {
  ThreadPool& pool = space.pool;
  const int head_dim = model.head_dim, group = model.heads / model.kv_heads;
  int rows = batch.rows;
  const Rows residual = rows_of(space.residual, rows, model.hidden), normed = rows_of(space.normed, rows, model.hidden);
  const Rows qkv = rows_of(space.qkv, rows, model.layers[0].qkv.outputs);
  const Rows attended = rows_of(space.attended, rows, model.heads * head_dim);
  const Rows gated = rows_of(space.gated, rows, model.layers[0].gate_up.outputs / 2);
  const Rows rotation = rows_of(space.rotation, rows, head_dim);

  std::vector<Place> places;
  std::vector<Queries> tiles;
  for (int s = 0; s < batch.segment_count; ++s) {
    const Segment& segment = batch.segments[s];
    const int first = places.size() * group, end = first + segment.rows * group;
    for (int q = first; q < end; q += TILE_ROWS) tiles.push_back({q, std::min(TILE_ROWS, end - q)});
    for (int i = 0; i < segment.rows; ++i) places.push_back({batch.pages + segment.first_page, segment.past + i});
    for (auto& scratch : space.scratch)
      scratch.resize(std::max(scratch.size(), attention_scratch(model, segment.past + segment.rows)));
  }

  const auto normalize = [&](const float* weight) {
    each_row(pool, rows, [&](int row) { rms_norm(residual[row], weight, model.hidden, model.norm_epsilon, normed[row]); });
  };

  each_row(pool, rows, [&](int row) {
    const int token = batch.tokens[row];
    if (token >= 0) embed<W>(model.embedding, token, residual[row]);
    else std::copy_n(batch.vectors + ~token, model.hidden, residual[row]);
    for (int d = 0; d < head_dim / 2; ++d) {
      const float angle = batch.positions[row] * model.frequencies[d];
      rotation[row][d] = std::cos(angle) * model.rotary_scale;
      rotation[row][d + head_dim / 2] = std::sin(angle) * model.rotary_scale;
    }
  });

  for (int index = 0; index < model.layer_count; ++index) {
    const Layer& layer = model.layers[index];
    normalize(layer.attention_norm);
    linear<W, Into::PLAIN>(pool, layer.qkv, normed, rows, qkv);
    each_row(pool, rows, [&](int row) {
      for (int h = 0; h < model.heads + model.kv_heads; ++h) {
        float* head = qkv[row] + h * head_dim;
        const float* norm = h < model.heads ? layer.query_norm : layer.key_norm;
        if (norm) rms_norm(head, norm, head_dim, model.norm_epsilon, head);
        rotate(head, rotation[row], head_dim);
        if (h >= model.heads)
          HeadCache<KV>(model, index, h - model.heads).write(places[row], head, head + model.kv_heads * head_dim, head_dim);
      }
    });
    const int tile_count = tiles.size();
    pool.run(tile_count * model.kv_heads, [&](int task, int thread) {
      attend<KV>(model, index, task / tile_count, tiles[task % tile_count], places.data(), qkv,
                 space.scratch[thread].data(), attended);
    });
    if (index == model.layer_count - 1) {
      // The cache is written, so only the rows whose logits are wanted go on.
      rows = batch.wanted_count;
      for (int row = 0; row < rows; ++row)
        for (const Rows& buffer : {residual, attended})
          std::memmove(buffer[row], buffer[batch.wanted[row]], buffer.stride * sizeof(float));
    }
    linear<W, Into::RESIDUAL>(pool, layer.out, attended, rows, residual);
    normalize(layer.mlp_norm);
    linear<W, Into::GATED>(pool, layer.gate_up, normed, rows, gated);
    linear<W, Into::RESIDUAL>(pool, layer.down, gated, rows, residual);
  }
  normalize(model.final_norm);
  linear<W, Into::PLAIN>(pool, model.lm_head, normed, rows, {batch.logits, size_t(model.lm_head.outputs)});
}

inline void step(const Model& model, const Batch& batch, Workspace& space) {
  switch (model.precision) {
    case FLOAT32: return forward<float, float>(model, batch, space);
    case FLOAT16: return forward<Half, Half>(model, batch, space);
    case BFLOAT16: return forward<BFloat, Half>(model, batch, space);
  }
}

// One linear layer alone, for models whose other parts run in torch.
inline void multiply(Precision precision, const Matrix& matrix, float* x, int rows, float* out, Workspace& space) {
  const Rows from{x, size_t(matrix.inputs)}, to{out, size_t(matrix.outputs)};
  switch (precision) {
    case FLOAT32: return linear<float, Into::PLAIN>(space.pool, matrix, from, rows, to);
    case FLOAT16: return linear<Half, Into::PLAIN>(space.pool, matrix, from, rows, to);
    case BFLOAT16: return linear<BFloat, Into::PLAIN>(space.pool, matrix, from, rows, to);
  }
}
