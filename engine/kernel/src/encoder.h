// The layers of a BERT, as `TorchLayers` in encoders/layers.py has them. Its texts lie end to end, with no padding.

// The exact one, to within 3e-5.
INLINE Lanes gelu(Lanes x) {
  const Lanes square = clamp(x * x, 50);
  return times_sigmoid(x, x * (1.59501577f + square * (0.0740112920f - 0.000703033577f * square)));
}

inline void layer_norm(float* x, const LayerNorm& norm, int size) {
  Lanes sums = {};
  int i = 0;
  for (; i + LANES <= size; i += LANES) sums += load(x + i);
  const float mean = std::accumulate(x + i, x + size, total(sums)) / size;
  for (int d = 0; d < size; ++d) x[d] -= mean;
  const float inverse = inverse_rms(x, size, norm.epsilon);
  for (int d = 0; d < size; ++d) x[d] = x[d] * inverse * norm.weight[d] + norm.bias[d];
}

constexpr int QUERIES = SUMS / 2, COLUMNS = 2 * LANES;

// QUERIES rows of `a` times `b`, which has `depth` rows and a multiple of COLUMNS columns.
INLINE void multiply_queries(Rows a, Rows b, int depth, int columns, Rows out) {
  for (int column = 0; column < columns; column += COLUMNS) {
    Lanes sums[QUERIES][2] = {};
    for (int k = 0; k < depth; ++k) {
      const Lanes left = load(b[k] + column), right = load(b[k] + column + LANES);
      UNROLL for (int r = 0; r < QUERIES; ++r) {
        const Lanes factor = splat(a[r][k]);
        sums[r][0] = multiply_add(factor, left, sums[r][0]), sums[r][1] = multiply_add(factor, right, sums[r][1]);
      }
    }
    UNROLL for (int r = 0; r < QUERIES; ++r) store(out[r] + column, sums[r][0]), store(out[r] + column + LANES, sums[r][1]);
  }
}

// Turns scores in base 2 into weights, and returns their sum. There is room for whole vectors.
INLINE float exponentiate(float* scores, int count) {
  std::fill(scores + count, scores + padded(count, LANES), -INFINITY);
  Lanes most = splat(-INFINITY), sums = {};
  for (int k = 0; k < count; k += LANES) most = larger(most, load(scores + k));
  const float best = largest(most);
  for (int k = 0; k < count; k += LANES) {
    // With a floor well above the subnormal numbers, whose products are slow.
    const Lanes weights = power_of_two(larger(splat(-64), load(scores + k) - best));
    store(scores + k, weights), sums += weights;
  }
  return total(sums);
}

// One head of one text, in which each token sees all.
inline void attend(const Encoder& encoder, Rows qkv, int length, int head, Rows out, Buffer& scratch) {
  const int width = encoder.width, dim = width / encoder.heads, first = head * dim;
  const size_t wide = padded(length, COLUMNS) + COLUMNS, deep = padded(dim, COLUMNS);
  float* room = scratch.hold<float>((dim + QUERIES) * wide + (length + 2 * QUERIES) * deep);
  const Rows keys{room, wide}, scores = keys.from(dim), values{scores[QUERIES], deep};
  const Rows queries = values.from(length), results = queries.from(QUERIES);
  for (int d = 0; d < dim; ++d) std::fill(keys[d] + length, keys[d + 1], 0.f);
  for (int t = 0; t < length; ++t) {
    for (int d = 0; d < dim; ++d) keys[d][t] = qkv[t][width + first + d];
    std::fill(std::copy_n(qkv[t] + 2 * width + first, dim, values[t]), values[t + 1], 0.f);
  }
  const float scale = LOG2_E / std::sqrt(float(dim));
  for (int start = 0; start < length; start += QUERIES) {
    const int count = std::min(QUERIES, length - start);
    for (int r = 0; r < QUERIES; ++r) {
      const float* query = qkv[start + std::min(r, count - 1)] + first;
      for (int d = 0; d < dim; ++d) queries[r][d] = query[d] * scale;
    }
    multiply_queries(queries, keys, dim, length, scores);
    float sums[QUERIES];
    for (int r = 0; r < count; ++r) {
      if (encoder.distance_biases) {
        const float* biases = encoder.distance_biases + head * (2 * encoder.reach + 1) + encoder.reach - start - r;
        for (int t = 0; t < length; ++t) scores[r][t] += biases[t] * LOG2_E;
      }
      sums[r] = exponentiate(scores[r], length);
    }
    multiply_queries(scores, values, length, dim, results);
    for (int r = 0; r < count; ++r)
      for (int d = 0; d < dim; ++d) out[start + r][first + d] = results[r][d] * (1 / sums[r]);
  }
}

// `states` has a row for each token, and `starts` the first row of each text and then their end.
inline void encode(const Encoder& encoder, float* states, const int32_t* starts, int texts, Workspace& space) {
  const int rows = starts[texts], width = encoder.width;
  space.buffers.resize(2);
  const Rows x = rows_of(space.buffers[0], rows, width);
  const auto each = [&](const auto& job) { each_row(space.pool, rows, job); };
  each([&](int row) { std::fill(std::copy_n(states + size_t(row) * width, width, x[row]), x[row + 1], 0.f); });
  for (const EncoderLayer* layer = encoder.layers; layer < encoder.layers + encoder.layer_count; ++layer) {
    const Rows qkv = rows_of(space.buffers[1], rows, layer->qkv.outputs);
    linear(space, layer->qkv, {x, rows}, {}, qkv);
    // A head's results take the place of its queries.
    space.pool.run(texts * encoder.heads, [&](int task, int thread) {
      const int text = task / encoder.heads;
      const Rows own = qkv.from(starts[text]);
      attend(encoder, own, starts[text + 1] - starts[text], task % encoder.heads, own, space.scratch[thread]);
    });
    linear(space, layer->out, {qkv, rows}, {Activation::NONE, true}, x);
    each([&](int row) { layer_norm(x[row], layer->attention_norm, width); });
    const Rows inner = rows_of(space.buffers[1], rows, layer->up.outputs);
    linear(space, layer->up, {x, rows}, {}, inner);
    each([&](int row) {
      for (float* at = inner[row]; at < inner[row] + layer->up.outputs; at += LANES) store(at, gelu(load(at)));
    });
    linear(space, layer->down, {inner, rows}, {Activation::NONE, true}, x);
    each([&](int row) { layer_norm(x[row], layer->output_norm, width); });
  }
  each([&](int row) { std::copy_n(x[row], width, states + size_t(row) * width); });
}
