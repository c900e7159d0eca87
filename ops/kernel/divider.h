#pragma once

#include <remat/ops/kernel/numeric.h>

#include <bit>

namespace remat::internal {

// Divides by a fixed positive number. A GPU has no instruction for that, so it multiplies by the reciprocal
// (Granlund and Montgomery, 1994) wherever both numbers have at most 31 bits.
class Divider {
 public:
  struct Result {
    int64_t quotient;
    int64_t remainder;
  };

  Divider(int64_t divisor = 1) : divisor_(divisor) {
    if (divisor <= 0 || divisor > INT32_MAX) return;
    const auto wide = static_cast<uint64_t>(divisor);
    shift_ = static_cast<uint32_t>(std::bit_width(wide - 1));
    reciprocal_ = static_cast<uint32_t>((((uint64_t{1} << shift_) - wide) << 32U) / wide + 1);
  }

  REMAT_KERNEL int64_t value() const { return divisor_; }

  // `number` is not negative.
  REMAT_KERNEL Result divide(int64_t number) const {
    if ((number | divisor_) > INT32_MAX) return {number / divisor_, number % divisor_};
    const auto narrow = static_cast<uint32_t>(number);
    const uint32_t quotient = (static_cast<uint32_t>(uint64_t{narrow} * reciprocal_ >> 32U) + narrow) >> shift_;
    return {quotient, narrow - quotient * static_cast<uint32_t>(divisor_)};
  }

 private:
  int64_t divisor_;
  uint32_t reciprocal_ = 0;
  uint32_t shift_ = 0;
};

// Where the element at some offset lies in a channels-last tensor.
struct Pixel {
  int64_t image;
  int y, x;
  int64_t channel;
};

struct PixelLocator {
  Divider height, width, channels;

  REMAT_KERNEL Pixel operator()(int64_t offset) const {
    const auto [pixel, channel] = channels.divide(offset);
    const auto [row, x] = width.divide(pixel);
    const auto [image, y] = height.divide(row);
    return {image, static_cast<int>(y), static_cast<int>(x), channel};
  }
};

}  // namespace remat::internal
