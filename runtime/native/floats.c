/* Conversions between doubles, integers and the bits of each float type, as in operations.py. */
#include "launcher.h"

#include <math.h>

static int exponent_bits(int type) { return type == TYPE_F16 ? 5 : 8; }
static int fraction_bits(int type) { return type == TYPE_F16 ? 10 : 7; }

static uint64_t half_to_bits(int type, double value) {
  const int fraction = fraction_bits(type), lowest = 2 - (1 << (exponent_bits(type) - 1));
  const uint64_t infinity = (uint64_t)((1 << exponent_bits(type)) - 1) << fraction;
  if (isnan(value)) return infinity | (uint64_t)1 << (fraction - 1);
  const uint64_t sign = signbit(value) ? 0x8000 : 0;
  if (isinf(value) || value == 0) return sign | (value == 0 ? 0 : infinity);
  int exponent = ilogb(value);
  if (exponent < lowest) exponent = lowest;
  uint64_t significand = (uint64_t)rint(ldexp(fabs(value), fraction - exponent));
  uint64_t bits = ((uint64_t)(exponent - lowest) << fraction) + significand;
  return sign | (bits < infinity ? bits : infinity);
}

static double bits_to_half(int type, uint64_t bits) {
  const int fraction = fraction_bits(type), top = (1 << exponent_bits(type)) - 1;
  const int exponent = (int)(bits >> fraction) & top;
  const int tail = (int)bits & ((1 << fraction) - 1);
  double value = exponent == top ? (tail ? NAN : INFINITY)
                                 : ldexp(tail | (exponent > 0) << fraction,
                                         (exponent ? exponent : 1) - top / 2 - fraction);
  return bits & 0x8000 ? -value : value;
}

uint64_t float_to_bits(int type, double value) {
  if (type == TYPE_F32) {
    float narrow = (float)value;
    uint32_t bits;
    memcpy(&bits, &narrow, sizeof bits);
    return isnan(value) ? 0x7FC00000 : bits;
  }
  if (type == TYPE_F64) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return isnan(value) ? 0x7FF8000000000000 : bits;
  }
  return half_to_bits(type, value);
}

double bits_to_float(int type, uint64_t bits) {
  double value;
  if (type == TYPE_F32) {
    uint32_t low = (uint32_t)bits;
    float narrow;
    memcpy(&narrow, &low, sizeof narrow);
    value = narrow;
  } else if (type == TYPE_F64) {
    memcpy(&value, &bits, sizeof value);
  } else {
    value = bits_to_half(type, bits);
  }
  return isnan(value) ? copysign(NAN, value) : value; /* fmin and pow mind a signalling NaN */
}

uint64_t integer_to_float(int type, uint64_t magnitude, bool negative) {
  /* A sticky low bit keeps the detour through a double from rounding twice. */
  if (type != TYPE_F64 && magnitude >> 53)
    magnitude = (magnitude & ~(uint64_t)0x7FF) | (magnitude & 0x7FF ? 0x800 : 0);
  return float_to_bits(type, negative ? -(double)magnitude : (double)magnitude);
}

uint64_t float_to_integer(double value, int bits, bool is_signed) {
  const uint64_t highest = (UINT64_MAX >> (64 - bits)) >> is_signed;
  const double limit = ldexp(1, bits - is_signed);
  if (isnan(value) || (!is_signed && value <= 0)) return 0;
  if (value >= limit) return highest;
  if (value <= -limit) return ~highest;
  return is_signed ? (uint64_t)(int64_t)value : (uint64_t)value;
}
