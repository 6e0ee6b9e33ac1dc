// One whole step of the model, mirroring forward.py. It is compiled once for each instruction set.

#include "lanes.h"
#include "formats.h"
#include "packing.h"
#include "tiles.h"
#ifdef KERNEL_AMX
#include "amx_tiles.h"
#endif
#include "linear.h"
#include "cache.h"
#include "query_groups.h"
#include "attention.h"
#include "probs.h"

inline void rms_norm(float* x, const float* weight, int size, float epsilon) {
  const float scale = inverse_rms(x, size, epsilon);
  for (int i = 0; i < size; ++i) x[i] = x[i] * scale * weight[i];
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

inline Rows rows_of(Buffer& buffer, int rows, int width) {
  // The extra cache line keeps rows whose width is a power of two out of each other's cache sets.
  const size_t stride = padded(width, GROUP) + 16;
  return {buffer.hold<float>(rows * stride), stride};
}

template <class KvFormat>
void forward(const Model& model, const StepInput& batch, float* logits, Workspace& space) {
  ThreadPool& pool = space.pool;
  const int head_dim = model.head_dim;
  int rows = batch.rows;
  const Rows residual = rows_of(space.residual, rows, model.hidden);
  const Rows qkv = rows_of(space.qkv, rows, model.layers[0].qkv.outputs);
  const Rows attended = rows_of(space.attended, rows, model.heads * head_dim);
  const Rows gated = rows_of(space.gated, rows, model.layers[0].gate_up.outputs / 2);
  const Rows rotation = rows_of(space.rotation, rows, head_dim);
  const auto normed = [&](const float* weight) { return Activations{residual, rows, weight, model.norm_epsilon}; };

  std::vector<Place> places;
  for (int s = 0; s < batch.span_count; ++s) {
    const Span& span = batch.spans[s];
    for (int i = 0; i < span.rows; ++i) places.push_back({batch.pages + span.first_page, span.past + i});
  }
  const QueryGroups groups(model, batch, space.scratch.size());

  each_row(pool, rows, [&](int row) {
    embed(model.embedding, batch.tokens[row], residual[row]);
    for (int d = 0; d < head_dim / 2; ++d) {
      const float angle = batch.positions[row] * model.frequencies[d];
      rotation[row][d] = std::cos(angle) * model.rotary_scale;
      rotation[row][d + head_dim / 2] = std::sin(angle) * model.rotary_scale;
    }
  });

  for (int i = 0; i < batch.replaced_count; ++i)
    std::copy_n(batch.embeddings + size_t(i) * model.hidden, model.hidden, residual[batch.replaced[i]]);

  for (int index = 0; index < model.layer_count; ++index) {
    const Layer& layer = model.layers[index];
    linear(space, layer.qkv, normed(layer.attention_norm), Into::PLAIN, qkv);
    each_row(pool, rows, [&](int row) {
      for (int h = 0; h < model.heads + model.kv_heads; ++h) {
        float* head = qkv[row] + h * head_dim;
        const float* norm = h < model.heads ? layer.query_norm : layer.key_norm;
        if (norm) rms_norm(head, norm, head_dim, model.norm_epsilon);
        rotate(head, rotation[row], head_dim);
        if (h >= model.heads)
          HeadCache<KvFormat>(model, index, h - model.heads).write(places[row], head, head + model.kv_heads * head_dim);
      }
    });
    const Attention<KvFormat> attention{model, index, groups, places.data(), qkv, attended};
    pool.run(attention.tasks(), [&](int task, int thread) { attention.run(task, space.scratch[thread]); });
    if (index == model.layer_count - 1) {
      // The cache is written, so only the rows whose logits are wanted go on.
      rows = batch.wanted_count;
      for (int row = 0; row < rows; ++row)
        for (const Rows& buffer : {residual, attended})
          std::memmove(buffer[row], buffer[batch.wanted[row]], buffer.stride * sizeof(float));
    }
    linear(space, layer.out, {attended, rows}, Into::RESIDUAL, residual);
    linear(space, layer.gate_up, normed(layer.mlp_norm), Into::GATED, gated);
    linear(space, layer.down, {gated, rows}, Into::RESIDUAL, residual);
  }
  linear(space, model.lm_head, normed(model.final_norm), Into::PLAIN, {logits, size_t(model.lm_head.outputs)});
}

inline void step(const Model& model, const StepInput& batch, float* logits, Workspace& space) {
  (model.caches_floats ? forward<Floats> : forward<FixedPoint>)(model, batch, logits, space);
}

// One linear layer alone, for models whose other parts run in torch.
inline void multiply(const Matrix& matrix, float* x, int rows, float* out, Workspace& space) {
  linear(space, matrix, {{x, size_t(matrix.inputs)}, rows}, Into::PLAIN, {out, size_t(matrix.outputs)});
}
