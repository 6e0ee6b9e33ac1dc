// Causal attention over the paged cache, with grouped queries and sliding windows.
//
// A query meets its sequence in blocks of 64 tokens, counted from the first token, and keeps a running
// softmax. Queries that have the same pages in a block, of one sequence or of several with a common
// prefix, read it together. Each query's sums are its own, and a masked token adds an exact zero, so a
// result depends neither on its neighbours nor on how a prompt was cut into chunks.

constexpr int BLOCK_PAGES = 4, BLOCK = BLOCK_PAGES * PAGE;
constexpr int TILE_QUERIES = 6, TILE_VECTORS = SUMS / TILE_QUERIES, MOST_QUERIES = 48;

// Where a row of the batch sits in its sequence.
struct Place {
  const int32_t* pages;
  int index;
};

// The keys and values of one head of one layer. In a page, keys lie [dimension][token] and values
// [token][dimension], so both multiply as weights do.
template <class KV>
struct HeadCache {
  HeadCache(const Model& model, int layer, int kv_head)
      : width(padded(model.head_dim, 16)),
        page_size(size_t(2) * PAGE * width * model.kv_heads * model.layer_count),
        base(static_cast<KV*>(model.cache) + size_t(2) * PAGE * width * (layer * model.kv_heads + kv_head)) {}

  INLINE KV* keys(int page) const { return base + page * page_size; }

  // Reads on to a whole vector past each head.
  void write(Place place, const float* key, const float* value, int head_dim) const {
    KV* page = keys(place.pages[place.index / PAGE]);
    const int slot = place.index % PAGE;
    for (int d = 0; d < width; d += LANES) {
      const Integers real = lane_numbers() + d < head_dim;
      KV narrowed[LANES];
      narrow(select(real, load(key + d), Lanes{}), narrowed);
      UNROLL for (int lane = 0; lane < LANES; ++lane) page[(d + lane) * PAGE + slot] = narrowed[lane];
      narrow(select(real, load(value + d), Lanes{}), page + (PAGE + slot) * width + d);
    }
  }

  int width;
  size_t page_size;
  KV* base;
};

// The keys of each page of a block; its values follow them. Past a sequence's end the last page repeats.
template <class KV>
using Block = std::array<const KV*, BLOCK_PAGES>;
using Scores = float[BLOCK];

// Fetches the block's values meanwhile.
template <int R, class KV>
__attribute__((noinline)) void score(Rows queries, const Block<KV>& block, int tokens, Scores* scores) {
  constexpr int C = TILE_VECTORS;
  const int width = queries.stride;
  for (int token = 0; token < tokens; token += C * LANES) {
    const KV* keys[C];
    UNROLL for (int c = 0; c < C; ++c) keys[c] = block[token / PAGE + c * LANES / PAGE] + c * LANES % PAGE;
    Lanes sums[R][C] = {};
    for (int d = 0; d < width; ++d) {
      Lanes key[C];
      UNROLL for (int c = 0; c < C; ++c) key[c] = widen(keys[c] + d * PAGE);
      UNROLL for (int c = 0; c < C; c += PAGE / LANES) __builtin_prefetch(keys[c] + (width + d) * PAGE);
      UNROLL for (int r = 0; r < R; ++r) {
        const Lanes query = splat(queries[r][d]);
        UNROLL for (int c = 0; c < C; ++c) sums[r][c] = multiply_add(query, key[c], sums[r][c]);
      }
    }
    UNROLL for (int r = 0; r < R; ++r) UNROLL for (int c = 0; c < C; ++c) store(scores[r] + token + c * LANES, sums[r][c]);
  }
}

// Adds to C vectors of each query's result, from dimension d on. Fetches the next keys meanwhile.
template <int R, int C, class KV>
__attribute__((noinline)) void mix(const Scores* weights, const Block<KV>& block, const Block<KV>& next,
                                   int tokens, int d, Rows mixed) {
  const int width = mixed.stride;
  Lanes sums[R][C];
  UNROLL for (int r = 0; r < R; ++r) UNROLL for (int c = 0; c < C; ++c) sums[r][c] = load(mixed[r] + d + c * LANES);
  for (int first = 0; first < tokens; first += PAGE) {
    const KV *values = block[first / PAGE] + PAGE * width + d, *ahead = next[first / PAGE] + d;
    for (int token = first; token < std::min(tokens, first + PAGE); ++token, values += width, ahead += width) {
      Lanes value[C];
      UNROLL for (int c = 0; c < C; ++c) value[c] = widen(values + c * LANES);
      UNROLL for (int at = 0; at < C * LANES; at += 64 / sizeof(KV)) __builtin_prefetch(ahead + at);
      UNROLL for (int r = 0; r < R; ++r) {
        const Lanes weight = splat(weights[r][token]);
        UNROLL for (int c = 0; c < C; ++c) sums[r][c] = multiply_add(weight, value[c], sums[r][c]);
      }
    }
  }
  UNROLL for (int r = 0; r < R; ++r) UNROLL for (int c = 0; c < C; ++c) store(mixed[r] + d + c * LANES, sums[r][c]);
}

