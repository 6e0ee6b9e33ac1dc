// Weights that were published quantized, with their own codes, scales and zeros. Activations stay float32.
//
// Every kind of code becomes a float16 by the same steps: it is moved to the top of 16 bits, shifted down with its
// sign, masked, and given some bits. An integer then stands as 1024 + n, and a small float as itself times a power
// of two. Its weight is (that - zero) * factor * scale. kernel/codes.py packs the panels.

template <int BITS>
struct Codes {
  static constexpr int HEADER_BYTES = 0, TURN_GROUPS = 2, DEPTH = 16 / BITS;
  using Input = Plain<float>::Input;
  struct Group { uint16_t words[GROUP / DEPTH][PANEL]; };  // the first input is in the lowest bits
  using Reader = PlainReader<Group>;

  static INLINE void prepare(const float* x, Input& input) { Plain<float>::prepare(x, input); }
};

// The first tile widens a turn's weights, and all multiply them as floats.
template <int BITS>
class Tiles<Codes<BITS>> : public Tiles<Plain<float>> {
 public:
  using F = Codes<BITS>;

  INLINE void add(int height, bool leads, const Turn<F>& turn, Ahead, Sums* sums) {
    for (int g = 0; leads && g < turn.count; ++g) decode(turn, g, widened_[g]);
    Plain<float>::Reader reader{reinterpret_cast<const char*>(widened_) - turn.first * sizeof *widened_};
    const Turn<Plain<float>> floats{turn.x, turn.rows, reader, turn.first, turn.count};
    Tiles<Plain<float>>::add(height, false, floats, {reinterpret_cast<const char*>(widened_), 0}, sums);
  }

 private:
  static INLINE Lanes scales_at(const Codebook& book, size_t at) {
    if (book.scale_format == FLOAT32) return widen(reinterpret_cast<const float*>(book.scales) + at);
    if (book.scale_format == FLOAT16) return widen(reinterpret_cast<const Half*>(book.scales) + at);
    return widen(reinterpret_cast<const BFloat*>(book.scales) + at);
  }

  __attribute__((noinline)) static void decode(const Turn<F>& turn, int g, Plain<float>::Group& out) {
    typedef int16_t Signed __attribute__((vector_size(4 * LANES)));
    typedef uint16_t Unsigned __attribute__((vector_size(4 * LANES)));
    const Codebook book = *turn.matrix->codebook;
    const typename F::Group& group = turn.weights(g);
    const int runs = (turn.matrix->inputs + book.run - 1) / book.run, stretch = std::gcd(book.run, GROUP);
    for (size_t line = 0; line < sizeof group; line += 64) __builtin_prefetch(reinterpret_cast<const char*>(&group) + LEAD + line, 0, 2);
    for (int start = 0; start < GROUP; start += stretch)
      UNROLL for (int column = 0; column < PANEL; column += 2 * LANES) {
        const int run = std::min(((turn.first + g) * GROUP + start) / book.run, runs - 1);
        Lanes scales[2], offsets[2];
        UNROLL for (int c = 0; c < 2; ++c) {
          const size_t at = (size_t(turn.column / PANEL) * runs + run) * PANEL + column + c * LANES;
          scales[c] = scales_at(book, at) * book.factor;
          offsets[c] = -(book.zeros ? from_halves(load<Shorts>(book.zeros + at)) : splat(book.zero)) * scales[c];
        }
        for (int k = start; k < start + stretch; k += F::DEPTH) {
          const Unsigned words = load<Unsigned>(group.words[k / F::DEPTH] + column);
          UNROLL for (int i = 0; i < F::DEPTH; ++i) {
            const Signed top = (Signed)(words << (16 - BITS * (i + 1)));
            const Signed halves = (top >> book.shift & int16_t(book.mask)) | int16_t(book.bits);
            UNROLL for (int c = 0; c < 2; ++c)
              store(out.weights[k + i][column + c * LANES], multiply_add(from_halves(half_of(halves, c)), scales[c], offsets[c]));
          }
        }
      }
  }

  template <class Wide>
  static INLINE Shorts half_of(const Wide& both, int half) { return load<Shorts>(reinterpret_cast<const Shorts*>(&both) + half); }

  alignas(64) Plain<float>::Group widened_[F::TURN_GROUPS];
};
