// One whole step: it walks a program, as TorchOps runs a network. It is compiled once for each instruction set.

#include "lanes.h"
#include "formats.h"
#include "packing.h"
#include "tiles.h"
#ifdef KERNEL_AMX
#include "amx_tiles.h"
#endif
#include "linear.h"
#include "experts.h"
#include "cache.h"
#include "query_groups.h"
#include "attention.h"
#include "probs.h"

// Of each `norm.size` numbers among so many.
inline void rms_norm(float* x, const Norm& norm, int count) {
  for (const float* end = x + count; x < end; x += norm.size) {
    const float scale = inverse_rms(x, norm.size, norm.epsilon);
    for (int i = 0; i < norm.size; ++i) x[i] = x[i] * scale * norm.weight[i];
  }
}

// `rotation` holds a cosine for each pair, then as many sines.
inline void rotate(float* head, const float* rotation, int pairs) {
  for (int d = 0; d < pairs; ++d) {
    const float a = head[d], b = head[d + pairs], cosine = rotation[d], sine = rotation[d + pairs];
    head[d] = a * cosine - b * sine;
    head[d + pairs] = b * cosine + a * sine;
  }
}

template <class KvFormat>
class Step {
 public:
  Step(const Program& program, const StepInput& input, Workspace& space)
      : program_(program), input_(input), space_(space), rows_(input.rows) {
    space.buffers.resize(program.buffer_count + program.rotary_count);
    for (int b = 0; b < program.buffer_count; ++b) buffers_.push_back(rows_of(space.buffers[b], rows_, program.widths[b]));
    for (int r = 0; r < program.rotary_count; ++r)
      rotations_.push_back(rotation_of(program.rotaries[r], space.buffers[program.buffer_count + r]));
    for (const Span* span = input.spans; span < input.spans + input.span_count; ++span)
      for (int i = 0; i < span->rows; ++i) places_.push_back({input.pages + span->first_page, span->past + i});
  }

  void run(const Op& op, float* logits) {
    const Rows x = buffers_[op.input], out = buffers_[op.output];
    const Activations from{x, rows_, op.norm.weight, op.norm.epsilon};
    const auto product = [&](Into into, Rows to) { linear(space_, op.matrix, from, into, to); };
    switch (op.kind) {
      case OpKind::EMBED: return embed_rows(op.matrix, out);
      case OpKind::LINEAR: return product(Into::PLAIN, out);
      case OpKind::ADD: return product(Into::RESIDUAL, out);
      case OpKind::GATED_SILU: return product(Into::GATED_SILU, out);
      case OpKind::GATED_GELU: return product(Into::GATED_GELU, out);
      case OpKind::NORM: return add_normed(op.norm, x, out);
      case OpKind::ATTENTION: return attention(op.attention, x, out);
      case OpKind::EXPERTS: return add_experts(space_, op.matrix, op.experts, from, out);
      case OpKind::KEEP_WANTED: return keep_wanted();
      case OpKind::LOGITS:
        product(Into::PLAIN, {logits, size_t(op.matrix.outputs)});
        if (op.softcap) cap({logits, size_t(op.matrix.outputs)}, op.softcap);
    }
  }

 private:
  Rows rotation_of(const Rotary& rotary, Buffer& buffer) {
    const Rows rotation = rows_of(buffer, rows_, 2 * rotary.pairs);
    each_row(space_.pool, rows_, [&](int row) {
      for (int d = 0; d < rotary.pairs; ++d) {
        const float angle = input_.positions[row] * rotary.frequencies[d];
        rotation[row][d] = std::cos(angle) * rotary.scale;
        rotation[row][d + rotary.pairs] = std::sin(angle) * rotary.scale;
      }
    });
    return rotation;
  }

  void embed_rows(const Matrix& table, Rows out) {
    each_row(space_.pool, rows_, [&](int row) {
      embed(table, input_.tokens[row], out[row]);
      for (int d = 0; d < table.inputs; ++d) out[row][d] *= table.scale;
    });
    for (int i = 0; i < input_.replaced_count; ++i)
      std::copy_n(input_.embeddings + size_t(i) * table.inputs, table.inputs, out[input_.replaced[i]]);
  }

  void add_normed(const Norm& norm, Rows x, Rows out) {
    each_row(space_.pool, rows_, [&](int row) {
      const float scale = inverse_rms(x[row], norm.size, norm.epsilon);
      for (int d = 0; d < norm.size; ++d) out[row][d] += x[row][d] * scale * norm.weight[d];
    });
  }

  void cap(Rows x, float most) {
    each_row(space_.pool, rows_, [&](int row) {
      for (float* at = x[row]; at < x[row + 1]; at += LANES) store(at, hyperbolic_tangent(load(at) / most) * most);
    });
  }

  void attention(const Attention& layer, Rows qkv, Rows out) {
    each_row(space_.pool, rows_, [&](int row) {
      if (const int queries = layer.heads * layer.head_dim; layer.query_norm.weight) {
        rms_norm(qkv[row], layer.query_norm, queries);
        rms_norm(qkv[row] + queries, layer.key_norm, layer.kv_heads * layer.head_dim);
      }
      for (int h = 0; h < layer.heads + layer.kv_heads; ++h) {
        float* head = qkv[row] + h * layer.head_dim;
        if (layer.rotary >= 0) rotate(head, rotations_[layer.rotary][row], program_.rotaries[layer.rotary].pairs);
        if (h >= layer.heads)
          HeadCache<KvFormat>(program_, layer, h - layer.heads).write(places_[row], head, head + layer.kv_heads * layer.head_dim);
      }
    });
    if (!grouped_ || grouped_->heads != layer.heads || grouped_->kv_heads != layer.kv_heads)
      groups_.emplace(*(grouped_ = &layer), input_, space_.scratch.size());
    const PagedAttention<KvFormat> paged{program_, layer, *groups_, places_.data(), qkv, out};
    space_.pool.run(paged.tasks(), [&](int task, int thread) { paged.run(task, space_.scratch[thread]); });
  }

  void keep_wanted() {
    rows_ = input_.wanted_count;
    for (int row = 0; row < rows_; ++row)
      if (input_.wanted[row] != row)
        for (const Rows& buffer : buffers_) std::copy_n(buffer[input_.wanted[row]], buffer.stride, buffer[row]);
  }

  const Program& program_;
  const StepInput& input_;
  Workspace& space_;
  int rows_;
  std::vector<Rows> buffers_, rotations_;
  std::vector<Place> places_;
  std::optional<QueryGroups> groups_;
  const Attention* grouped_ = nullptr;  // the layer that they were made for
};

template <class KvFormat>
void walk(const Program& program, const StepInput& input, float* logits, Workspace& space) {
  Step<KvFormat> step(program, input, space);
  for (int i = 0; i < program.op_count; ++i) step.run(program.ops[i], logits);
}

inline void step(const Program& program, const StepInput& input, float* logits, Workspace& space) {
  (program.caches_floats ? walk<Floats> : walk<FixedPoint>)(program, input, logits, space);
}

// One linear layer alone, for models whose other parts run in torch.
inline void multiply(const Matrix& matrix, float* x, int rows, float* out, Workspace& space) {
  linear(space, matrix, {{x, size_t(matrix.inputs)}, rows}, Into::PLAIN, {out, size_t(matrix.outputs)});
}
