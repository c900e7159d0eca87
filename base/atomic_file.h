#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace remat::internal {

// Replaces a file all at once. Until commit() returns, the old file stands, whatever happens to the process or the
// disk. A path that is not a regular file, such as /dev/stdout, is written directly.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::string_view bytes);
  void commit();

 private:
  [[noreturn]] void fail_with_errno() const;
  std::filesystem::path folder() const;

  std::filesystem::path path_;
  std::filesystem::path target_;     // with links followed; empty when writing directly
  std::filesystem::path temporary_;  // empty while the new file has no name
  int descriptor_ = -1;
};

}  // namespace remat::internal
