// `nearest`, in two steps. One pass on the tensor cores bounds the best score in each chunk of 32 rows, for all
// queries. Then only the chunks that might hold a winner are scored exactly. So the quick arithmetic decides how long
// a search takes, and never what it finds.
#include "scores.cuh"

constexpr int TILE_QUERIES = 8;
constexpr float TINY = 1e-30f;  // Below this, a sum of squares may have lost its digits to underflow.
constexpr float HUGE_SQUARES = 1e30f;

// Adds A [16, 8] times B [8, 8] to C [16, 8], in TF32. With g = lane / 4 and t = lane % 4, a lane holds
// A[g][t], A[g + 8][t], A[g][t + 4] and A[g + 8][t + 4]; B[t][g] and B[t + 4][g]; and
// C[g][2t], C[g][2t + 1], C[g + 8][2t] and C[g + 8][2t + 1].
#if __CUDA_ARCH__ < 800  // These cards have no TF32.
inline void multiply_tiles(float (&c)[4], const float (&a)[4], const float (&b)[2]) {
  int lane = lane_number();
#pragma unroll
  for (int depth = 0; depth < 8; depth++) {
    float upper = shuffle(a[depth / 4 * 2], lane / 4 * 4 + depth % 4);
    float lower = shuffle(a[depth / 4 * 2 + 1], lane / 4 * 4 + depth % 4);
#pragma unroll
    for (int side = 0; side < 2; side++) {
      float factor = shuffle(b[depth / 4], (lane % 4 * 2 + side) * 4 + depth % 4);
      c[side] = fma(upper, factor, c[side]);
      c[2 + side] = fma(lower, factor, c[2 + side]);
    }
  }
}
#elif !defined(EMULATED)
inline void multiply_tiles(float (&c)[4], const float (&a)[4], const float (&b)[2]) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(bit_cast<u32>(a[0])), "r"(bit_cast<u32>(a[1])), "r"(bit_cast<u32>(a[2])), "r"(bit_cast<u32>(a[3])),
        "r"(bit_cast<u32>(b[0])), "r"(bit_cast<u32>(b[1])));
}
#endif

// A warp finds a query's norm, and its direction as a unit vector in TF32.
struct PrepareQueries {
  double* queries;
  double* norms;
  float* directions;
  i64 count, width, metric;

  double squares_of(const double* query) const {
    double squares = 0;
    for (i64 at = lane_number(); at < width; at += WARP) squares = fma(query[at], query[at], squares);
    return shuffle(running_sum(squares), WARP - 1);
  }

  void run() const {
    i64 number = thread_number() / WARP;
    if (number >= count) return;
    double* query = queries + number * width;
    double scale = metric == COSINE ? safe_scale(squares_of(query)) : 1;
    for (i64 at = lane_number(); at < width; at += WARP) query[at] *= scale;
    double norm = sqrt(squares_of(query));
    if (lane_number() == 0) norms[number] = norm;
    for (i64 at = lane_number(); at < width; at += WARP) {
      u32 bits = bit_cast<u32>(float(query[at] / norm));
      directions[number * width + at] = bit_cast<float>((bits + 0x1000) & ~0x1fffu);
    }
  }
};

// Bounds are kept in a unit that spares the scan some arithmetic. This turns one back into a bound on the score.
inline double bound_on_score(float bound, i64 metric, double norm, double side) {
  if (metric == L2) return bound - norm * norm * (1 - side * 1e-9);
  return metric == DOT ? bound * norm : bound;
}