// Weights below 2^-60 cannot show in a float sum, and their products would be slow subnormals.
INLINE Lanes weight_of(Lanes below_peak) { return select(below_peak < -60.f, Lanes{}, power_of_two(below_peak)); }

struct Query {
  Lanes sum;  // of its weights so far
  float peak;
  const int32_t* pages;
  int begin, end;  // the tokens that it sees

  INLINE bool sees(int start) const { return begin < start + BLOCK && start < end; }

  INLINE bool shares(const Query& other, int start) const {
    if (pages == other.pages) return true;
    return std::min(end, other.end) >= start + BLOCK &&
           !std::memcmp(pages + start / PAGE, other.pages + start / PAGE, BLOCK_PAGES * sizeof *pages);
  }

  // Turns the scores of the block at `start` into weights, and rescales the result so far to match.
  void weigh(float* scores, int start, float* mixed, int width) {
    Lanes block[BLOCK / LANES], peaks = splat(peak);
    UNROLL for (int i = 0; i < BLOCK / LANES; ++i) block[i] = load(scores + i * LANES);
    if (begin > start || end < start + BLOCK) {
      UNROLL for (int i = 0; i < BLOCK / LANES; ++i) {
        const Words past_begin = (Words)(lane_numbers() + (start + i * LANES - begin));
        block[i] = select(past_begin < uint32_t(end - begin), block[i], splat(-INFINITY));
      }
    }
    UNROLL for (int i = 0; i < BLOCK / LANES; ++i) peaks = larger(peaks, block[i]);
    if (const float highest = largest(peaks); highest > peak) {
      const Lanes factor = weight_of(splat(peak - highest));
      for (int d = 0; d < width; d += LANES) store(mixed + d, load(mixed + d) * factor);
      sum *= factor, peak = highest;
    }
    UNROLL for (int i = 0; i < BLOCK / LANES; ++i) {
      const Lanes weights = weight_of(block[i] - peak);
      store(scores + i * LANES, weights);
      sum += weights;
    }
  }
};

// Divides a batch's queries into parties that read much the same pages. A query is a row and one of the
// heads that share a kv head.
class Parties {
 public:
  struct Member { int row, head; };

  Parties(const Model& model, const Batch& batch, const Place* places, int threads) {
    const int group = model.heads / model.kv_heads;
    // Sorted by their pages, the sequences with a common prefix are neighbours.
    std::vector<int> order(batch.segment_count), first_row(batch.segment_count);
    std::iota(order.begin(), order.end(), 0);
    for (int s = 1; s < batch.segment_count; ++s) first_row[s] = first_row[s - 1] + batch.segments[s - 1].rows;
    const auto pages = [&](int s) { return places[first_row[s]].pages; };
    const auto past_pages = [&](int s) { return batch.segments[s].past / PAGE; };
    std::sort(order.begin(), order.end(), [&](int a, int b) {
      return std::lexicographical_compare(pages(a), pages(a) + past_pages(a), pages(b), pages(b) + past_pages(b));
    });
    const int share = int64_t(batch.rows) * model.heads / (4 * threads) / TILE_QUERIES * TILE_QUERIES;
    const size_t most = std::clamp(share, TILE_QUERIES, MOST_QUERIES);
    for (int i = 0; i < batch.segment_count; ++i) {
      const int s = order[i], before = order[std::max(i - 1, 0)], last = BLOCK_PAGES - 1;
      bool joins = i > 0 && std::min(past_pages(s), past_pages(before)) > last && pages(s)[last] == pages(before)[last];
      for (int q = 0; q < batch.segments[s].rows * group; ++q, joins = true) {
        if (!joins || members_.size() - starts_.back() == most) starts_.push_back(members_.size());
        members_.push_back({first_row[s] + q / group, q % group});
      }
    }
    starts_.push_back(members_.size());
  }

