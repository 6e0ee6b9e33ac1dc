// Turns a checkpoint's matrix into panels, and reads a row of one back.

template <class F>
constexpr bool IS_CODES = std::is_base_of_v<ScaledByRun, F>;

template <class Job>
INLINE void with_format(int format, const Job& job) {
  switch (format) {
    case FLOAT32: return job(Plain<float>());
    case FLOAT16: return job(Plain<Half>());
    case BFLOAT16: return job(Plain<BFloat>());
    case CODED_BFLOAT16: return job(Coded());
    case INT8: return job(Bytes());
    case INT4: return job(Nibbles());
    case UINT4: return job(WholeCodes<UINT4>());
    case UINT8: return job(WholeCodes<UINT8>());
    case E2M1: return job(WholeCodes<E2M1>());
    case E4M3: return job(Fp8());
    case UINT4_BY_BYTES: return job(CodesByBytes<UINT4>());
    case E2M1_BY_BYTES: return job(CodesByBytes<E2M1>());
  }
}

// The source's output that a column holds, or -1 for padding. A gated panel is 16 gates and their 16 ups.
inline int source_row(const StoredMatrix& source, int column) {
  if (!source.gated) return column < source.outputs ? column : -1;
  const int half = source.outputs / 2, row = column / PANEL * (PANEL / 2) + column % (PANEL / 2);
  return row < half ? row + (column % PANEL < PANEL / 2 ? 0 : half) : -1;
}

template <class W>
void widen_row(const StoredMatrix& source, int row, float* out) {
  const W* from = static_cast<const W*>(source.weights) + size_t(row) * source.inputs;
  int k = 0;
  for (; k + LANES <= source.inputs; k += LANES) store(out + k, widen(from + k));
  if (k == source.inputs) return;
  W rest[LANES] = {};
  std::copy(from + k, from + source.inputs, rest);
  store(out + k, widen(rest));
}

inline Matrix pack(const StoredMatrix& source, WeightFormat format, Workspace& space) {
  const int outputs = padded(source.outputs, PANEL), groups = groups_of(source.inputs);
  const auto read = std::array{widen_row<float>, widen_row<Half>, widen_row<BFloat>}[source.format];
  char* panels = source.into;
  with_format(format, [&](auto kind) {
    using F = decltype(kind);
    const size_t size = panel_bytes<F>(source.inputs), stride = groups * GROUP + 16;
    if (!panels) panels = space.weights.take<char>(outputs / PANEL * size + sizeof(typename F::Group));  // which a Reader may read
    space.pool.run(outputs / PANEL, [&](int panel, int thread) {
      const Rows rows{space.scratch[thread].hold<float>(PANEL * stride), stride};
      std::fill_n(rows.data, PANEL * stride, 0.f);
      for (int column = 0; column < PANEL; ++column) {
        const int row = source_row(source, panel * PANEL + column);
        if (row >= 0) read(source, row, rows[column]);
      }
      if constexpr (!IS_CODES<F>) F::pack(rows, groups, panels + panel * size, space.patches);
    });
  });
  return {panels, nullptr, nullptr, nullptr, nullptr, format, outputs, source.inputs, 1};
}

// Writes whole groups. A table of embeddings has 8 bits or more, and no codes.
inline void embed(const Matrix& embedding, int token, float* out) {
  with_format(embedding.format, [&](auto kind) {
    using F = decltype(kind);
    typename F::Reader reader{embedding.panels + token / PANEL * panel_bytes<F>(embedding.inputs)};
    if constexpr (!IS_CODES<F> && !std::is_same_v<F, Nibbles>)
      for (int g = 0; g < groups_of(embedding.inputs); ++g) F::unpack(reader, g, token % PANEL, out + g * GROUP);
  });
}
