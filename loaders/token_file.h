#pragma once

#include <remat/loaders/marked_tokens.h>
#include <remat/loaders/token_layout.h>
#include <remat/runtime/tensor/tensor.h>

namespace remat::data {

// A text file as one token a byte, or a file of tokens (as make_tokens.py, nanoGPT and llm.c write them). Either may be
// gzipped.
class TokenFile {
 public:
  // `format` is bytes, tokens, tokens16, tokens32 or tokens64. If it is empty, a name in .bin or .bin.gz means tokens,
  // and so does the header that make_tokens.py writes.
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
  // One such window.
  std::vector<int64_t> tokens(int64_t start, int64_t length, int64_t vocabulary);

  // Only the files of make_tokens.py have marks, texts and a stated vocabulary.
  bool has_marks() const { return marked_.has_value(); }
  bool has_texts() const { return marked_.has_value(); }
  std::optional<int64_t> vocabulary() const;
  // A file without marks is one document, all to be learned.
  std::vector<internal::TokenMarks> marks(int64_t start, int64_t length);
  // The tokens that end answers and texts: those after which, more often than not, nothing is to be learned. It reads
  // the whole file. A file without marks has none.
  std::vector<int64_t> end_tokens();
  // The tokens' bytes, which need not be whole UTF-8. A token outside the file's vocabulary gives none, since models
  // pad theirs. It throws if the file has no texts.
  std::string text_of(const std::vector<int64_t>& tokens) const;

 private:
  void check_window(int64_t start, int64_t length) const;
  std::string read_window(int64_t start, int64_t length);
  int64_t token_at(const char* bytes) const;

  internal::ByteFile file_;
  std::optional<internal::MarkedTokens> marked_;
  internal::TokenLayout layout_;
  int64_t size_;
};

}  // namespace remat::data
