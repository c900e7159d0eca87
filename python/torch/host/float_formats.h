// The GPU's conversions between float and the types of weights, in forms that GCC vectorizes.
#pragma once

#include <c10/core/ScalarType.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace remat::internal {

inline uint32_t to_bits(float value) { return std::bit_cast<uint32_t>(value); }
inline float from_bits(uint32_t bits) { return std::bit_cast<float>(bits); }

// GCC would move float arithmetic into the arms of a ?:, and then not vectorize it for fear of traps.
inline uint32_t blend(bool condition, uint32_t yes, uint32_t no) { return no ^ ((yes ^ no) & -uint32_t{condition}); }
inline float blend(bool condition, float yes, float no) {
  return from_bits(blend(condition, to_bits(yes), to_bits(no)));
}

// The GPU narrows to nearest even, and its only NaN has every bit set but the sign.
struct Float32Format {
  using Bits = uint32_t;
  static float widen(uint32_t bits) { return from_bits(bits); }
  static Bits narrow(float value) { return std::isnan(value) ? 0x7fffffff : to_bits(value); }
};

struct BFloat16Format {
  using Bits = uint16_t;
  static float widen(uint32_t bits) { return from_bits(bits << 16); }
  static Bits narrow(float value) {
    const uint32_t bits = to_bits(value);
    return blend(std::isnan(value), 0x7fffu, (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  }
};

// GCC 12 does not vectorize conversions of _Float16. Floats from 0.5 to 1 are as far apart as its subnormals.
struct Float16Format {
  using Bits = uint16_t;
  static float widen(uint32_t bits) {
    const uint32_t size = bits & 0x7fff;
    const uint32_t normal = (size << 13) + blend(size >= 0x7c00, 224u << 23, 112u << 23);
    const uint32_t subnormal = to_bits(from_bits(to_bits(0.5f) + size) - 0.5f);
    return from_bits((bits & 0x8000) << 16 | blend(size < 0x400, subnormal, normal));
  }
  static Bits narrow(float value) {
    const uint32_t size = to_bits(value) & 0x7fffffff;
    const uint32_t normal = std::min((size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13, 0x7c00u);
    const uint32_t subnormal = to_bits(from_bits(size) + 0.5f) - to_bits(0.5f);
    const uint32_t sign = to_bits(value) >> 16 & 0x8000;
    return blend(std::isnan(value), 0x7fffu, sign | blend(size < to_bits(0x1p-14f), subnormal, normal));
  }
};

inline bool has_format(c10::ScalarType dtype) {
  return dtype == c10::kFloat || dtype == c10::kBFloat16 || dtype == c10::kHalf;
}

template <class Use>
void with_format(c10::ScalarType dtype, Use use) {
  if (dtype == c10::kFloat) return use(Float32Format{});
  dtype == c10::kBFloat16 ? use(BFloat16Format{}) : use(Float16Format{});
}

template <class Format>
float load_as(const std::byte* data, int64_t index) {
  typename Format::Bits bits;
  std::memcpy(&bits, data + index * sizeof bits, sizeof bits);
  return Format::widen(bits);
}

template <class Format>
void store_as(std::byte* data, int64_t index, float value) {
  const typename Format::Bits bits = Format::narrow(value);
  std::memcpy(data + index * sizeof bits, &bits, sizeof bits);
}

}  // namespace remat::internal
