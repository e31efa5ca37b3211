// The exact scores of `nearest`, and the keys by which they are ranked.
#include "best.cuh"

enum Metric { DOT, COSINE, L2 };
enum Precision { IN_FP64, IN_FP32, IN_FP16, IN_BF16 };

// A power of two that brings a vector to where its squares neither overflow nor vanish. A cosine does not change by it.
inline double safe_scale(double squares) { return squares > 1e280 ? 0x1p-600 : squares < 1e-280 ? 0x1p600 : 1; }

// A larger score is always better here, so a distance is negated.
struct Scoring {
  static constexpr u64 NAN_LAST = 1;
  static constexpr u64 NAN_FIRST = ~0ull;
  i64 metric, precision, nan_first;

  // Scores are ranked as they stand once rounded. Every key is above that of `Entry::none()`.
  u64 key(double score) const {
    if (score != score) return nan_first ? NAN_FIRST : NAN_LAST;
    if (precision != IN_FP64) score = float(score);
    if (precision == IN_FP16) score = number(stored<Half>(score));
    if (precision == IN_BF16) score = number(stored<BFloat16>(score));
    return key_of(score);
  }

  double score(u64 key) const {
    if (key == NAN_LAST || key == NAN_FIRST) return not_a_number();
    double score = bit_cast<double>(key >> 63 ? key ^ 1ull << 63 : ~key);
    return metric == L2 ? fabs(score) : score;
  }
};

// The rows, and the queries of all the searches that share a pass.
template <class T> struct Problem {
  const T* x;
  const double* queries;
  const double* norms;
  const u8* const* masks;  // Each query has its mask here, or null. This is null if no query has one.
  i64 rows, width, query_count;
  Scoring scoring;

  const u8* mask_of(i64 query) const { return masks ? masks[query] : nullptr; }

  struct Sums { double total, squares; };

  template <int N> Sums sums(i64 query, i64 row, double scale) const {
    Sums sums = {0, 0};
    bool is_distance = scoring.metric == L2;
#pragma unroll 2
    for (i64 at = 0; at < width; at += N) {
      Pack<T, N> values = load<N>(x + row * width + at);
      Pack<double, N> asked = load<N>(queries + query * width + at);
#pragma unroll
      for (int i = 0; i < N; i++) {
        double value = double(number(values.at[i])) * scale - (is_distance ? asked.at[i] : 0);
        sums.total = fma(value, asked.at[i], sums.total);
        sums.squares = fma(value, value, sums.squares);
      }
    }
    return sums;
  }

  template <int N> u64 exact_key(i64 query, i64 row) const {
    Sums found = sums<N>(query, row, 1);
    if (scoring.metric != COSINE) return scoring.key(scoring.metric == L2 ? -found.squares : found.total);
    if constexpr (same<T, double>)
      if (safe_scale(found.squares) != 1) found = sums<N>(query, row, safe_scale(found.squares));
    return scoring.key(found.total == 0 ? 0 : found.total / (sqrt(found.squares) * norms[query]));
  }
};
