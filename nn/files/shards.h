#pragma once

#include <remat/nn/files/safetensors.h>

namespace remat::internal {

// A safetensors file; the JSON index of a sharded one; or a folder with either, as Hugging Face lays it out.
StoredFile open_any_weights(const std::string& path);

}  // namespace remat::internal