  int count() const { return starts_.size() - 1; }
  int size(int party) const { return starts_[party + 1] - starts_[party]; }
  const Member* members(int party) const { return members_.data() + starts_[party]; }

 private:
  std::vector<Member> members_;
  std::vector<size_t> starts_;
};

// One layer's attention. A task is a party and a kv head.
template <class KV>
struct Attention {
  const Model& model;
  int layer;
  const Parties& parties;
  const Place* places;
  Rows qkv, attended;

  int tasks() const { return parties.count() * model.kv_heads; }

  INLINE Query query_of(int row) const {
    const int end = places[row].index + 1, window = model.layers[layer].window;
    return {Lanes{}, -INFINITY, places[row].pages, window ? std::max(0, end - window) : 0, end};
  }

  static INLINE Block<KV> block_of(const HeadCache<KV>& cache, const Query& query, int start) {
    Block<KV> block;
    for (int p = 0; p < BLOCK_PAGES; ++p)
      block[p] = cache.keys(query.pages[std::min(start + p * PAGE, query.end - 1) / PAGE]);
    return block;
  }

  Block<KV> first_block(int task) const {
    const Query query = query_of(parties.members(task % parties.count())->row);
    return block_of({model, layer, task / parties.count()}, query, query.begin / BLOCK * BLOCK);
  }

  void run(int task, Buffer& scratch) const {
    const int kv_head = task / parties.count(), count = parties.size(task % parties.count());
    const Parties::Member* members = parties.members(task % parties.count());
    const HeadCache<KV> cache(model, layer, kv_head);
    const int head_dim = model.head_dim, width = cache.width, first_head = kv_head * (model.heads / model.kv_heads);
    const Rows scaled{scratch.hold<float>(2 * MOST_QUERIES * width), size_t(width)}, mixed{scaled[count], size_t(width)};
    const Block<KV> following = first_block(std::min(task + 1, tasks() - 1));

    const float scale = LOG2_E / std::sqrt(float(head_dim));
    Query queries[MOST_QUERIES];
    int begin = INT32_MAX, end = 0;
    for (int q = 0; q < count; ++q) {
      queries[q] = query_of(members[q].row);
      begin = std::min(begin, queries[q].begin), end = std::max(end, queries[q].end);
      const float* query = qkv[members[q].row] + (first_head + members[q].head) * head_dim;
      for (int d = 0; d < width; d += LANES) {
        store(scaled[q] + d, select(lane_numbers() + d < head_dim, load(query + d) * scale, Lanes{}));
        store(mixed[q] + d, Lanes{});
      }
    }

    for (int start = begin / BLOCK * BLOCK; start < end; start += BLOCK)
      for (int first = 0, size; first < count; first += size) {
        size = 1;
        if (!queries[first].sees(start)) continue;
        while (size < TILE_QUERIES && first + size < count && queries[first + size].sees(start) &&
               queries[first + size].shares(queries[first], start))
          ++size;
        // No other query of the tile sees further into this block than the last.
        const Query& last = queries[first + size - 1];
        const int tokens = std::min(BLOCK, last.end - start);
        const Block<KV> block = block_of(cache, last, start);
        const Block<KV> next = last.sees(start + BLOCK) ? block_of(cache, last, start + BLOCK) : following;
        with_rows<TILE_QUERIES>(size, [&](auto R) {
          const Rows results{mixed[first], mixed.stride};
          alignas(64) Scores scores[R];
          score<R, KV>({scaled[first], scaled.stride}, block, tokens, scores);
          for (int q = 0; q < R; ++q) queries[first + q].weigh(scores[q], start, results[q], width);
          int d = 0;
          for (; d + TILE_VECTORS * LANES <= width; d += TILE_VECTORS * LANES)
            mix<R, TILE_VECTORS, KV>(scores, block, next, tokens, d, results);
          for (; d < width; d += 16) mix<R, 16 / LANES, KV>(scores, block, next, tokens, d, results);
        });
      }

    for (int q = 0; q < count; ++q) {
      float* out = attended[members[q].row] + (first_head + members[q].head) * head_dim;
      const float inverse = 1 / total(queries[q].sum);
      for (int d = 0; d < head_dim; ++d) out[d] = mixed[q][d] * inverse;
    }
  }
};
