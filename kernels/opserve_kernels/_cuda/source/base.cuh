// The types, memory accesses and warp steps that every kernel uses.
//
// A kernel is a struct. Its fields are its arguments, each one or more 64-bit words, and each thread calls `run()`.
// No header of the toolkit is included, and every function is device code unless it says otherwise.

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

constexpr int BLOCK = 256;  // Every block has this many threads.
constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;
constexpr int PACK_BYTES = 16;  // This is the widest load or store of one thread.

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

template <bool CONDITION, class A, class B> struct Choice { using Type = A; };
template <class A, class B> struct Choice<false, A, B> { using Type = B; };
template <bool CONDITION, class A, class B> using If = typename Choice<CONDITION, A, B>::Type;

template <class To, class From> To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

inline i64 smaller(i64 a, i64 b) { return a < b ? a : b; }
inline i64 larger(i64 a, i64 b) { return a > b ? a : b; }
inline i64 thread_number() { return i64(blockIdx.x) * BLOCK + threadIdx.x; }
inline int lane_number() { return threadIdx.x % WARP; }

struct Division { i64 quotient, remainder; };

// Neither number may be negative. A 64-bit division takes several times as long, so it is avoided where it can be.
inline Division divide(i64 number, i64 divisor) {
  i64 quotient = (number | divisor) >> 32 ? i64(u64(number) / u64(divisor)) : i64(u32(number) / u32(divisor));
  return {quotient, number - quotient * divisor};
}

// A type that moves this many bytes in one instruction.
template <int BYTES>
using Unit = If<BYTES == 1, u8, If<BYTES == 2, u16, If<BYTES == 4, u32, If<BYTES == 8, u64, uint4>>>>;

// N neighbouring elements. In memory they must be aligned to their joint size, or to PACK_BYTES if that is less.
template <class T, int N> struct Pack {
  static constexpr int UNIT_BYTES = sizeof(T) * N < PACK_BYTES ? sizeof(T) * N : PACK_BYTES;
  static constexpr int UNITS = sizeof(T) * N / UNIT_BYTES;
  T at[N];
};

// Reads through the read-only cache, so the running kernel must not write to this memory.
template <int N, class T> Pack<T, N> load(const T* source) {
  using P = Pack<T, N>;
  Unit<P::UNIT_BYTES> units[P::UNITS];
#pragma unroll
  for (int i = 0; i < P::UNITS; i++) units[i] = __ldg((const Unit<P::UNIT_BYTES>*)source + i);
  P pack;
  memcpy(&pack, units, sizeof(P));
  return pack;
}

template <class T> T load_one(const T* source) { return load<1>(source).at[0]; }

template <class T, int N> void store(T* target, const Pack<T, N>& pack) {
  using P = Pack<T, N>;
  Unit<P::UNIT_BYTES> units[P::UNITS];
  memcpy(units, &pack, sizeof(P));
#pragma unroll
  for (int i = 0; i < P::UNITS; i++) ((Unit<P::UNIT_BYTES>*)target)[i] = units[i];
}

// A range of elements, cut where whole packs begin and end. So a row may start at any address.
template <class T> struct AlignedRange {
  static constexpr int N = PACK_BYTES / sizeof(T);
  i64 first, packs_first, packs_end, end;

  AlignedRange(const T* row, i64 first, i64 end) : first(first), end(end) {
    packs_first = smaller(first + i64(-u64(row + first) % PACK_BYTES / sizeof(T)), end);
    packs_end = packs_first + (end - packs_first) / N * N;
  }
};

// INT32 or INT64 numbers. Without data, each position stands for itself.
struct Indices {
  const void* data;
  i64 itemsize;

  i64 operator[](i64 at) const {
    if (!data) return at;
    return itemsize == 4 ? i64(__ldg((const i32*)data + at)) : __ldg((const i64*)data + at);
  }
};

// Counts a negative index from the end. One that is out of range becomes 0, and its check fails the request later.
inline i64 inside(i64 index, i64 size) {
  i64 wrapped = index < 0 ? index + size : index;
  return u64(wrapped) < u64(size) ? wrapped : 0;
}

// The first position in [first, end) at which `holds` is true, or `end`. It must be true from there on.
template <class Test> i64 first_where(i64 first, i64 end, Test holds) {
  while (first < end) {
    i64 middle = first + (end - first) / 2;
    if (holds(middle)) end = middle;
    else first = middle + 1;
  }
  return first;
}

// Gives each lane the value of the lane that it names. Every lane of the warp must call it.
template <class T> T shuffle(T value, int source) {
  static_assert(sizeof(T) % 4 == 0);
  u32 words[sizeof(T) / 4];
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (u32& word : words) word = __shfl_sync(ALL_LANES, word, source);
  memcpy(&value, words, sizeof(T));
  return value;
}

// The running sum over a warp's lanes, each lane's own value included.
template <class T> T running_sum(T value) {
  int lane = lane_number();
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2) {
    T earlier = shuffle(value, lane >= distance ? lane - distance : lane);
    if (lane >= distance) value = earlier + value;
  }
  return value;
}

// Where an element lies in each of several tensors. The axes run from the innermost, and only `rank` of them are set.
template <int TENSORS, int AXES> struct Layout {
  struct Axis { i64 size, strides[TENSORS]; };
  struct Offsets { i64 of[TENSORS]; };
  i64 rank;
  Axis axes[AXES];

  Offsets offsets(i64 position) const {
    Offsets result = {};
#pragma unroll
    for (int axis = 0; axis < AXES; axis++) {
      bool is_last = axis + 1 == rank;
      Division split = is_last ? Division{0, position} : divide(position, axes[axis].size);
#pragma unroll
      for (int tensor = 0; tensor < TENSORS; tensor++) {
        result.of[tensor] += split.remainder * axes[axis].strides[tensor];
      }
      if (is_last) break;
      position = split.quotient;
    }
    return result;
  }
};