// Bounds the best score of each chunk for each query, as [queries, chunks]. A warp takes a chunk and TILES * 8 queries.
// A chunk with no row for the query gets -inf for both bounds. One with a row whose estimate cannot be trusted gets an
// upper bound of inf.
//
// A dot product does not depend on the order of its terms. So a lane gives the tensor cores N neighbouring elements
// of a row, as it loaded them, and the same elements of a query.
template <class T, int N, int TILES> struct BoundChunks {
  static constexpr int OWN_ROWS = 4;  // A lane works on the rows g, g + 8, g + 16 and g + 24.
  Problem<T> problem;
  const float* directions;
  float* lower_bounds;
  float* upper_bounds;
  i64 chunks;
  double error;  // An estimate is off by at most this share of the product of the two norms.

  // Returns a bit for each of the chunk's rows that a query may find.
  u32 allowed_rows(i64 query, i64 top) const {
    if (query >= problem.query_count) return 0;
    int count = smaller(problem.rows - top, WARP);
    const u8* mask = problem.mask_of(query);
    if (!mask) return ALL_LANES >> (WARP - count);
    u32 bits = 0;
    if (count == WARP) {
      Pack<u8, WARP> flags = load<WARP>(mask + top);
#pragma unroll
      for (int row = 0; row < WARP; row++) bits |= u32(flags.at[row] != 0) << row;
    } else {
      for (int row = 0; row < count; row++) bits |= u32(mask[top + row] != 0) << row;
    }
    return bits;
  }

  void multiply(float (&dots)[TILES][2][4], float (&squares)[OWN_ROWS], i64 top, i64 first_query, u32 wanted) const {
    int g = lane_number() / 4;
#pragma unroll 2
    for (i64 left = 0; left < problem.width; left += 4 * N) {
      i64 column = left + lane_number() % 4 * N;
      float values[OWN_ROWS][N + 1] = {};  // An odd N leaves a zero to pair its last element with.
      Pack<T, N> packs[OWN_ROWS] = {};
#pragma unroll
      for (int row = 0; row < OWN_ROWS; row++)
        if (column < problem.width && wanted >> (g + 8 * row) & 1)
          packs[row] = load<N>(problem.x + (top + g + 8 * row) * problem.width + column);
#pragma unroll
      for (int i = 0; i < OWN_ROWS * N; i++) {
        float value = float(number(packs[i / N].at[i % N]));
        values[i / N][i % N] = value;
        squares[i / N] = fma(value, value, squares[i / N]);
      }
#pragma unroll
      for (int tile = 0; tile < TILES; tile++) {
        i64 query = first_query + tile * TILE_QUERIES + g;
        Pack<float, N> asked = {};
        if (column < problem.width && query < problem.query_count) {
          asked = load<N>(directions + query * problem.width + column);
        }
#pragma unroll
        for (int i = 0; i < N; i += 2) {
          const float b[2] = {asked.at[i], N > 1 ? asked.at[(i + 1) % N] : 0};
#pragma unroll
          for (int half = 0; half < 2; half++) {
            const float a[4] = {values[2 * half][i], values[2 * half + 1][i],
                                values[2 * half][i + 1], values[2 * half + 1][i + 1]};
            multiply_tiles(dots[tile][half], a, b);
          }
        }
      }
    }
  }

  struct Estimate { float value, margin; };

  Estimate estimate(float dot, float squares, float row_norm, float query_norm) const {
    float share = float(error);
    if (problem.scoring.metric == DOT) return {dot, share * row_norm};
    if (problem.scoring.metric == COSINE) return {dot / row_norm, squares > 1e8f * TINY ? 2 * share : infinity()};
    return {2 * query_norm * dot - squares, share * (2 * query_norm * row_norm + squares) + TINY};
  }

  void run() const {
    constexpr int QUERIES = TILES * TILE_QUERIES;
    // The warps that share a chunk are neighbours, so all but the first find it in the cache.
    auto [chunk, group] = divide(thread_number() / WARP, (problem.query_count + QUERIES - 1) / QUERIES);
    if (chunk >= chunks) return;
    int lane = lane_number();
    i64 top = chunk * WARP;
    i64 first_query = group * QUERIES;
    u32 allowed = lane < QUERIES ? allowed_rows(first_query + lane, top) : 0;
    u32 wanted = allowed;
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) wanted |= shuffle(wanted, lane ^ distance);

    float dots[TILES][2][4] = {};
    float squares[OWN_ROWS] = {};
    if (wanted) multiply(dots, squares, top, first_query, wanted);
    float row_norms[OWN_ROWS];
#pragma unroll
    for (int row = 0; row < OWN_ROWS; row++) {
      squares[row] += shuffle(squares[row], lane ^ 1);
      squares[row] += shuffle(squares[row], lane ^ 2);
      row_norms[row] = sqrt(squares[row] + TINY);
    }

#pragma unroll
    for (int each = 0; each < 2 * TILES; each++) {
      int place = each / 2 * TILE_QUERIES + lane % 4 * 2 + each % 2;
      i64 query = first_query + place;
      u32 rows = shuffle(allowed, place);
      float query_norm = query < problem.query_count ? float(problem.norms[query]) : 0;
      float lower = -infinity();
      float upper = -infinity();
#pragma unroll
      for (int row = 0; row < OWN_ROWS; row++) {
        if (!(rows >> (lane / 4 + 8 * row) & 1)) continue;
        float dot = dots[each / 2][row / 2][row % 2 * 2 + each % 2];
        Estimate found = estimate(dot, squares[row], row_norms[row], query_norm);
        bool is_trusted = squares[row] < HUGE_SQUARES && query_norm > 1e-15f && query_norm < 1e15f;
        lower = is_trusted ? fmax(lower, found.value - found.margin) : lower;
        upper = is_trusted ? fmax(upper, found.value + found.margin) : infinity();
      }
#pragma unroll
      for (int distance = 4; distance < WARP; distance *= 2) {
        lower = fmax(lower, shuffle(lower, lane ^ distance));
        upper = fmax(upper, shuffle(upper, lane ^ distance));
      }
      if (lane < 4 && query < problem.query_count) {
        lower_bounds[query * chunks + chunk] = lower;
        upper_bounds[query * chunks + chunk] = upper;
      }
    }
  }
};

