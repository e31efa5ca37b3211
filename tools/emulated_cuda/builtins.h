// What CUDA C++ has built in, as far as the kernels use it. No standard header is included, since that would be slow.
#include "threads.h"

#define EMULATED
#define __shared__ static
#define memcpy __builtin_memcpy

struct alignas(16) uint4 { unsigned x, y, z, w; };

template <class T> T __ldg(const T* source) { return *source; }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }

inline int __popc(unsigned bits) {
  int count = 0;
  for (; bits; bits &= bits - 1) count++;
  return count;
}

template <class T> void atomicAdd(T* target, T value) { *target += value; }
template <class T> void atomicMax(T* target, T value) { *target = *target > value ? *target : value; }

inline unsigned __shfl_sync(unsigned, unsigned word, int source) { return exchange(&word, 4)[source & 31].words[0]; }
inline void __syncwarp() { __shfl_sync(~0u, 0, 0); }

inline unsigned lanes_that_gave(unsigned own, unsigned wanted) {
  const Slot* given = exchange(&own, 4);
  unsigned lanes = 0;
  for (int lane = 0; lane < 32; lane++) lanes |= unsigned(given[lane].words[0] == wanted) << lane;
  return lanes;
}

inline unsigned __ballot_sync(unsigned, bool holds) { return lanes_that_gave(holds, true); }
inline bool __any_sync(unsigned mask, bool holds) { return __ballot_sync(mask, holds); }
inline unsigned __match_any_sync(unsigned, unsigned value) { return lanes_that_gave(value, value); }

#define UNARY(name) \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name) \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
  inline double name(double x, double y) { return __builtin_##name(x, y); }

namespace math {  // The C library has these names too.
UNARY(fabs) UNARY(floor) UNARY(rint) UNARY(sqrt) UNARY(exp) UNARY(log)
BINARY(fmod) BINARY(copysign) BINARY(pow) BINARY(fmax)
inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
}  // namespace math
using namespace math;

inline unsigned short round_to_half(double value) { return half_of_double(value); }

#if __CUDA_ARCH__ >= 800
// The tensor cores' product, as nearest.cu describes it. They ignore the last 13 bits of each factor.
inline void multiply_tiles(float (&c)[4], const float (&a)[4], const float (&b)[2]) {
  const float own[6] = {a[0], a[1], a[2], a[3], b[0], b[1]};
  const Slot* given = exchange(own, sizeof(own));
  auto factor = [&](int lane, int index) { return __builtin_bit_cast(float, given[lane].words[index] & ~0x1fffu); };
  int lane = threadIdx.x % 32;
  for (int element = 0; element < 4; element++) {
    int row = lane / 4 + element / 2 * 8;
    int column = lane % 4 * 2 + element % 2;
    for (int depth = 0; depth < 8; depth++) {
      float left = factor(row % 8 * 4 + depth % 4, row / 8 + depth / 4 * 2);
      c[element] += left * factor(column * 4 + depth % 4, 4 + depth / 4);
    }
  }
}
#endif
