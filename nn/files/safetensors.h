#pragma once

#include <remat/nn/files/serialize.h>

namespace remat::internal {

struct StoredFile : TensorFile {
  // Whether each tensor's fields are in alphabetical order. Release 0.1 wrote them so; PyTorch's library and later
  // releases put the dtype first.
  bool has_sorted_fields = false;
};

StoredFile read_safetensors(const std::string& path);

// A name or some metadata as it comes back from a file: bytes that are not UTF-8 become U+FFFD.
std::string as_stored(const std::string& text);

}  // namespace remat::internal