// Makes entries [queries, parts, k]. A warp takes some chunks for one query, and a lane one row of each.
template <class T, int N, int SLOTS> struct BestRows {
  Problem<T> problem;
  Entry* out;
  const u64* labels;          // Without them, a row's number is its label.
  const float* upper_bounds;  // Without them, every chunk is scored.
  const float* best_lower_bounds;  // These are [queries, k]. At least k rows score no worse than the last of them.
  u64 label_flip;
  i64 chunks, parts, part_length, k;

  bool might_win(i64 query, i64 chunk) const {
    if (!upper_bounds) return true;
    float upper = upper_bounds[query * chunks + chunk];
    float lower = best_lower_bounds[query * k + k - 1];
    if (upper == -infinity()) return false;
    if (upper == infinity() || lower == -infinity()) return true;
    // Keys are compared, since a lower score may round to a tie.
    const Scoring& scoring = problem.scoring;
    double norm = problem.norms[query];
    return scoring.key(bound_on_score(upper, scoring.metric, norm, 1)) >=
           scoring.key(bound_on_score(lower, scoring.metric, norm, -1));
  }

  void run() const {
    auto [part, query] = divide(thread_number() / WARP, problem.query_count);
    if (part >= parts) return;
    int lane = lane_number();
    const u8* mask = problem.mask_of(query);
    i64 end = smaller((part + 1) * part_length, chunks);
    Best<SLOTS> best(k);
    for (i64 first = part * part_length; first < end; first += WARP) {
      u32 contenders = __ballot_sync(ALL_LANES, first + lane < end && might_win(query, first + lane));
      for (; contenders; contenders &= contenders - 1) {
        i64 row = (first + __ffs(contenders) - 1) * WARP + lane;
        Entry entry = Entry::none();
        if (row < problem.rows && (!mask || mask[row]))
          entry = {problem.template exact_key<N>(query, row), labels ? labels[row] ^ label_flip : u64(row)};
        best.offer(entry);
      }
    }
    best.write(out + (query * parts + part) * k);
  }
};

// Gives the key of every row, as [queries, rows], for a k that is too large for a warp's list.
template <class T, int N> struct AllKeys {
  Problem<T> problem;
  u64* out;
  Indices order;

  void run() const {
    auto [query, place] = divide(thread_number(), problem.rows);
    if (query >= problem.query_count) return;
    i64 row = order[place];
    const u8* mask = problem.mask_of(query);
    out[thread_number()] = mask && !mask[row] ? 0 : problem.template exact_key<N>(query, row);
  }
};

// Gives one search the first `wanted` of each of its queries' k entries.
template <class Score> struct WriteHits {
  Score* scores;
  u64* labels;
  const Entry* entries;
  Scoring scoring;
  u64 label_flip;
  i64 count, wanted, k;

  void run() const {
    if (thread_number() >= count) return;
    auto [query, place] = divide(thread_number(), wanted);
    Entry entry = entries[query * k + place];
    scores[thread_number()] = stored<Score>(scoring.score(entry.key));
    labels[thread_number()] = entry.label ^ label_flip;
  }
};
