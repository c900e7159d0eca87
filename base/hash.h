#pragma once

#include <cstdint>
#include <string_view>

namespace remat::internal {

// Unlike absl::Hash, these give the same value in every process, so that runs repeat.
template <class Integer>
constexpr uint64_t mix(uint64_t hash, Integer value) {
  hash = (hash ^ static_cast<uint64_t>(value)) * 0x9E3779B97F4A7C15ULL + 1;
  return hash ^ (hash >> 32U);
}

constexpr uint64_t hash_text(std::string_view text) {
  uint64_t hash = 0;
  for (const char letter : text) hash = mix(hash, static_cast<unsigned char>(letter));
  return hash;
}

}  // namespace remat::internal
