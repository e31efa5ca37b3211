// Reduces runs of rows: the segment ops, `embedding_bag`, and the duplicates of a scatter.
//
// A run may hold nearly all rows. So each aligned block of FAN rows that lies within one run is folded first, then each
// block of FAN such blocks, and so on. A long run then takes fewer than 2 * FAN items from each of those levels.
#include "folds.cuh"
#include "sorted.cuh"

constexpr int FAN = 128;
constexpr int LONG_RUN = 2 * FAN;  // A run of up to this many rows is read row by row.

// Which sorted positions make up each run. They are given by `starts`, or else every run has `regular_length`.
struct Runs {
  Sorted sorted;
  Indices starts;
  i64 start_count, regular_length, count;

  i64 start(i64 run) const {
    if (run >= start_count) return count;
    return starts.data ? smaller(larger(starts[run], 0), count) : run * regular_length;
  }

  bool are_in_one_run(i64 first, i64 last) const {
    if (sorted.was_unsorted) return sorted.keys()[first] == sorted.keys()[last];
    return start(first_where(0, start_count, [&](i64 run) { return start(run) > first; })) > last;
  }
};

// The rows that the items stand for. An item has `positions` indices, whose rows lie side by side in the result.
template <class T> struct Rows {
  const T* x;
  const T* weights;
  Indices indices;
  i64 row_count, width, positions, has_padding, padding;
};

// A thread's work on N columns.
template <class F, int N> struct Folder {
  using T = typename F::Element;

  struct Partial {
    typename F::Total totals[N];
    i64 count;
  };

  Runs runs;
  Rows<T> rows;
  Partial* partials;  // These are [blocks, packs], level after level.
  i64 levels;

  i64 packs() const { return rows.positions * (rows.width / N); }

  static Partial nothing() {
    Partial partial;
#pragma unroll
    for (auto& total : partial.totals) total = F::identity();
    partial.count = 0;
    return partial;
  }

  Partial* level_at(int level) const {
    i64 before = 0;
    for (i64 blocks = runs.count / FAN; level > 1; level--, blocks /= FAN) before += blocks;
    return partials + before * packs();
  }

  void add_rows(Partial& sum, i64 first, i64 end, i64 pack, int lanes) const {
    constexpr int BATCH = 4;
    auto [position, column] = divide(pack, rows.width / N);
    Indices order = runs.sorted.order();
#pragma unroll 1
    for (i64 at = first; at < end; at += BATCH * lanes) {
      // Each step is taken for the whole batch, so that its loads are in flight together.
      i64 items[BATCH], indices[BATCH];
      bool counts[BATCH];
      Pack<T, N> packs[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; i++) items[i] = order[smaller(at + i * lanes, end - 1)] * rows.positions + position;
#pragma unroll
      for (int i = 0; i < BATCH; i++) indices[i] = rows.indices[items[i]];
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        counts[i] = at + i * lanes < end && !(rows.has_padding && indices[i] == rows.padding);
        if (counts[i]) packs[i] = load<N>(rows.x + inside(indices[i], rows.row_count) * rows.width + column * N);
      }
      typename F::Local locals[N];
#pragma unroll
      for (auto& local : locals) local = typename F::Local(F::identity());
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        if (!counts[i]) continue;
        sum.count++;
        Number<T> weight = rows.weights ? number(load_one(rows.weights + items[i])) : 1;
#pragma unroll
        for (int j = 0; j < N; j++) {
          typename F::Local term = F().read(packs[i].at[j], 0);
          if constexpr (is_float<T>) term *= weight;
          locals[j] = F::join(locals[j], term);
        }
      }
#pragma unroll
      for (int j = 0; j < N; j++) sum.totals[j] = F::join(sum.totals[j], F::widen(locals[j], 0, 0));
    }
  }

  void add_level(Partial& sum, int level, i64 first, i64 end, i64 pack, int lane, int lanes) const {
    if (level == 0) return add_rows(sum, first + lane, end, pack, lanes);
    const Partial* blocks = level_at(level) + pack;
#pragma unroll 2
    for (i64 at = first + lane; at < end; at += lanes) {
      const Partial& block = blocks[at * packs()];
#pragma unroll
      for (int j = 0; j < N; j++) sum.totals[j] = F::join(sum.totals[j], block.totals[j]);
      sum.count += block.count;
    }
  }

  // One lane's share of the items [first, end) of a level. A long range leaves its middle to the level above.
  Partial fold(int level, i64 first, i64 end, i64 pack, int lane, int lanes) const {
    Partial sum = nothing();
#pragma unroll 1
    while (first < end) {
      bool is_long = end - first > LONG_RUN && level < levels;
      i64 from = first;
      i64 to = end;
      if (!is_long) {
        first = end;
      } else if (first % FAN) {
        first = to = first - first % FAN + FAN;
      } else if (end % FAN) {
        end = from = end - end % FAN;
      } else {
        level++;
        first /= FAN;
        end /= FAN;
        continue;
      }
      add_level(sum, level, from, to, pack, lane, lanes);
    }
    return sum;
  }
};

