// Matrix products over packed panels.
//
// Every output is one chain of multiply-adds in the order of its inputs, whatever tile or thread it
// falls to. That is why a row's result does not depend on the other rows of its batch.

constexpr int TILE_ROWS = 6;  // 12 sums, 2 weights and 1 input fill AVX2's 16 registers
constexpr int BLOCK_ROWS = 96;

struct Rows {
  float* data;
  size_t stride;
  INLINE float* operator[](size_t row) const { return data + row * stride; }
};

// Memory to fetch while a tile is busy: `pace` bytes for each input.
struct Ahead {
  const void* from;
  int pace;
};

template <int R, int P>
struct Tile {
  Lanes sums[R][2 * P] = {};

  template <class W>
  INLINE void add(Rows x, const W* panel, int inputs, Ahead ahead) {
    const size_t panel_size = size_t(inputs) * PANEL;
    const char* next = static_cast<const char*>(ahead.from);
    _Pragma("GCC unroll 2") for (int k = 0; k < inputs; ++k, next += ahead.pace) {
      Lanes weights[2 * P];
      UNROLL for (int p = 0; p < P; ++p) {
        widen(panel + p * panel_size + k * PANEL, weights + 2 * p);
        __builtin_prefetch(next + p * panel_size * sizeof(W), 0, 2);
      }
      UNROLL for (int r = 0; r < R; ++r) {
        const Lanes input = splat(x[r][k]);
        UNROLL for (int c = 0; c < 2 * P; ++c) sums[r][c] = multiply_add(input, weights[c], sums[r][c]);
      }
    }
  }

  INLINE void write(Rows out) const {
    UNROLL for (int r = 0; r < R; ++r) UNROLL for (int c = 0; c < 2 * P; ++c) store(out[r] + c * LANES, sums[r][c]);
  }
};

// Calls Job<rows>::run, so that the number of rows is known when the loops are compiled.
template <template <int> class Job, class... Arguments>
INLINE void with_rows(int rows, Arguments... arguments) {
  switch (rows) {
    case 1: return Job<1>::run(arguments...);
    case 2: return Job<2>::run(arguments...);
    case 3: return Job<3>::run(arguments...);
    case 4: return Job<4>::run(arguments...);
    case 5: return Job<5>::run(arguments...);
    default: return Job<TILE_ROWS>::run(arguments...);
  }
}

template <int R, int P>
struct Product {
  template <class W>
  __attribute__((noinline)) static void run(Rows x, const W* panel, int inputs, Ahead ahead, Rows out) {
    Tile<R, P> tile;
    tile.add(x, panel, inputs, ahead);
    tile.write(out);
  }
};

template <int R>
using PanelProduct = Product<R, 1>;

template <class W>
void multiply_pair(Rows x, int rows, const W* pair, int inputs, Rows out) {
  constexpr int ROW_BYTES = PANEL * sizeof(W);
  // With so few rows, memory is the limit: read both panels at once.
  if (rows == 1) return Product<1, 2>::run(x, pair, inputs, {pair + 32 * PANEL, ROW_BYTES}, out);
  if (rows == 2) return Product<2, 2>::run(x, pair, inputs, {pair + 32 * PANEL, ROW_BYTES}, out);
  const int tiles = (rows + TILE_ROWS - 1) / TILE_ROWS, pace = (ROW_BYTES + tiles - 1) / tiles;
  for (int p = 0; p < 2; ++p) {
    const W* panel = pair + size_t(p) * inputs * PANEL;
    const char* next_panel = reinterpret_cast<const char*>(panel + size_t(inputs) * PANEL);
    for (int t = 0; t < tiles; ++t) {
      const int first = rows * t / tiles, end = rows * (t + 1) / tiles;
      with_rows<PanelProduct>(end - first, Rows{x[first], x.stride}, panel, inputs,
                              Ahead{next_panel + size_t(t) * pace * inputs, pace},
                              Rows{out[first] + p * PANEL, out.stride});
    }
  }
}

// What becomes of a product's results.
enum class Into { PLAIN, RESIDUAL, GATED };

template <Into into>
INLINE void finish(const float* sums, const float* bias, int column, float* out) {
  Lanes values[PAIR / LANES];
  UNROLL for (int c = 0; c < PAIR / LANES; ++c) {
    values[c] = load(sums + c * LANES);
    if (bias) values[c] += load(bias + column + c * LANES);
  }
  if constexpr (into == Into::GATED) {  // a panel of gates, then its panel of ups
    UNROLL for (int c = 0; c < 2; ++c)
      store(out + column / 2 + c * LANES, values[c] / (1.f + exponential(-values[c])) * values[c + 2]);
  } else {
    UNROLL for (int c = 0; c < PAIR / LANES; ++c) {
      float* to = out + column + c * LANES;
      store(to, into == Into::RESIDUAL ? load(to) + values[c] : values[c]);
    }
  }
}

template <class W, Into into>
void linear(ThreadPool& pool, const Matrix& matrix, Rows x, int rows, Rows out) {
  if (rows == 0) return;
  // A block of rows stays in the second-level cache while the weights stream past it.
  const int most = std::clamp(56 * 1024 / matrix.inputs, 24, BLOCK_ROWS);
  const int blocks = (rows + most - 1) / most, pairs = matrix.outputs / PAIR;
  const int tiles = (rows + TILE_ROWS - 1) / TILE_ROWS;
  pool.run(blocks * pairs, [&](int task, int) {
    const int block = task / pairs, column = task % pairs * PAIR;
    const int first = tiles * block / blocks * TILE_ROWS;
    const int count = std::min(rows, tiles * (block + 1) / blocks * TILE_ROWS) - first;
    alignas(64) float sums[BLOCK_ROWS + TILE_ROWS][PAIR];
    multiply_pair(Rows{x[first], x.stride}, count, static_cast<const W*>(matrix.panels) + size_t(column) * matrix.inputs,
                  matrix.inputs, Rows{sums[0], PAIR});
    for (int r = 0; r < count; ++r) finish<into>(sums[r], matrix.bias, column, out[first + r]);
  });
}
