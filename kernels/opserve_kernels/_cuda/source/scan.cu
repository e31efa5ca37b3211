// Running sums along the middle axis of [outer, length, inner].
#include "folds.cuh"

// A thread, or a warp if `lanes` is 32, takes one part of one line. The first launch has no `out`, and only gives each
// part's total. Once those have been summed in turn, the second launch starts each part from the sum before it.
template <class T, class Out> struct Scan {
  static constexpr int RUN = 4;  // A lane takes this many neighbouring elements at a time.
  using Total = TotalSum<T>;
  Out* out;
  const T* x;
  Total* totals;  // These are [outer, parts, inner].
  i64 outer, length, inner, parts, part_length, lanes;

  void run() const {
    Member member(lanes);
    auto [rest, column] = divide(member.item, inner);
    auto [matrix, part] = divide(rest, parts);
    if (matrix >= outer) return;
    i64 top = matrix * length * inner + column;
    i64 end = smaller((part + 1) * part_length, length);
    Total carried = out && part ? totals[member.item - inner] : 0;
    Total lost = 0;  // Rounding has taken this much from `carried`. Narrower floats have bits to spare in a double.
    auto carry = [&](Total more) {
      Total sum = carried + more;
      if constexpr (same<T, double>) {
        Total error = fabs(carried) >= fabs(more) ? (carried - sum) + more : (more - sum) + carried;
        if (sum - sum == 0) lost += error;  // An infinite sum has no error to make up for.
      }
      carried = sum;
    };
    for (i64 first = part * part_length; first < end; first += lanes * RUN) {
      i64 own = first + member.lane * RUN;
      Total sums[RUN];
#pragma unroll
      for (int i = 0; i < RUN; i++) sums[i] = own + i < end ? Total(number(load_one(x + top + (own + i) * inner))) : 0;
#pragma unroll
      for (int i = 1; i < RUN; i++) sums[i] += sums[i - 1];
      Total before = carried + lost;
      if (lanes == 1) {
        carry(sums[RUN - 1]);
      } else {
        Total through = running_sum(sums[RUN - 1]);
        Total earlier = shuffle(through, member.lane ? member.lane - 1 : 0);
        if (member.lane) before += earlier;
        carry(shuffle(through, WARP - 1));
      }
#pragma unroll
      for (int i = 0; i < RUN; i++)
        if (out && own + i < end) out[top + (own + i) * inner] = stored<Out>(before + sums[i]);
    }
    if (!out && member.lane == 0) totals[member.item] = carried + lost;
  }
};
