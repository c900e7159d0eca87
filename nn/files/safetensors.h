#pragma once

#include <remat/base/check.h>
#include <remat/nn/files/serialize.h>
#include <remat/nn/modules/load_state.h>

#include <absl/functional/function_ref.h>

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

// The elements in row-major order.
std::string bytes_of(const Tensor& tensor);
// As save_safetensors(), but the file's tensors only give the shapes. `read` is asked for each one's bytes in its turn.
using ReadBytes = absl::FunctionRef<std::string(const Tensor&)>;
void write_safetensors(const TensorFile& file, const std::string& path, ReadBytes read);
// What save_checkpoint() writes, with `state` as the optimizer's.
TensorFile checkpoint_of(const nn::Module& model, const optim::Optimizer& optimizer, const NamedTensors& state,
                         const Progress& progress, const CheckpointOptions& options);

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
