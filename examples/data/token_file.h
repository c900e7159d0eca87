#pragma once

#include <remat/remat.h>

#include <fstream>

namespace examples {

// A text file as one token a byte, or a file of little-endian 16-bit tokens (as nanoGPT and llm.c write them). It is
// read as needed, so it may be of any size.
class TokenFile {
 public:
  enum class Format { kBytes, kTokens };

  TokenFile(const std::string& path, Format format);

  int64_t size() const { return size_; }
  // Tells one file from another.
  std::string fingerprint();
  // [starts, length] on the CPU. It throws on a token that is not below `vocabulary`.
  remat::Tensor windows(const std::vector<int64_t>& starts, int64_t length, int64_t vocabulary);

 private:
  std::string read(int64_t offset, int64_t bytes);

  std::string path_;
  std::ifstream in_;
  int64_t token_bytes_;
  int64_t header_bytes_ = 0;
  int64_t size_ = 0;
};

}  // namespace examples
