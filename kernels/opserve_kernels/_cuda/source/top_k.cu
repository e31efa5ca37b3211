// Picks the k best of each row. A warp takes each part of a row, and the parts' entries are then picked from in turn.
#include "best.cuh"

// Makes entries [rows, parts, k] of x [rows, length], which holds either values or earlier entries.
template <class T, int SLOTS> struct BestOfParts {
  static constexpr int BATCH = 4;
  Entry* out;
  const T* x;
  i64 rows, length, parts, part_length, k;
  u64 flip;  // This has all bits set if the smallest values are the best.

  Entry entry_of(T element, i64 at) const {
    if constexpr (same<T, Entry>) return element;
    else return {Key<T>(key_of(element) ^ Key<T>(flip)), u64(at)};
  }

  // Most batches have no entry that could win, and their packs tell that quickly.
  bool might_win(const T* row, i64 first, const Best<SLOTS>& best) const {
    constexpr int N = AlignedRange<T>::N;
    Pack<T, N> packs[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) packs[i] = load<N>(row + first + (i * WARP + lane_number()) * N);
    bool wins = false;
#pragma unroll
    for (int i = 0; i < BATCH * N; i++) {
      Entry entry = entry_of(packs[i / N].at[i % N], 0);
      // Values come in order of position, so one that only ties has lost.
      wins |= same<T, Entry> ? entry.beats(best.worst) : entry.key > best.worst.key;
    }
    return __any_sync(ALL_LANES, wins || best.worst.is_none());
  }

  void run() const {
    constexpr int BATCH_LENGTH = BATCH * WARP * AlignedRange<T>::N;
    i64 warp = thread_number() / WARP;
    auto [row_number, part] = divide(warp, parts);
    if (row_number >= rows) return;
    const T* row = x + row_number * length;
    AlignedRange<T> range(row, part * part_length, smaller((part + 1) * part_length, length));
    Best<SLOTS> best(k);
#pragma unroll 1
    for (i64 first = range.first, end; first < range.end; first = end) {
      end = first < range.packs_first ? range.packs_first : smaller(first + BATCH_LENGTH, range.end);
      if (end - first == BATCH_LENGTH && !might_win(row, first, best)) continue;
#pragma unroll 1
      for (i64 at = first + lane_number(); at - lane_number() < end; at += WARP)
        best.offer(at < end ? entry_of(load_one(row + at), at) : Entry::none());
    }
    best.write(out + warp * k);
  }
};

// The values are read from x again, since their keys do not keep the bits of a NaN or the sign of a zero.
template <int BYTES> struct WriteBest {
  Unit<BYTES>* values;
  i64* indices;
  const Entry* entries;
  const Unit<BYTES>* x;
  i64 count, k, length;

  void run() const {
    i64 at = thread_number();
    if (at >= count) return;
    i64 index = entries[at].label;
    indices[at] = index;
    values[at] = x[divide(at, k).quotient * length + index];
  }
};

// Makes entries [rows, k] from keys [rows, length], and the positions that a sort put first in each row.
struct EntriesInOrder {
  Entry* out;
  const u64* keys;
  const u64* labels;  // There is one for each column. Without them, a column's number is its label.
  const i64* order;
  i64 count, k, length;

  void run() const {
    if (thread_number() >= count) return;
    auto [row, place] = divide(thread_number(), k);
    i64 position = order[row * length + place];
    i64 column = position - row * length;
    out[thread_number()] = {keys ? keys[position] : 0, labels ? labels[column] : u64(column)};
  }
};
