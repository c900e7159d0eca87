// Where a file's tokens begin, and how wide they are.
#pragma once

#include "data/byte_file.h"

namespace examples {

struct TokenLayout {
  int64_t header_bytes;
  int64_t token_bytes;
  std::string doubt{};  // why the file may not be what it is read as; empty if there is no reason
};

// One token a byte. It doubts a file whose first 64 MiB are not UTF-8 text.
TokenLayout layout_of_text(ByteFile& file);
// Little-endian integers of `token_bytes` each. If that is not given, llm.c's header or the numbers themselves tell.
TokenLayout layout_of_tokens(ByteFile& file, std::optional<int64_t> token_bytes);

}  // namespace examples