// Fills the blocks of one level of partials. With a level of 0, it writes the result of each run instead.
template <class F, int N> struct FoldRuns : Folder<F, N> {
  typename F::Result* out;
  i64 level, outputs, lanes;

  void run() const {
    Member member(lanes);
    auto [output, pack] = divide(member.item, this->packs());
    bool is_wanted = output < outputs;
    i64 first = 0;
    i64 end = 0;
    if (is_wanted && level == 0) {
      first = this->runs.start(output);
      end = this->runs.start(output + 1);
    } else if (is_wanted) {
      i64 span = 1;
      for (int each = 0; each < level; each++) span *= FAN;
      is_wanted = this->runs.are_in_one_run(output * span, (output + 1) * span - 1);
      first = output * FAN;
      end = is_wanted ? first + FAN : first;
    }
    if (!__any_sync(ALL_LANES, is_wanted)) return;
    auto sum = this->fold(larger(level - 1, 0), first, end, pack, member.lane, lanes);
#pragma unroll
    for (auto& total : sum.totals) total = join_lanes<F>(total, lanes);
    sum.count = join_lanes<CountNonzero<i64, i64>>(sum.count, lanes);
    if (!is_wanted || member.lane) return;
    if (level) {
      this->level_at(level)[member.item] = sum;
      return;
    }
    Pack<typename F::Result, N> results = {};
#pragma unroll
    for (int j = 0; j < N; j++)
      if (sum.count) results.at[j] = F().finish(sum.totals[j], sum.count);
    store(out + member.item * N, results);
  }
};

// Adds each run of updates to the row of `out` that its key names. The threads at a run's first position do that.
template <class T, int N> struct AddRuns : Folder<Sum<T, T>, N> {
  T* out;

  void run() const {
    auto [first, pack] = divide(thread_number(), this->packs());
    i64 count = this->runs.count;
    if (first >= count) return;
    Indices keys = this->runs.sorted.keys();
    i64 row = keys[first];
    if (first && keys[first - 1] == row) return;
    i64 reach = 1;
    while (first + reach < count && keys[first + reach] == row) reach *= 2;
    auto is_past = [&](i64 at) { return keys[at] != row; };
    i64 end = first_where(first + reach / 2 + 1, smaller(first + reach, count), is_past);

    T* target = out + row * this->rows.width + pack * N;
    auto results = bit_cast<Pack<T, N>>(*(Unit<sizeof(T) * N>*)target);
    if (end - first > LONG_RUN) {
      auto sum = this->fold(0, first, end, pack, 0, 1);
#pragma unroll
      for (int j = 0; j < N; j++) results.at[j] = stored<T>(TotalSum<T>(number(results.at[j])) + sum.totals[j]);
    } else {  // These are added one by one, so the result has the bits of a plain loop.
      Indices order = this->runs.sorted.order();
      Wrapping<Number<T>> sums[N];
#pragma unroll
      for (int j = 0; j < N; j++) sums[j] = number(results.at[j]);
#pragma unroll 4
      for (i64 at = first; at < end; at++) {
        Pack<T, N> update = load<N>(this->rows.x + order[at] * this->rows.width + pack * N);
#pragma unroll
        for (int j = 0; j < N; j++) sums[j] += number(update.at[j]);
      }
#pragma unroll
      for (int j = 0; j < N; j++) results.at[j] = stored<T>(sums[j]);
    }
    store(target, results);
  }
};
