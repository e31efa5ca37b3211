// A stable radix sort of keys as unsigned numbers, eight bits in each pass, and searches of its result.
#include "sorted.cuh"

constexpr int DIGITS = BLOCK;  // A thread keeps the counts of one digit.
constexpr int ROUNDS = 8;      // A thread takes this many keys.
constexpr int TILE = BLOCK * ROUNDS;

inline int digit_of(i64 key, i64 shift) { return u64(key) >> shift & (DIGITS - 1); }

struct FindDescent {
  i32* is_unsorted;
  Indices keys;
  i64 count;

  void run() const {
    bool descends = false;
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
      i64 at = i64(blockIdx.x) * TILE + round * BLOCK + threadIdx.x;
      if (at + 1 < count) descends |= u64(keys[at]) > u64(keys[at + 1]);
    }
    if (descends && !*is_unsorted) *is_unsorted = 1;
  }
};

// Counts each tile's digits, as [digits, tiles].
struct CountDigits {
  const i32* is_unsorted;
  i32* counts;
  Indices keys;
  i64 count, shift;

  void run() const {
    __shared__ u32 histogram[DIGITS];
    if (!*is_unsorted) return;
    histogram[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
      i64 at = i64(blockIdx.x) * TILE + round * BLOCK + threadIdx.x;
      if (at < count) atomicAdd(&histogram[digit_of(keys[at], shift)], 1u);
    }
    __syncthreads();
    counts[i64(threadIdx.x) * gridDim.x + blockIdx.x] = histogram[threadIdx.x];
  }
};

// Sorts a tile by one digit in shared memory, so that each digit's keys then go out side by side.
template <class Key, class Position> struct MoveByDigit {
  const i32* is_unsorted;
  const i64* ends;  // These are the running sums of the counts.
  Key* keys_out;
  Position* order_out;
  Indices keys, order;
  i64 count, shift;

  void run() const {
    __shared__ int starts[BLOCK / WARP][DIGITS];  // These hold each warp's counts at first.
    __shared__ int warp_sums[BLOCK / WARP];
    __shared__ i64 displacements[DIGITS];
    __shared__ Key tile_keys[TILE];
    __shared__ Position tile_order[TILE];
    if (!*is_unsorted) return;
    int warp = threadIdx.x / WARP;
    int lane = lane_number();
    i64 first = i64(blockIdx.x) * TILE + warp * WARP * ROUNDS + lane;
    for (auto& of_warp : starts) of_warp[threadIdx.x] = 0;
    __syncthreads();

    // Rank each key among its warp's keys with the same digit.
    Key own_keys[ROUNDS];
    int ranks[ROUNDS];
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
      own_keys[round] = first + round * WARP < count ? keys[first + round * WARP] : 0;
    }
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
      bool exists = first + round * WARP < count;
      int digit = digit_of(own_keys[round], shift);
      u32 peers = __match_any_sync(ALL_LANES, exists ? digit : DIGITS);
      int earlier_peers = __popc(peers & ((1u << lane) - 1));
      ranks[round] = starts[warp][digit] + earlier_peers;
      __syncwarp();
      if (exists && earlier_peers == 0) starts[warp][digit] += __popc(peers);
      __syncwarp();
    }
    __syncthreads();

    // Work out where each warp's keys with this thread's digit start in the tile, and where they go from there.
    int total = 0;
    for (auto& of_warp : starts) total += of_warp[threadIdx.x];
    int end = running_sum(total);
    if (lane == WARP - 1) warp_sums[warp] = end;
    __syncthreads();
    for (int earlier = 0; earlier < warp; earlier++) end += warp_sums[earlier];
    displacements[threadIdx.x] = ends[i64(threadIdx.x) * gridDim.x + blockIdx.x] - end;
    int start = end - total;
    for (auto& of_warp : starts) {
      int size = of_warp[threadIdx.x];
      of_warp[threadIdx.x] = start;
      start += size;
    }
    __syncthreads();

#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
      if (first + round * WARP >= count) continue;
      int slot = starts[warp][digit_of(own_keys[round], shift)] + ranks[round];
      tile_keys[slot] = own_keys[round];
      tile_order[slot] = order[first + round * WARP];
    }
    __syncthreads();
    for (int slot = threadIdx.x; slot < smaller(TILE, count - i64(blockIdx.x) * TILE); slot += BLOCK) {
      i64 target = slot + displacements[digit_of(tile_keys[slot], shift)];
      keys_out[target] = tile_keys[slot];
      order_out[target] = tile_order[slot];
    }
  }
};

struct WriteOrder {
  i64* out;
  Sorted sorted;
  i64 count;

  void run() const {
    if (thread_number() < count) out[thread_number()] = sorted.order()[thread_number()];
  }
};

// For each wanted key, finds the first sorted position whose key is not below it, and whether that key is equal.
struct FindKeys {
  i64* positions;
  u8* found;
  Indices wanted;
  Sorted sorted;
  i64 wanted_count, count;

  void run() const {
    if (thread_number() >= wanted_count) return;
    Indices keys = sorted.keys();
    u64 key = wanted[thread_number()];
    i64 position = first_where(0, count, [&](i64 at) { return u64(keys[at]) >= key; });
    if (positions) positions[thread_number()] = position;
    if (found) found[thread_number()] = position < count && u64(keys[position]) == key;
  }
};
