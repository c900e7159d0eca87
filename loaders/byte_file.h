#pragma once

#include <fstream>
#include <optional>

#include <remat/loaders/fingerprint.h>

namespace remat::internal {

// A file to read at any place. A plain one may be of any size. A gzipped one is unpacked into memory.
class ByteFile {
 public:
  explicit ByteFile(const std::string& path, int64_t most_unpacked = int64_t{1} << 30U);

  const std::string& path() const { return path_; }
  int64_t size() const { return size_; }
  // Fewer bytes if the file ends first.
  std::string read(int64_t offset, int64_t bytes);
  data::DataDigest digest() const { return unpacked_ ? data::digest_of(*unpacked_) : data::digest_of("", {path_}); }

 private:
  std::string path_;
  int64_t size_;
  std::ifstream in_;
  std::optional<std::string> unpacked_;
};

}  // namespace remat::internal
