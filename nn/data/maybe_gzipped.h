#pragma once

#include <memory>
#include <string>

struct gzFile_s;

namespace remat::internal {

// Reads a file from its start, and unpacks it if it is gzipped. Its errors do not name the file.
class MaybeGzipped {
 public:
  explicit MaybeGzipped(const std::string& path);

  bool is_gzipped() const;
  // Returns fewer bytes only at the end of the file. Memory grows with what is really there.
  std::string read(size_t bytes) const;

 private:
  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file_;
};

}  // namespace remat::internal
