#pragma once

#include <remat/remat.h>

#include "data/token_layout.h"

namespace examples {

// A text file as one token a byte, or a file of tokens (as nanoGPT and llm.c write them). Either may be gzipped.
class TokenFile {
 public:
  // `format` is bytes, tokens, tokens16, tokens32 or tokens64. If it is empty, a name in .bin or .bin.gz means tokens.
  TokenFile(const std::string& path, const std::string& format);

  int64_t size() const { return size_; }
  bool is_text() const { return layout_.token_bytes == 1; }
  // Prints how the file is read, and any doubt about that.
  void describe() const;
  // Tells one file from another by its start.
  std::string fingerprint();
  DataDigest digest() const { return file_.digest(); }
  // [starts, length] on the CPU. It throws on a token that is not in the vocabulary.
  remat::Tensor windows(const std::vector<int64_t>& starts, int64_t length, int64_t vocabulary);

 private:
  int64_t token_at(const char* bytes) const;

  ByteFile file_;
  TokenLayout layout_;
  int64_t size_;
};

}  // namespace examples
