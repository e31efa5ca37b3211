// A warp's list of the k best entries that it has been offered, kept sorted in its registers.
#include "numbers.cuh"

// The larger key wins, and then the lower label. No two entries are equal, so the order of the offers does not matter.
struct alignas(16) Entry {
  u64 key, label;

  static Entry none() { return {0, ~0ull}; }
  bool is_none() const { return key == 0 && label == ~0ull; }
  bool beats(Entry other) const { return key > other.key || (key == other.key && label < other.label); }
};

// Lane n holds the places from n * SLOTS on, so k is at most 32 * SLOTS. All lanes must make every call together.
template <int SLOTS> struct Best {
  Entry entries[SLOTS];
  Entry worst;  // This is the entry in place k - 1, which a new one must beat.
  int k;

  explicit Best(int k) : worst(Entry::none()), k(k) {
#pragma unroll
    for (Entry& entry : entries) entry = Entry::none();
  }

  void insert(Entry entry) {
    int lane = lane_number();
    Entry previous = shuffle(entries[SLOTS - 1], lane ? lane - 1 : 0);
    bool beats_previous = lane && entry.beats(previous);
    Entry last = entry;
#pragma unroll
    for (int slot = 0; slot < SLOTS; slot++) {
      Entry old = entries[slot];
      bool beats_old = entry.beats(old);
      if (beats_old) entries[slot] = beats_previous ? previous : entry;
      if (slot == (k - 1) % SLOTS) last = entries[slot];
      previous = old;
      beats_previous = beats_old;
    }
    worst = shuffle(last, (k - 1) / SLOTS);
  }

  // Takes one entry from each lane.
  void offer(Entry own) {
    while (u32 contenders = __ballot_sync(ALL_LANES, own.beats(worst))) {
      int source = __ffs(contenders) - 1;
      insert(shuffle(own, source));
      if (lane_number() == source) own = Entry::none();
    }
  }

  void write(Entry* out) const {
#pragma unroll
    for (int slot = 0; slot < SLOTS; slot++)
      if (int place = lane_number() * SLOTS + slot; place < k) out[place] = entries[slot];
  }
};
