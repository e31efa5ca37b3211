// `softmax`, `log_softmax` and `normalize`. Each finds a line's peak, sums a term for each element to get a factor,
// and then scales the elements.
#include "map.cuh"
#include "reduce.cu"

// The sum of a line's terms. Its context is the peak of each line.
template <class T, class FactorType> struct SumOfTerms : Fold<T, FactorType, FactorType, double> {
  using Factor = FactorType;
  Number<T> peak;

  void start(const void* peaks, i64 line) { peak = ((const Number<T>*)peaks)[line]; }
  static double identity() { return 0; }
  template <class V> static V join(V earlier, V later) { return earlier + later; }
};

template <class T> struct Softmax : SumOfTerms<T, Number<T>> {
  using V = Number<T>;
  using Peak = Max<T, V>;

  V read(T x, int step) const { return exp(number(x) - this->peak); }
  V finish(double total, i64 count) const { return 1 / V(total); }
  static V scaled(T x, V peak, V factor) { return exp(number(x) - peak) * factor; }
};

template <class T> struct LogSoftmax : Softmax<T> {
  using V = Number<T>;

  V finish(double total, i64 count) const { return log(V(total)); }
  static V scaled(T x, V peak, V factor) { return peak == -infinity() ? peak : number(x) - peak - factor; }
};

// Squares are summed as doubles. Only those of doubles can overflow or vanish, so only doubles are divided by the peak.
template <class T> struct Normalize : SumOfTerms<T, double> {
  using V = Number<T>;

  struct Peak : Max<T, V> {
    V read(T x, int step) const { return fabs(number(x)); }
  };

  static double relative(T x, V peak) { return same<T, double> && peak > 0 ? number(x) / peak : number(x); }

  double read(T x, int step) const {
    double value = relative(x, this->peak);
    return value * value;
  }

  double finish(double total, i64 count) const {
    return this->peak == 0 || this->peak == infinity() ? 0 : 1 / sqrt(total);
  }

  static V scaled(T x, V peak, double factor) { return V(relative(x, peak) * factor); }
};

// The last step alone, for lines whose peaks and factors were found by separate reductions.
template <class F> struct Scale {
  template <class T> auto operator()(T x, Number<T> peak, typename F::Factor factor) const {
    return F::scaled(x, peak, factor);
  }
};

// All three steps for rows that stay in the cache between them, so that memory is read once.
template <class F> struct ScaleRows {
  using T = typename F::Element;
  T* out;
  const T* x;
  i64 rows, length, lanes;

  void run() const {
    Member member(lanes);
    i64 end = member.item < rows ? length : 0;  // Spare threads have no elements, but must take part in the joins.
    const T* source = x + member.item * end;
    T* target = out + member.item * end;
    F fold;
    fold.peak = join_group<typename F::Peak>(fold_row(typename F::Peak(), source, 0, end, member.lane, lanes), lanes);
    auto factor = fold.finish(join_group<F>(fold_row(fold, source, 0, end, member.lane, lanes), lanes), length);
    auto scaled = [&](T element) { return stored<T>(F::scaled(element, fold.peak, factor)); };

    AlignedRange<T> range(source, 0, end);
    constexpr int N = AlignedRange<T>::N;
#pragma unroll 2
    for (i64 at = range.packs_first + member.lane * N; at < range.packs_end; at += lanes * N) {
      Pack<T, N> pack = load<N>(source + at);
#pragma unroll
      for (T& element : pack.at) element = scaled(element);
      store(target + at, pack);
    }
#pragma unroll 1
    for (i64 loose = member.lane; loose < range.packs_first + end - range.packs_end; loose += lanes) {
      i64 at = loose < range.packs_first ? loose : range.packs_end + loose - range.packs_first;
      target[at] = scaled(load_one(source + at));
    }
  }
};
