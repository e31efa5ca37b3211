// The steps of the elementwise ops.
#include "map.cuh"

struct Copy {
  template <class T> T operator()(T x) const { return x; }
};

struct Cast {
  template <class T> auto operator()(T x) const { return number(x); }
};

struct Where {
  template <class T> T operator()(Bool condition, T x, T y) const { return condition.byte ? x : y; }
};

// A 64-bit integer as the nearest double, and what that leaves over. So it compares exactly with any other number.
struct Exact {
  double nearest, rest;

  template <class V> static Exact of(V value) {
    if constexpr (is_float<V>) {
      return {value, 0};
    } else {
      double high = double(value >> 32) * 4294967296.0;
      double low = double(u32(value));
      double nearest = high + low;
      return {nearest, low - (nearest - high)};
    }
  }
};

template <class Relation> struct Compare {
  template <class X, class Y> bool operator()(X x, Y y) const {
    if constexpr (same<X, Y>) {
      return Relation::holds(number(x), number(y));
    } else {
      Exact a = Exact::of(x);
      Exact b = Exact::of(y);
      return a.nearest == b.nearest ? Relation::holds(a.rest, b.rest) : Relation::holds(a.nearest, b.nearest);
    }
  }
};

struct Equal { template <class V> static bool holds(V a, V b) { return a == b; } };
struct NotEqual { template <class V> static bool holds(V a, V b) { return a != b; } };
struct Less { template <class V> static bool holds(V a, V b) { return a < b; } };
struct LessEqual { template <class V> static bool holds(V a, V b) { return a <= b; } };

struct IsClose {
  double rtol, atol;
  i64 equal_nan;

  template <class T> bool operator()(T x, T y) const {
    double a = number(x);
    double b = number(y);
    bool is_near = is_finite(a) && is_finite(b) && fabs(a - b) <= atol + rtol * fabs(b);
    return is_near || a == b || (equal_nan && a != a && b != b);
  }
};

struct And { template <class V> static V of(V a, V b) { return a & b; } };
struct Or { template <class V> static V of(V a, V b) { return a | b; } };
struct Xor { template <class V> static V of(V a, V b) { return a ^ b; } };

template <class Connective> struct Logical {
  template <class T> bool operator()(T x, T y) const { return Connective::of(number(x) != 0, number(y) != 0); }
};

struct LogicalNot {
  template <class T> bool operator()(T x) const { return number(x) == 0; }
};

struct BitwiseNot {
  template <class T> T operator()(T x) const { return ~x; }
};

// Applies a function of numbers to elements.
template <class Function> struct On {
  template <class... T> auto operator()(T... elements) const { return Function::of(number(elements)...); }
};

struct Add { template <class V> static V of(V a, V b) { return V(Wrapping<V>(a) + Wrapping<V>(b)); } };
struct Subtract { template <class V> static V of(V a, V b) { return V(Wrapping<V>(a) - Wrapping<V>(b)); } };
struct Multiply { template <class V> static V of(V a, V b) { return V(Wrapping<V>(a) * Wrapping<V>(b)); } };
struct Divide { template <class V> static V of(V a, V b) { return a / b; } };
struct Maximum { template <class V> static V of(V a, V b) { return extreme<true>(a, b); } };
struct Minimum { template <class V> static V of(V a, V b) { return extreme<false>(a, b); } };
struct Clip {
  template <class V> static V of(V x, V low, V high) { return extreme<false>(extreme<true>(x, low), high); }
};

// Division that rounds down, as Python's does. An integer divisor of 0 gives 0, and its check fails the request later.
template <class V> struct Floored {
  V quotient, remainder;

  Floored(V a, V b) {
    if constexpr (is_float<V>) {
      remainder = fmod(a, b);
      quotient = (a - remainder) / b;
    } else if (b == 0 || (is_signed<V> && b == V(-1))) {  // The lowest integer over -1 would overflow.
      remainder = 0;
      quotient = Multiply::of(a, b);
    } else {
      remainder = a % b;
      quotient = a / b;
    }
    if constexpr (is_float<V> || is_signed<V>) {
      if (remainder != 0 && (remainder < 0) != (b < 0)) {
        remainder += b;
        quotient -= 1;
      }
    }
    if constexpr (is_float<V>) {
      V whole = floor(quotient);  // The quotient is within a rounding error of a whole number.
      if (b == 0) quotient = a / b;
      else if (quotient == 0) quotient = copysign(V(0), a / b);
      else quotient = quotient - whole > V(0.5) ? whole + 1 : whole;
      if (remainder == 0) remainder = copysign(V(0), b);
    }
  }
};

struct FloorDivide { template <class V> static V of(V a, V b) { return Floored<V>(a, b).quotient; } };
struct Remainder { template <class V> static V of(V a, V b) { return Floored<V>(a, b).remainder; } };

struct Pow {
  template <class V> static V of(V base, V exponent) {
    if constexpr (is_float<V>) {
      return V(pow(double(base), double(exponent)));  // CUDA's powf may be off by the whole allowed error.
    } else {
      Wrapping<V> result = 1;
      Wrapping<V> square = base;
      for (Wrapping<V> bits = exponent; bits; bits >>= 1) {
        if (bits & 1) result *= square;
        square *= square;
      }
      return V(result);
    }
  }
};

struct Abs {
  template <class V> static V of(V x) {
    if constexpr (is_float<V>) return fabs(x);
    else return x > 0 ? x : Subtract::of(V(0), x);
  }
};

struct Round { template <class V> static V of(V x) { return rint(x); } };
struct Sqrt { template <class V> static V of(V x) { return sqrt(x); } };
struct Exp { template <class V> static V of(V x) { return exp(x); } };
struct Log { template <class V> static V of(V x) { return log(x); } };

struct Sigmoid {
  template <class V> static V of(V x) {
    V small = exp(-fabs(x));  // This never overflows, so a tiny result keeps its digits.
    return (x < 0 ? small : V(1)) / (1 + small);
  }
};

// Gives keys that sort the elements upward, or downward if `flip` has all bits set.
struct SortKey {
  u64 flip;

  template <class T> Key<T> operator()(T x) const { return key_of(x) ^ Key<T>(flip); }
};
