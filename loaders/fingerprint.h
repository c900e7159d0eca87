// How a checkpoint recognizes its data. Checkpoints store these values, so their rules must never change.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace remat::data {

struct DataDigest {
  std::string contents;  // the same for the same bytes, wherever they lie
  std::string dates;     // of the files' last changes; empty if `contents` covers every byte
};

// Of the bytes in memory, followed by those of the files. If the files hold more than `most_read` bytes, it takes their
// sizes, and that many bytes from places spread evenly over them. A file that cannot be read counts as empty.
DataDigest digest_of(std::string_view in_memory, const std::vector<std::string>& files = {},
                     int64_t most_read = int64_t{4} << 30U);

}  // namespace remat::data

namespace remat::internal {

// For a data set's fingerprint(), which is quick and sees only its size, its start or its names.
inline uint64_t hash_bytes(std::string_view bytes, uint64_t hash = 0) {
  for (const char byte : bytes) hash = hash * 257 + static_cast<uint8_t>(byte);
  return hash;
}

}  // namespace remat::internal
