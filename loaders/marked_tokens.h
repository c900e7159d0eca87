// remat's own file of tokens, which tools/make_tokens.py writes and docs/loaders.md describes.
#pragma once

#include <remat/loaders/byte_file.h>

namespace remat::internal {

struct TokenMarks {
  bool begins_document;
  bool is_learned;
};

// What such a file says around its tokens.
struct MarkedTokens {
  static constexpr int64_t kHeaderBytes = 24;
  static constexpr int64_t kTokenBytes = 4;
  static constexpr uint32_t kBeginsDocument = 1U << 31U;
  static constexpr uint32_t kNotLearned = 1U << 30U;
  static constexpr uint32_t kTokenMask = kNotLearned - 1;

  int64_t size;
  std::vector<std::string> texts;  // one for each token of the vocabulary
};

// Nothing for a file of another kind. It throws on one that is cut off, damaged or of another version.
std::optional<MarkedTokens> find_marked_tokens(ByteFile& file);

}  // namespace remat::internal
