// Turns a stored element into a number to compute with, and back.
#include "base.cuh"

struct Bool { u8 byte; };
struct Half { u16 bits; };
struct BFloat16 { u16 bits; };

template <class T> constexpr bool is_half = same<T, Half> || same<T, BFloat16>;
template <class T> constexpr bool is_float = is_half<T> || same<T, float> || same<T, double>;
template <class T> constexpr bool is_signed = same<T, i8> || same<T, i16> || same<T, i32> || same<T, i64>;

#ifndef EMULATED
inline float widen_half(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

inline u16 round_to_half(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

inline u16 round_to_half(double value) {
  u16 bits;
  asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(value));
  return bits;
}
#endif

inline u16 round_to_bfloat16(float value) {
  u32 bits = bit_cast<u32>(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float infinity() { return bit_cast<float>(0x7f800000u); }
inline float not_a_number() { return bit_cast<float>(0x7fc00000u); }
template <class V> bool is_finite(V value) { return fabs(value) < V(infinity()); }

// Numbers have at least 32 bits, as registers do.
template <class T> using Number = If<is_half<T>, float, If<(sizeof(T) < 4), i32, T>>;

template <class T> Number<T> number(T element) {
  if constexpr (same<T, Bool>) return element.byte != 0;
  else if constexpr (same<T, Half>) return widen_half(element.bits);
  else if constexpr (same<T, BFloat16>) return bit_cast<float>(u32(element.bits) << 16);
  else return element;
}

// Floats round to the nearest even value, and integers wrap.
template <class T, class V> T stored(V value) {
  if constexpr (same<T, Bool>) return {u8(value != V(0))};
  else if constexpr (same<T, Half>) return {round_to_half(If<same<V, double>, double, float>(value))};
  else if constexpr (same<T, BFloat16>) return {round_to_bfloat16(float(value))};
  else return T(value);
}

// The type in which to add and multiply. Signed integers may not overflow in C++, so they wrap as unsigned ones.
template <class V> using Wrapping = If<is_float<V>, V, Unit<sizeof(V)>>;

template <class T> Number<T> highest() {
  if constexpr (is_float<T>) return infinity();
  else return Number<T>(~0ull >> (64 - 8 * sizeof(T) + is_signed<T>));
}

template <class T> Number<T> lowest() {
  if constexpr (is_float<T>) return -infinity();
  else if constexpr (is_signed<T>) return -highest<T>() - 1;
  else return 0;
}

// The larger or the smaller of two numbers, and NaN if either is.
template <bool LARGEST, class V> V extreme(V a, V b) { return (LARGEST ? a > b : a < b) || a != a ? a : b; }

// An unsigned integer that orders as the element does. NaN is above all numbers, and -0.0 equals 0.0.
template <class T> using Key = If<sizeof(T) == 8, u64, u32>;

template <class T> Key<T> key_of(T element) {
  constexpr Key<T> SIGN = Key<T>(1) << (8 * sizeof(Key<T>) - 1);
  Number<T> value = number(element);
  if constexpr (is_float<T>) {
    Key<T> bits = bit_cast<Key<T>>(value);
    return value != value ? ~Key<T>(0) : value < 0 ? ~bits : bits | SIGN;
  } else {
    return is_signed<T> ? Key<T>(value) ^ SIGN : Key<T>(value);
  }
}
