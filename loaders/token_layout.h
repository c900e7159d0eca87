// Where a file's tokens begin, and how wide they are.
#pragma once

#include <remat/loaders/argument_names.h>
#include <remat/loaders/byte_file.h>

namespace remat::internal {

struct TokenLayout {
  int64_t header_bytes;
  int64_t token_bytes;
  std::string doubt{};  // why the file may not be what it is read as; empty if there is no reason
};

// One token a byte. It doubts a file whose first 64 MiB are not UTF-8 text.
TokenLayout layout_of_text(ByteFile& file, const data::ArgumentNames& names);
// Little-endian integers of `token_bytes` each. If that is not given, llm.c's header or the numbers themselves tell.
TokenLayout layout_of_tokens(ByteFile& file, std::optional<int64_t> token_bytes, const data::ArgumentNames& names);

}  // namespace remat::internal
