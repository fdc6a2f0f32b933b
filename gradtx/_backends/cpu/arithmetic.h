// Arithmetic on one element, with XLA's results. It has no branches or calls, so it vectorises.

#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

INLINE uint32_t as_bits(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

INLINE float as_float(uint32_t bits) {
  float x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

// A compiler may turn `?:` into a branch, and then give up on the loop. It leaves a mask alone.
#define DEFINE_SELECT(type)                                                \
  INLINE type select_##type(int32_t which, type if_false, type if_true) { \
    return if_false ^ ((if_false ^ if_true) & (type)-(type)which);         \
  }
DEFINE_SELECT(int8_t)
DEFINE_SELECT(int16_t)
DEFINE_SELECT(int32_t)
DEFINE_SELECT(uint8_t)
DEFINE_SELECT(uint16_t)
DEFINE_SELECT(uint32_t)

INLINE float select_float(int32_t which, float if_false, float if_true) {
  return as_float(select_uint32_t(which, as_bits(if_false), as_bits(if_true)));
}

// Both keep a NaN on either side, and take minus zero to be less than zero.
INLINE float maximum(float a, float b) {
  float larger = select_float((a > b) | (a != a), b, a);
  return select_float(a == b, larger, as_float(as_bits(a) & as_bits(b)));
}

INLINE float minimum(float a, float b) {
  float smaller = select_float((a < b) | (a != a), b, a);
  return select_float(a == b, smaller, as_float(as_bits(a) | as_bits(b)));
}

// The same in one instruction, for a bound that is neither zero nor NaN.
INLINE float at_least(float x, float bound) { return bound > x ? bound : x; }
INLINE float at_most(float x, float bound) { return bound < x ? bound : x; }

INLINE float sign(float x) { return select_float(fabsf(x) > 0, x, copysignf(1, x)); }

// A float becomes the nearest integer that its type holds, and NaN becomes zero.
INLINE float within(float x, float low, float high) {
  return select_float(x == x, 0, at_most(at_least(x, low), high));
}

INLINE int32_t to_int32(float x) {
  return select_int32_t(x >= 0x1p31f, (int32_t)within(x, -0x1p31f, 0x1.fffffep30f), INT32_MAX);
}

INLINE uint32_t to_uint32(float x) {
  return select_uint32_t(x >= 0x1p32f, (uint32_t)within(x, 0, 0x1.fffffep31f), UINT32_MAX);
}

// Rounds the bits of a float to a multiple of 2**dropped, with ties to even.
INLINE uint32_t round_bits(uint32_t bits, int dropped) {
  if (dropped <= 0) return bits;
  uint32_t below_half = (1u << (dropped - 1)) - 1;
  return (bits + below_half + ((bits >> dropped) & 1)) >> dropped << dropped;
}

INLINE float reduce_precision(float x, int exponent_bits, int mantissa_bits) {
  uint32_t bits = round_bits(as_bits(x), 23 - mantissa_bits);
  if (exponent_bits < 8) {
    int32_t exponent = (int32_t)((bits >> 23) & 0xFF) - 127, most = (1 << (exponent_bits - 1)) - 1;
    uint32_t zero = bits & 0x80000000;
    bits = select_uint32_t(exponent > most, bits, zero | 0x7F800000);
    bits = select_uint32_t(exponent <= -most, bits, zero);
  }
  return select_float(x != x, as_float(bits), x);
}

INLINE float from_bfloat16(uint32_t bits) { return as_float(bits << 16); }

INLINE uint32_t to_bfloat16(float x) {
  return select_uint32_t(x != x, round_bits(as_bits(x), 16) >> 16, 0x7FC0);
}

INLINE float from_float16(uint32_t bits) {
  int32_t size = (bits & 0x7FFF) << 13;  // In the places of a float32, whose bias is 112 more.
  uint32_t normal = size + select_uint32_t(size >= 0x7C00 << 13, 112 << 23, 224 << 23);
  float subnormal = as_float(size + (113 << 23)) - 0x1p-14f;
  uint32_t result = select_uint32_t(size < 0x400 << 13, normal, as_bits(subnormal));
  return as_float(result | (bits & 0x8000) << 16);
}

INLINE uint32_t to_float16(float x) {
  float size = fabsf(x);
  uint32_t normal = (round_bits(as_bits(size), 13) - (112 << 23)) >> 13;
  uint32_t subnormal = as_bits(size + 0.5f) - as_bits(0.5f);  // The sum has float16's spacing.
  uint32_t result = select_uint32_t(size < 0x1p-14f, normal, subnormal);
  result = select_uint32_t(size >= 0x1p16f, result, 0x7C00);
  return select_uint32_t(x != x, result | (as_bits(x) >> 16 & 0x8000), 0x7E00);
}

// log(2) as a sum. The first term has so few bits that its product with an exponent is exact.
#define LOG_2_HIGH 0x1.63p-1f
#define LOG_2_LOW -0x1.bd0106p-13f

// exp(x) - 1 for |x| < 0.35, by Taylor's series.
INLINE float small_expm1(float x) {
  float tail = 1.f / 24 + x * (1.f / 120 + x * (1.f / 720 + x * (1.f / 5040)));
  return x + x * x * (1.f / 2 + x * (1.f / 6 + x * tail));
}

INLINE float exponential(float x) {
  float clipped = within(x, -100, 100), n = rintf(clipped * 0x1.715476p0f);
  float mantissa = 1 + small_expm1(fmaf(-n, LOG_2_LOW, clipped - n * LOG_2_HIGH));
  int32_t half = (int32_t)n >> 1;  // 2**n itself may be out of range.
  float result = mantissa * as_float((half + 127) << 23) * as_float(((int32_t)n - half + 127) << 23);
  return select_float(x != x, result, x);
}

INLINE float logarithm(float x) {
  // x is m * 2**n with m between sqrt(1/2) and sqrt(2), and log(m) is 2 * atanh((m - 1) / (m + 1)).
  int32_t n = (int32_t)(as_bits(x) - as_bits(0x1.6a09e6p-1f)) >> 23;
  float m = as_float(as_bits(x) - ((uint32_t)n << 23)), s = (m - 1) / (m + 1), z = s * s;
  float of_m = 2 * (s + s * z * (1.f / 3 + z * (1.f / 5 + z * (1.f / 7 + z * (1.f / 9)))));
  float result = select_float(x < INFINITY, x, n * LOG_2_HIGH + (n * LOG_2_LOW + of_m));
  return select_float(x == 0, select_float(x < 0, result, NAN), -INFINITY);
}

INLINE float hyperbolic_tangent(float x) {
  float twice = 2 * minimum(fabsf(x), 10);
  float growth = select_float(twice < 0.35f, exponential(twice) - 1, small_expm1(twice));
  return copysignf(growth / (growth + 2), x);
}
