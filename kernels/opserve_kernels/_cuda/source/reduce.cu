// The loops of the reductions. A long axis is cut into parts, whose totals a second kernel joins.
#include "folds.cuh"

constexpr int BATCH = 4;  // A thread has this many loads in flight.

// Joins COUNT of the packs' elements as a tree, which rounds less than a chain.
template <int FIRST, int COUNT, class F, int N>
typename F::Local fold_pairwise(const F& fold, const Pack<typename F::Element, N>* packs, int stride) {
  if constexpr (COUNT == 1) {
    return fold.read(packs[FIRST / N].at[FIRST % N], FIRST / N * stride + FIRST % N);
  } else {
    typename F::Local left = fold_pairwise<FIRST, COUNT / 2>(fold, packs, stride);
    return F::join(left, fold_pairwise<FIRST + COUNT / 2, COUNT - COUNT / 2>(fold, packs, stride));
  }
}

template <int PACKS, class F>
typename F::Total fold_packs(const F& fold, const typename F::Element* row, i64 first, int stride) {
  constexpr int N = AlignedRange<typename F::Element>::N;
  Pack<typename F::Element, N> packs[PACKS];
#pragma unroll
  for (int i = 0; i < PACKS; i++) packs[i] = load<N>(row + first + i * stride);
  return F::widen(fold_pairwise<0, PACKS * N>(fold, packs, stride), first, 1);
}

// One lane's share of the elements [first, end) of a row.
template <class F>
typename F::Total fold_row(const F& fold, const typename F::Element* row, i64 first, i64 end, int lane, int lanes) {
  AlignedRange<typename F::Element> range(row, first, end);
  typename F::Total total = F::identity();
  int stride = lanes * range.N;
  i64 at = range.packs_first + lane * range.N;
#pragma unroll 1
  for (; at + (BATCH - 1) * stride < range.packs_end; at += BATCH * stride)
    total = F::join(total, fold_packs<BATCH>(fold, row, at, stride));
#pragma unroll 1
  for (; at < range.packs_end; at += stride) total = F::join(total, fold_packs<1>(fold, row, at, stride));
  int head = range.packs_first - first;
#pragma unroll 1
  for (int loose = lane; loose < head + end - range.packs_end; loose += lanes) {
    at = loose < head ? first + loose : range.packs_end + loose - head;
    total = F::join(total, F::widen(fold.read(load_one(row + at), 0), at, 1));
  }
  return total;
}

// Where totals go: finished into `out`, or as they are into `totals` for `JoinParts`.
template <class F> struct Destination {
  typename F::Result* out;
  typename F::Total* totals;
  const void* context;
  i64 count;  // Each output is made of this many elements.

  void put(const F& fold, i64 at, typename F::Total total) const {
    if (totals) totals[at] = total;
    else out[at] = fold.finish(total, count);
  }
};

// Reduces [rows, length] to [rows, parts]. A group of lanes takes each part.
template <class F> struct ReduceRows {
  Destination<F> destination;
  const typename F::Element* x;
  i64 rows, length, parts, part_length, lanes;

  void run() const {
    Member member(lanes);
    auto [row, part] = divide(member.item, parts);
    F fold;
    typename F::Total total = F::identity();
    if (row < rows) {
      fold.start(destination.context, row);
      i64 first = part * part_length;
      total = fold_row(fold, x + row * length, first, smaller(first + part_length, length), member.lane, lanes);
    }
    total = join_group<F>(total, lanes);
    if (row < rows && member.lane == 0) destination.put(fold, member.item, total);
  }
};

// Reduces [outer, length, inner] to [outer, parts, inner]. A thread takes N columns of the rows part, part + parts and
// so on. So a warp reads neighbouring addresses even where the rows are narrow.
template <class F, int N> struct ReduceColumns {
  Destination<F> destination;
  const typename F::Element* x;
  i64 outer, length, inner, parts;

  template <int ROWS>
  void fold_rows(const F (&folds)[N], typename F::Total (&totals)[N], const typename F::Element* top, i64 row) const {
    Pack<typename F::Element, N> packs[ROWS];
#pragma unroll
    for (int i = 0; i < ROWS; i++) packs[i] = load<N>(top + (row + i * parts) * inner);
#pragma unroll
    for (int column = 0; column < N; column++) {
      typename F::Local local = folds[column].read(packs[0].at[column], 0);
#pragma unroll
      for (int i = 1; i < ROWS; i++) local = F::join(local, folds[column].read(packs[i].at[column], i));
      totals[column] = F::join(totals[column], F::widen(local, row, parts));
    }
  }

  void run() const {
    constexpr int ROWS = 2 * BATCH;
    auto [line, pack] = divide(thread_number(), inner / N);
    auto [matrix, part] = divide(line, parts);
    if (matrix >= outer) return;
    F folds[N];
    typename F::Total totals[N];
#pragma unroll
    for (int column = 0; column < N; column++) {
      folds[column].start(destination.context, matrix * inner + pack * N + column);
      totals[column] = F::identity();
    }
    const typename F::Element* top = x + matrix * length * inner + pack * N;
    i64 row = part;
#pragma unroll 1
    for (; row + (ROWS - 1) * parts < length; row += ROWS * parts) fold_rows<ROWS>(folds, totals, top, row);
#pragma unroll 1
    for (; row < length; row += parts) fold_rows<1>(folds, totals, top, row);
#pragma unroll
    for (int column = 0; column < N; column++) {
      destination.put(folds[column], thread_number() * N + column, totals[column]);
    }
  }
};

// Joins the totals that belong to each output. They differ in their part, and in any reduced axes that are left.
template <class F, int AXES> struct JoinParts {
  Destination<F> destination;
  const typename F::Total* totals;
  i64 outputs, parts, lanes;
  Layout<1, AXES> kept, reduced;

  void run() const {
    Member member(lanes);
    typename F::Total total = F::identity();
    if (member.item < outputs) {
      const typename F::Total* own = totals + kept.offsets(member.item).of[0];
#pragma unroll 4
      for (i64 part = member.lane; part < parts; part += lanes) {
        total = F::join(total, own[reduced.offsets(part).of[0]]);
      }
    }
    total = join_group<F>(total, lanes);
    if (member.item >= outputs || member.lane) return;
    F fold;
    fold.start(destination.context, member.item);
    destination.put(fold, member.item, total);
  }
};
