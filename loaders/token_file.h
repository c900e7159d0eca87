#pragma once

#include <remat/loaders/token_layout.h>
#include <remat/runtime/tensor/tensor.h>

namespace remat::data {

// A text file as one token a byte, or a file of tokens (as nanoGPT and llm.c write them). Either may be gzipped.
class TokenFile {
 public:
  // `format` is bytes, tokens, tokens16, tokens32 or tokens64. If it is empty, a name in .bin or .bin.gz means tokens.
  explicit TokenFile(const std::string& path, const std::string& format = "", const ArgumentNames& names = {});

  int64_t size() const { return size_; }
  bool is_text() const { return layout_.token_bytes == 1; }
  int64_t token_bits() const { return 8 * layout_.token_bytes; }
  // Why the file may not be what it is read as, for a warning; empty if there is no reason.
  const std::string& doubt() const { return layout_.doubt; }
  // Tells one file from another by its start.
  std::string fingerprint();
  DataDigest digest() const { return file_.digest(); }
  // [starts, length] on the CPU. It throws on a token that is not in the vocabulary.
  Tensor windows(const std::vector<int64_t>& starts, int64_t length, int64_t vocabulary);

 private:
  int64_t token_at(const char* bytes) const;

  ByteFile file_;
  TokenLayout layout_;
  int64_t size_;
};

}  // namespace remat::data
