// Eight floats at a time: the only code that differs between instruction sets.

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")

constexpr int LANES = 8;
typedef float Lanes __attribute__((vector_size(32)));
typedef uint32_t Words __attribute__((vector_size(32)));

struct Half { uint16_t bits; };
struct BFloat { uint16_t bits; };

template <class Vector = Lanes>
INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

INLINE void store(float* to, Lanes lanes) { std::memcpy(to, &lanes, sizeof lanes); }
INLINE Lanes splat(float x) { return Lanes{x, x, x, x, x, x, x, x}; }
INLINE float total(Lanes x) { return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7])); }

#ifdef KERNEL_AVX2

INLINE Lanes multiply_add(Lanes a, Lanes b, Lanes c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Lanes larger(Lanes a, Lanes b) { return _mm256_max_ps(a, b); }
INLINE Lanes from_halves(const Half* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE uint16_t to_half(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }

#else

INLINE Lanes multiply_add(Lanes a, Lanes b, Lanes c) { return a * b + c; }

INLINE Lanes larger(Lanes a, Lanes b) {
  const Words greater = (Words)(a > b);
  return (Lanes)((greater & (Words)a) | (~greater & (Words)b));
}

// A half's bits, moved into a float's places, are the same number but for 2^112 of exponent bias.
INLINE Lanes from_halves(const Half* from) {
  typedef uint16_t Shorts __attribute__((vector_size(16)));
  const Words bits = __builtin_convertvector(load<Shorts>(from), Words);
  return (Lanes)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
}

INLINE uint16_t to_half(float x) {
  const float scaled = x * 0x1p-112f;
  const uint32_t bits = load<uint32_t>(&scaled), size = bits & 0x7fffffff;
  return (bits >> 16 & 0x8000) | (size + 0xfff + (size >> 13 & 1)) >> 13;
}

#endif

// One row of a panel: its 16 columns as floats.
INLINE void widen(const float* row, Lanes* to) { to[0] = load(row), to[1] = load(row + LANES); }
INLINE void widen(const Half* row, Lanes* to) { to[0] = from_halves(row), to[1] = from_halves(row + LANES); }

// Columns j and j + 8 share a word, so a shift and a mask widen all 16.
INLINE void widen(const BFloat* row, Lanes* to) {
  const Words words = load<Words>(row);
  to[0] = (Lanes)(words << 16), to[1] = (Lanes)(words & 0xffff0000u);
}

INLINE void narrow(float x, float* to) { *to = x; }
INLINE void narrow(float x, Half* to) { to->bits = to_half(x < 65504.f ? (x > -65504.f ? x : -65504.f) : 65504.f); }

// e^x as 2^n * e^r with |r| <= ln(2) / 2, where seven terms of the series reach float precision.
// x is held to +-87, which keeps the result a normal number.
INLINE Lanes exponential(Lanes x) {
  x = -larger(splat(-87.f), -larger(splat(-87.f), x));
  const Lanes rounder = splat(0x1.8p23f), shifted = multiply_add(x, splat(1.44269504f), rounder), n = shifted - rounder;
  const Lanes r = multiply_add(n, splat(-1.42860682e-6f), multiply_add(n, splat(-0.693145752f), x));
  Lanes series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f})
    series = multiply_add(series, r, splat(term));
  return series * (Lanes)(((Words)shifted + 127) << 23);
}
