#include <remat/python/torch/host/adam_formula.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cfenv>
#include <cmath>
#include <cstring>

namespace remat::internal {
namespace {

constexpr int64_t kAdamChunk = 1 << 15;  // elements

uint32_t to_bits(float value) { return std::bit_cast<uint32_t>(value); }
float from_bits(uint32_t bits) { return std::bit_cast<float>(bits); }

// GCC would move float arithmetic into the arms of a ?:, and then not vectorize it for fear of traps.
uint32_t blend(bool condition, uint32_t yes, uint32_t no) { return no ^ ((yes ^ no) & -uint32_t{condition}); }
float blend(bool condition, float yes, float no) { return from_bits(blend(condition, to_bits(yes), to_bits(no))); }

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

// Every rounding here is one of the kernel's, so this needs -ffp-contract=off.
template <typename Format>
void update_chunk_as(const AdamSettings settings, const AdamItem item, int64_t begin) {
  using Bits = typename Format::Bits;
  const auto load = [begin](const std::byte* data, int64_t index) {
    Bits bits;
    std::memcpy(&bits, data + (begin + index) * sizeof bits, sizeof bits);
    return Format::widen(bits);
  };
  const auto store = [begin](std::byte* data, int64_t index, float value) {
    const Bits bits = Format::narrow(value);
    std::memcpy(data + (begin + index) * sizeof bits, &bits, sizeof bits);
  };
  const float beta1 = settings.beta1, beta2 = settings.beta2, decay = settings.weight_decay;
  const float step_size = settings.lr / (1 - item.beta1_power), correction = std::sqrt(1 - item.beta2_power);
  const float shrinkage = settings.lr * decay;
  const bool shrinks = decay != 0;
  const uint32_t sign = settings.maximizes ? 0x80000000 : 0;
  const int count = std::min(kAdamChunk, item.count - begin);
#pragma omp simd
  for (int i = 0; i < count; ++i) {
    const float parameter = load(item.parameter, i);
    const float grad = from_bits(to_bits(load(item.grad, i)) ^ sign), grad_squared = grad * grad;
    const float mean = std::fma(beta1, load(item.mean, i), std::fma(-beta1, grad, grad));
    const float square = std::fma(beta2, load(item.square, i), std::fma(-beta2, grad_squared, grad_squared));
    const float change = step_size * mean / (std::sqrt(square) / correction + settings.eps);
    store(item.parameter, i, blend(shrinks, std::fma(-shrinkage, parameter, parameter), parameter) - change);
    store(item.mean, i, mean);
    store(item.square, i, square);
  }
}

[[gnu::flatten]] void update_chunk(const AdamSettings& settings, const AdamItem& item, int64_t begin) {
  if (settings.dtype == c10::kFloat) return update_chunk_as<Float32Format>(settings, item, begin);
  if (settings.dtype == c10::kBFloat16) return update_chunk_as<BFloat16Format>(settings, item, begin);
  update_chunk_as<Float16Format>(settings, item, begin);
}

#ifdef __x86_64__
// The same bits in fewer instructions.
[[gnu::target("avx2,fma"), gnu::flatten]] void update_chunk_with_avx2(const AdamSettings& settings,
                                                                      const AdamItem& item, int64_t begin) {
  update_chunk(settings, item, begin);
}

[[gnu::target("avx512bw,avx512vl,fma"), gnu::flatten]] void update_chunk_with_avx512(const AdamSettings& settings,
                                                                                     const AdamItem& item,
                                                                                     int64_t begin) {
  update_chunk(settings, item, begin);
}
#endif

// Not inlined, so that no arithmetic can move across a change of the floating-point environment.
[[gnu::noinline]] void update_chunk_fastest(const AdamSettings& settings, const AdamItem& item, int64_t begin) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
    return update_chunk_with_avx512(settings, item, begin);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    return update_chunk_with_avx2(settings, item, begin);
#endif
  update_chunk(settings, item, begin);
}

}  // namespace

void update_on_host(const AdamSettings& settings, std::span<const AdamItem> items,
                    [[maybe_unused]] int threads) noexcept {
  // Chunks are numbered through all items. A thread's numbers only rise, so it needs no table to find their items.
  std::atomic<int64_t> next = 0;
#pragma omp parallel num_threads(std::max(threads, 1))
  {
    std::fenv_t before;
    std::fegetenv(&before);
    std::fesetenv(FE_DFL_ENV);  // Rounds to nearest, keeps subnormals and masks traps.
    int64_t chunk = next++, first = 0;
    for (const AdamItem& item : items) {
      const int64_t end = first + (item.count + kAdamChunk - 1) / kAdamChunk;
      for (; chunk < end; chunk = next++) update_chunk_fastest(settings, item, (chunk - first) * kAdamChunk);
      first = end;
    }
    std::fesetenv(&before);
  }
}

}  // namespace remat::internal
