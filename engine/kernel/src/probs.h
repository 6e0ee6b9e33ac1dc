// The sampler's passes over a row of scores, mirroring sampling/probs.py.

// Sets each weight to change(scores, weights, ids), and adds up each block. Padding scores -infinity.
template <class Change>
INLINE void rewrite(const Probs probs, const Change& change) {
  constexpr int BLOCK = Probs::BLOCK;
  for (int first = 0; first < probs.count; first += BLOCK) {
    const float* scores = probs.scores + first;
    float last[BLOCK];
    if (const int left = probs.count - first; left < BLOCK) {
      std::fill(std::copy_n(scores, left, last), last + BLOCK, -INFINITY);
      scores = last;
    }
    Lanes sum{};
    UNROLL for (int i = 0; i < BLOCK; i += LANES) {
      float* weights = probs.weights + first + i;
      const Lanes changed = change(load(scores + i), weights, lane_numbers() + (first + i));
      store(weights, changed);
      sum += changed;
    }
    probs.sums[first / BLOCK] = total(sum);
  }
}

inline void weigh(const Probs& probs, float best, float inverse_temperature) {
  rewrite(probs, [=](Lanes scores, const float*, Integers) {
    return power_of_two(larger((scores - best) * (inverse_temperature * LOG2_E), splat(-127)));
  });
}

inline void keep_ahead(const Probs& probs, float score, int id) {
  rewrite(probs, [=](Lanes scores, const float* weights, Integers ids) {
    const Lanes old = load(weights);
    return select(scores == score, select(ids < id, old, Lanes{}), select(scores > score, old, Lanes{}));
  });
}
