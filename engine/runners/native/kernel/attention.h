// Causal attention over the paged cache, with grouped queries and sliding windows.
//
// Sums run in the order of the sequence's tokens, and a masked token adds an exact zero, so a result
// does not depend on how a prompt was cut into chunks.

INLINE constexpr int padded(int size, int unit) { return (size + unit - 1) / unit * unit; }

// Where a row of the batch sits in its sequence.
struct Place {
  const int32_t* pages;
  int index;
};

// The keys and values of one head of one layer. Keys lie [dimension][token], and values
// [panel of dimensions][token][dimension], so both multiply as weights do.
template <class KV>
struct HeadCache {
  HeadCache(const Model& model, int layer, int kv_head)
      : half(padded(model.head_dim, PANEL) * PANEL),
        page_size(2 * half * model.kv_heads * model.layer_count),
        base(static_cast<KV*>(model.cache) + 2 * half * (layer * model.kv_heads + kv_head)) {}

  INLINE KV* keys(int page) const { return base + page * page_size; }
  INLINE KV* values(int page) const { return keys(page) + half; }

  void write(Place place, const float* key, const float* value, int head_dim) const {
    const int page = place.pages[place.index / PANEL], slot = place.index % PANEL;
    for (int d = 0; d < head_dim; ++d) {
      narrow(key[d], keys(page) + d * PANEL + slot);
      narrow(value[d], values(page) + (d / PANEL * PANEL + slot) * PANEL + d % PANEL);
    }
  }

  size_t half, page_size;
  KV* base;
};

// The tokens [begin, end) of a sequence; begin is the first of a page.
struct Span {
  const int32_t* pages;
  int begin, end;
};

template <int R>
struct Score {
  template <class KV>
  static void run(Rows queries, const HeadCache<KV>* cache, Span span, int head_dim, Rows scores) {
    for (int token = span.begin; token < span.end; token += PANEL) {
      const int32_t* page = span.pages + token / PANEL;
      const KV* next = token + PANEL < span.end ? cache->keys(page[1]) : cache->values(span.pages[span.begin / PANEL]);
      Tile<R, 1> tile;
      tile.add(queries, cache->keys(*page), head_dim, {next, PANEL * sizeof(KV)});
      tile.write({scores.data + token - span.begin, scores.stride});
    }
  }
};

template <int R>
struct Mix {
  template <class KV>
  static void run(Rows weights, const HeadCache<KV>* cache, Span span, int head_dim, Rows out) {
    const int last_page = (span.end - 1) / PANEL;
    for (int d = 0; d < head_dim; d += PANEL) {
      Tile<R, 1> tile;
      for (int token = span.begin; token < span.end; token += PANEL) {
        const int page = token / PANEL;
        const KV* next = cache->values(span.pages[std::min(page + 3, last_page)]) + d * PANEL;
        tile.add({weights.data + token - span.begin, weights.stride}, cache->values(span.pages[page]) + d * PANEL,
                 std::min(PANEL, span.end - token), {next, PANEL * sizeof(KV)});
      }
      tile.write({out.data + d, out.stride});
    }
  }
};

// Turns the scores [first, end) into unnormalized weights and the rest into zeros; returns their sum.
inline float softmax(float* scores, int first, int end, int size) {
  std::fill(scores, scores + first, -INFINITY);
  std::fill(scores + end, scores + size, -INFINITY);
  Lanes peaks = splat(-INFINITY), sum = {};
  for (int i = 0; i < size; i += LANES) peaks = larger(peaks, load(scores + i));
  float peak = peaks[0];
  for (int lane = 1; lane < LANES; ++lane) peak = std::max(peak, float(peaks[lane]));
  for (int i = 0; i < size; i += LANES) {
    const Lanes shifted = load(scores + i) - peak;
    // Weights below e^-60 cannot show in a float sum, and their products would be slow subnormals.
    const Lanes weights = (Lanes)((Words)exponential(shifted) & ~(Words)(shifted < splat(-60.f)));
    store(scores + i, weights);
    sum += weights;
  }
  return total(sum);
}

// Up to TILE_ROWS queries of one sequence that read the same keys. Query q is head q % group of row q / group.
struct Queries {
  int first, count;
};

inline size_t attention_scratch(const Model& model, int longest) {
  return size_t(TILE_ROWS) * (2 * padded(model.head_dim, PANEL) + padded(longest, PANEL) + PANEL);
}

template <class KV>
void attend(const Model& model, int layer, int kv_head, Queries tile, const Place* places, Rows qkv, float* scratch,
            Rows attended) {
  const int group = model.heads / model.kv_heads, head_dim = model.head_dim, window = model.layers[layer].window;
  const auto row = [&](int q) { return (tile.first + q) / group; };
  const auto column = [&](int q) { return (kv_head * group + (tile.first + q) % group) * head_dim; };
  const auto end = [&](int q) { return places[row(q)].index + 1; };
  const auto begin = [&](int q) { return window ? std::max(0, end(q) - window) : 0; };

  const HeadCache<KV> cache(model, layer, kv_head);
  const Span span{places[row(0)].pages, begin(0) / PANEL * PANEL, end(tile.count - 1)};
  const int size = padded(span.end - span.begin, PANEL);
  const Rows queries{scratch, size_t(padded(head_dim, PANEL))}, mixed{queries[TILE_ROWS], queries.stride};
  const Rows scores{mixed[TILE_ROWS], size_t(size + PANEL)};

  const float scale = 1 / std::sqrt(float(head_dim));
  for (int q = 0; q < tile.count; ++q) {
    const float* query = qkv[row(q)] + column(q);
    for (int d = 0; d < head_dim; ++d) queries[q][d] = query[d] * scale;
  }
  with_rows<Score>(tile.count, queries, &cache, span, head_dim, scores);
  float sums[TILE_ROWS];
  for (int q = 0; q < tile.count; ++q) sums[q] = softmax(scores[q], begin(q) - span.begin, end(q) - span.begin, size);
  with_rows<Mix>(tile.count, scores, &cache, span, head_dim, mixed);
  for (int q = 0; q < tile.count; ++q) {
    float* out = attended[row(q)] + column(q);
    for (int d = 0; d < head_dim; ++d) out[d] = mixed[q][d] / sums[q];
  }
}
