// Tiles for formats whose weights decode to integers, with a scale for each group of each output.
//
// A format gives the `weights` of eight inputs in PARTS vectors, and sums that `start`, `add` and `end`. The first tile
// has few rows, decodes as it goes, and leaves a turn's weights decoded for the others.

template <class F>
class IntegerTiles {
 public:
  static constexpr int ROWS = SUMS / 2, FEW_ROWS = 4, EIGHTS = GROUP / 8;

  static INLINE int count(int rows) { return 1 + (std::max(rows - FEW_ROWS, 0) + ROWS - 1) / ROWS; }

  static INLINE int height(int rows, int tiles, bool leads) { return std::min(rows / tiles, leads ? FEW_ROWS : ROWS); }

  INLINE void add(int height, bool leads, const Turn<F>& turn, Ahead ahead, Sums* sums) {
    if (!leads) return with_rows<ROWS>(height, [&](auto R) { multiply<R, Role::FOLLOWS>(turn, ahead, sums); });
    const bool alone = height == turn.panel_rows;
    with_rows<FEW_ROWS>(height, [&](auto R) { alone ? multiply<R, Role::ALONE>(turn, ahead, sums) : multiply<R, Role::LEADS>(turn, ahead, sums); });
  }

 private:
  enum class Role { ALONE, LEADS, FOLLOWS };

  template <int R, Role ROLE>
  __attribute__((noinline)) void multiply(const Turn<F>& given, Ahead ahead, Sums* sums) {
    const Turn<F> turn = given;  // a copy, which no store can touch
    constexpr int C = R == 1 ? ACROSS : 2, PASSES = ACROSS / C;
    if (turn.first == 0) std::fill_n(sums[0], R * PANEL, 0.f);
    for (int g = 0; g < turn.count; ++g) {
      const typename F::Input* x = turn.inputs(g);
      const typename F::Group& group = turn.weights(g);
      ahead.fetch<sizeof group.scales>();
      _Pragma("GCC unroll 1") for (int first = 0; first < ACROSS; first += C) {
        Integers whole[R][C];
        UNROLL for (int r = 0; r < R; ++r) UNROLL for (int c = 0; c < C; ++c) whole[r][c] = F::start(x[r]);
        const char* values = reinterpret_cast<const char*>(x->values);
        _Pragma("GCC unroll 1") for (int eight = 0; eight < EIGHTS; ++eight, advance(values, 4 * F::PARTS)) {
          ahead.fetch<(sizeof group - sizeof group.scales) / EIGHTS / PASSES>();
          UNROLL for (int part = 0; part < F::PARTS; ++part) {
            Words weights[C];
            UNROLL for (int c = 0; c < C; ++c) {
              Words& kept = decoded_[g][eight][part][first + c];
              weights[c] = ROLE == Role::FOLLOWS ? kept : F::weights(group, eight, part, (first + c) * LANES);
              if (ROLE == Role::LEADS) kept = weights[c];
            }
            UNROLL for (int r = 0; r < R; ++r) {
              const Words inputs = splat_word(values + r * sizeof *x + 4 * part);
              UNROLL for (int c = 0; c < C; ++c) whole[r][c] = F::add(inputs, weights[c], whole[r][c]);
            }
            if (ROLE == Role::FOLLOWS) asm("" ::: "memory");  // loading ahead would spill the sums
          }
        }
        UNROLL for (int c = 0; c < C; ++c) {
          const Lanes scales = widen(group.scales + (first + c) * LANES);
          UNROLL for (int r = 0; r < R; ++r) {
            float* sum = sums[r] + (first + c) * LANES;
            store(sum, multiply_add(__builtin_convertvector(F::end(whole[r][c]), Lanes) * scales, splat(x[r].scale), load(sum)));
          }
        }
      }
    }
  }

  Words decoded_[F::TURN_GROUPS][EIGHTS][F::PARTS][ACROSS];
};
