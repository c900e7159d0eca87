#pragma once

#include <cstdint>
#include <string_view>

namespace examples {

// Checkpoints store it to recognize their data, so it must never change.
inline uint64_t hash_bytes(std::string_view bytes, uint64_t hash = 0) {
  for (const char byte : bytes) hash = hash * 257 + static_cast<uint8_t>(byte);
  return hash;
}

}  // namespace examples
