// What each reduction computes, apart from the loop that feeds it.
//
// A loop reads a few elements into a cheap `Local`, and then widens that into a `Total`, which stays accurate at any
// length. Totals are merged in an order that follows from the shape alone, so every run gives the same bits.
#include "numbers.cuh"

// The defaults of a fold that needs neither its output's context nor its elements' positions.
template <class T, class Out, class LocalType, class TotalType> struct Fold {
  using Element = T;
  using Result = Out;
  using Local = LocalType;
  using Total = TotalType;

  void start(const void* context, i64 output) {}
  Local read(T element, int step) const { return Local(number(element)); }
  static Total widen(Local local, i64 first, i64 stride) { return Total(local); }
};

template <class T, class Out>
using LocalSum = If<is_float<T>, If<sizeof(T) == 8 || sizeof(Out) == 8, double, float>, If<sizeof(T) <= 2, i32, u64>>;
template <class T> using TotalSum = If<is_float<T>, double, u64>;

template <class T, class Out> struct Sum : Fold<T, Out, LocalSum<T, Out>, TotalSum<T>> {
  using Signed = If<is_signed<T>, i64, TotalSum<T>>;

  static TotalSum<T> identity() { return 0; }
  template <class V> static V join(V earlier, V later) { return earlier + later; }
  Out finish(TotalSum<T> total, i64 count) const { return stored<Out>(Signed(total)); }
};

template <class T, class Out> struct Mean : Sum<T, Out> {
  Out finish(TotalSum<T> total, i64 count) const {
    using Signed = typename Sum<T, Out>::Signed;
    using V = If<is_float<Out>, double, Signed>;
    return stored<Out>(V(Signed(total)) / V(count));
  }
};

struct Limbs { u64 high, low; };

// The mean of 64-bit integers. Their upper and lower halves are summed apart, so nothing overflows.
template <class T, class Out> struct WideMean : Fold<T, Out, Limbs, Limbs> {
  static Limbs identity() { return {0, 0}; }
  Limbs read(T element, int step) const { return {u64(element >> 32), u32(element)}; }
  static Limbs join(Limbs a, Limbs b) { return {a.high + b.high, a.low + b.low}; }

  Out finish(Limbs total, i64 count) const {
    u64 high = total.high + (total.low >> 32);
    u32 low = u32(total.low);
    bool is_negative = is_signed<T> && i64(high) < 0;
    if (is_negative) {
      high = ~high + (low == 0);
      low = -low;
    }
    u64 magnitude = (high / count << 32) + (high % count << 32 | low) / count;
    return Out(is_negative ? -magnitude : magnitude);
  }
};

template <class T, class Out> struct Prod : Fold<T, Out, TotalSum<T>, TotalSum<T>> {
  static TotalSum<T> identity() { return 1; }
  template <class V> static V join(V earlier, V later) { return earlier * later; }
  Out finish(TotalSum<T> total, i64 count) const { return stored<Out>(total); }
};

template <bool LARGEST, class T, class Out> struct Extreme : Fold<T, Out, Number<T>, Number<T>> {
  static Number<T> identity() { return LARGEST ? lowest<T>() : highest<T>(); }
  static Number<T> join(Number<T> earlier, Number<T> later) { return extreme<LARGEST>(earlier, later); }
  Out finish(Number<T> total, i64 count) const { return stored<Out>(total); }
};

template <class T, class Out> using Max = Extreme<true, T, Out>;
template <class T, class Out> using Min = Extreme<false, T, Out>;

template <class T, class Out> struct CountNonzero : Fold<T, Out, i32, i64> {
  static i64 identity() { return 0; }
  i32 read(T element, int step) const { return number(element) != 0; }
  template <class V> static V join(V earlier, V later) { return earlier + later; }
  Out finish(i64 total, i64 count) const { return stored<Out>(total); }
};

template <class T, class Out> using Any = CountNonzero<T, Out>;

template <class T, class Out> struct All : CountNonzero<T, Out> {
  Out finish(i64 total, i64 count) const { return stored<Out>(total == count); }
};

template <class V, class Position> struct Found {
  V value;
  Position at;
};

// The position of the first extreme value, or of the first NaN.
template <bool LARGEST, class T, class Out>
struct ArgExtreme : Fold<T, Out, Found<Number<T>, i32>, Found<Number<T>, i64>> {
  using Local = Found<Number<T>, i32>;
  using Total = Found<Number<T>, i64>;

  static bool beats(Number<T> a, Number<T> b) { return !(LARGEST ? a <= b : a >= b) && b == b; }
  static Total identity() { return {Extreme<LARGEST, T, T>::identity(), highest<i64>()}; }
  Local read(T element, int step) const { return {number(element), step}; }
  static Local join(Local earlier, Local later) { return beats(later.value, earlier.value) ? later : earlier; }
  static Total widen(Local local, i64 first, i64 stride) { return {local.value, first + local.at * stride}; }

  static Total join(Total a, Total b) {
    bool b_wins = beats(b.value, a.value) || (!beats(a.value, b.value) && b.at < a.at);
    return b_wins ? b : a;
  }

  Out finish(Total total, i64 count) const { return Out(total.at); }
};

template <class T, class Out> using ArgMax = ArgExtreme<true, T, Out>;
template <class T, class Out> using ArgMin = ArgExtreme<false, T, Out>;

// Joins the totals of each group of neighbouring lanes, and gives all of them the result. `lanes` is a power of two.
template <class F> typename F::Total join_lanes(typename F::Total total, int lanes) {
  for (int distance = 1; distance < lanes && distance < WARP; distance *= 2)
    total = F::join(total, shuffle(total, lane_number() ^ distance));
  return total;
}

// The same for groups of up to a whole block. Every thread of the block must call it.
template <class F> typename F::Total join_group(typename F::Total total, int lanes) {
  __shared__ typename F::Total of_warp[BLOCK / WARP];
  total = join_lanes<F>(total, lanes);
  if (lanes <= WARP) return total;
  if (lane_number() == 0) of_warp[threadIdx.x / WARP] = total;
  __syncthreads();
  int first_warp = (threadIdx.x & -lanes) / WARP;
  total = of_warp[first_warp];
  for (int warp = 1; warp < lanes / WARP; warp++) total = F::join(total, of_warp[first_warp + warp]);
  __syncthreads();
  return total;
}

// A thread's place when each group of `lanes` threads, a power of two, shares one item of work.
struct Member {
  i64 item;
  int lane;

  explicit Member(int lanes) : item(thread_number() >> (__ffs(lanes) - 1)), lane(threadIdx.x & (lanes - 1)) {}
};
