// The loop of every elementwise op and strided copy. A step turns up to three elements into a number.
#include "numbers.cuh"

struct Absent { u8 unused; };  // A step with fewer operands has this type for the others.
struct Verdict { u8 byte; };   // An output of this type is one BOOL that starts true, and any false result clears it.

// A thread takes packs of N elements. If N > 1, the innermost axis has strides of 0 or 1, and is either the only axis
// or a multiple of N long.
template <class Step, int N, int AXES, class Out, class X, class Y = Absent, class Z = Absent>
struct Map : Step {
  static constexpr int PACKS = N > 1 ? 2 : 4;
  Out* out;
  const X* x;
  const Y* y;
  const Z* z;
  i64 count;
  Layout<4, AXES> layout;

  template <int M> struct Operands {
    i64 out_offset;
    Pack<X, M> x;
    Pack<Y, M> y;
    Pack<Z, M> z;
  };

  template <int M, class T> static Pack<T, M> read(const T* source, i64 offset, i64 stride) {
    Pack<T, M> pack = {};
    if constexpr (!same<T, Absent>) {
      if (M == 1 || stride) return load<M>(source + offset);
      T element = load_one(source + offset);
#pragma unroll
      for (int i = 0; i < M; i++) pack.at[i] = element;
    }
    return pack;
  }

  template <int M> Operands<M> fetch(i64 position) const {
    auto at = layout.offsets(position);
    const i64* strides = layout.axes[0].strides;
    return {at.of[0], read<M>(x, at.of[1], strides[1]), read<M>(y, at.of[2], strides[2]),
            read<M>(z, at.of[3], strides[3])};
  }

  auto apply(X a, Y b, Z c) const {
    if constexpr (same<Y, Absent>) return Step::operator()(a);
    else if constexpr (same<Z, Absent>) return Step::operator()(a, b);
    else return Step::operator()(a, b, c);
  }

  template <int M> void finish(const Operands<M>& operands) const {
    if constexpr (same<Out, Verdict>) {
      bool holds = true;
#pragma unroll
      for (int i = 0; i < M; i++) holds &= apply(operands.x.at[i], operands.y.at[i], operands.z.at[i]);
      if (!holds && out->byte) out->byte = 0;
    } else {
      Pack<Out, M> results;
#pragma unroll
      for (int i = 0; i < M; i++) {
        results.at[i] = stored<Out>(apply(operands.x.at[i], operands.y.at[i], operands.z.at[i]));
      }
      store(out + operands.out_offset, results);
    }
  }

  void run() const {
    i64 first = (i64(blockIdx.x) * PACKS * BLOCK + threadIdx.x) * N;
    Operands<N> operands[PACKS];
    // All loads are issued before the first result is needed.
#pragma unroll
    for (int i = 0; i < PACKS; i++)
      if (first + i * BLOCK * N + N <= count) operands[i] = fetch<N>(first + i * BLOCK * N);
#pragma unroll
    for (int i = 0; i < PACKS; i++)
      if (first + i * BLOCK * N + N <= count) finish(operands[i]);
    if constexpr (N > 1)
      if (thread_number() < count % N) finish(fetch<1>(count - 1 - thread_number()));
  }
};
