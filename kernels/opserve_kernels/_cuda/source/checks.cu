// Checks values that lie on the card. A broken rule sets a flag, which the host reads when it needs the result.
#include "numbers.cuh"

template <class Rule, class T> struct Check {
  static constexpr int BATCH = 4;
  static constexpr int N = PACK_BYTES / sizeof(T);
  i32* is_broken;
  const T* x;
  i64 count;
  Rule rule;

  void run() const {
    i64 first = (i64(blockIdx.x) * BATCH * BLOCK + threadIdx.x) * N;
    bool holds = true;
    Pack<T, N> packs[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      if (first + i * BLOCK * N + N <= count) packs[i] = load<N>(x + first + i * BLOCK * N);
#pragma unroll
    for (int i = 0; i < BATCH * N; i++) {
      i64 pack = first + i / N * BLOCK * N;
      if (pack + N <= count) holds &= rule.holds(number(packs[i / N].at[i % N]), pack + i % N, x);
    }
    i64 last = count - 1 - thread_number();
    if (thread_number() < count % N) holds &= rule.holds(number(x[last]), last, x);
    if (!holds && !*is_broken) *is_broken = 1;
  }
};

template <int AXES> struct InBounds {
  i64 wraps, has_padding, padding, depth, sizes[AXES];

  bool holds(i64 index, i64 at, const void* x) const {
    i64 size = sizes[0];
    if (depth > 1) {
      i64 coordinate = divide(at, depth).remainder;
#pragma unroll
      for (int axis = 1; axis < AXES; axis++) size = axis == coordinate ? sizes[axis] : size;
    }
    return (index < size && index >= (wraps ? -size : 0)) || (has_padding && index == padding);
  }
};

struct AreOffsets {
  i64 length;

  template <class T> bool holds(i64 offset, i64 at, const T* x) const {
    return at ? offset >= x[at - 1] && offset <= length : offset == 0;
  }
};

struct Between {
  double below, above;

  bool holds(double value, i64 at, const void* x) const { return value > below && value < above; }
};

struct IsNonzero {
  i64 unused;

  template <class V> bool holds(V value, i64 at, const void* x) const { return value != 0; }
};

struct IsNotNegative {
  i64 unused;

  bool holds(i64 value, i64 at, const void* x) const { return value >= 0; }
};
