#pragma once

#include <remat/base/check.h>
#include <remat/nn/files/serialize.h>
#include <remat/nn/modules/load_state.h>

namespace remat::internal {

// A file whose header has been read and checked. It stays open for as long as any of its tensors' readers lives.
struct StoredFile {
  WeightSources tensors;
  Metadata metadata;
  // Whether each tensor's fields are in alphabetical order. Release 0.1 wrote them so; PyTorch's library and later
  // releases put the dtype first.
  bool has_sorted_fields = false;
};

StoredFile open_safetensors(const std::string& path);
NamedTensors read_whole(const WeightSources& tensors);

// Returns load(), and puts the file's name before the message of any error but OutOfMemory.
template <class Load>
auto naming_file(const std::string& path, Load load) {
  try {
    return load();
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    fail("cannot load ", path, ": ", error.what());
  }
}

// A name or some metadata as it comes back from a file: bytes that are not UTF-8 become U+FFFD.
std::string as_stored(const std::string& text);

}  // namespace remat::internal
