// The sampler's passes over a row of scores, mirroring decoding/odds.py.

// Sets each weight to change(scores, weights, ids), and adds up each block. Padding scores -infinity.
template <class Change>
INLINE void rewrite(const Odds odds, const Change& change) {
  constexpr int BLOCK = Odds::BLOCK;
  for (int first = 0; first < odds.count; first += BLOCK) {
    const float* scores = odds.scores + first;
    float last[BLOCK];
    if (const int left = odds.count - first; left < BLOCK) {
      std::fill(std::copy_n(scores, left, last), last + BLOCK, -INFINITY);
      scores = last;
    }
    Lanes sum{};
    UNROLL for (int i = 0; i < BLOCK; i += LANES) {
      float* weights = odds.weights + first + i;
      const Lanes changed = change(load(scores + i), weights, lane_numbers() + (first + i));
      store(weights, changed);
      sum += changed;
    }
    odds.sums[first / BLOCK] = total(sum);
  }
}

inline void weigh(const Odds& odds, float best, float sharpness) {
  rewrite(odds, [=](Lanes scores, const float*, Integers) {
    return power_of_two(larger((scores - best) * (sharpness * LOG2_E), splat(-127)));
  });
}

inline void keep_ahead(const Odds& odds, float score, int id) {
  rewrite(odds, [=](Lanes scores, const float* weights, Integers ids) {
    const Lanes old = load(weights);
    return select(scores == score, select(ids < id, old, Lanes{}), select(scores > score, old, Lanes{}));
  });
}
