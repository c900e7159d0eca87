// Weights and checkpoints, as safetensors files. Writes are atomic: a kill or a full disk leaves the old file. A load
// that fails names the file and the fault, and changes nothing, unless the disk fails while a large model is being
// read; the error then says so.
#pragma once

#include <remat/nn/modules/module.h>
#include <remat/nn/optim/grad_scaler.h>
#include <remat/nn/optim/optim.h>

#include <map>
#include <string>
#include <vector>

namespace remat {

using Metadata = std::map<std::string, std::string>;

struct TensorFile {
  NamedTensors tensors;
  Metadata metadata{};
};

void save_safetensors(const TensorFile& file, const std::string& path);
// The tensors are on the CPU; float16 and float64 become float32, and narrow signed integers int64.
// The header may be up to 32 MiB, and a tensor may have up to 8 dimensions.
TensorFile load_safetensors(const std::string& path);
// Reads the header alone.
Metadata load_metadata(const std::string& path);

// A module's state_dict(), under PyTorch's names and in its layout.
void save(const nn::Module& module, const std::string& path);
// `path` is a safetensors file, a checkpoint, the JSON index of a sharded file, or a folder with a file or an index.
NamedTensors load_weights(const std::string& path);
// The files that load_weights() would read: the one file, or the index and then its shards.
std::vector<std::string> files_of_weights(const std::string& path);
// Reads the weights in pieces, straight into the module.
LoadReport load(nn::Module& module, const std::string& path, const LoadOptions& options = {});

template <class Handle>
concept ModuleHandle = std::is_base_of_v<nn::Module, std::remove_reference_t<decltype(*std::declval<Handle>())>>;
void save(const ModuleHandle auto& module, const std::string& path) { save(*module, path); }
LoadReport load(const ModuleHandle auto& module, const std::string& path, const LoadOptions& options = {}) {
  return load(*module, path, options);
}

// Where a run stands.
struct Progress {
  int64_t position = 0;  // in the data, in the program's own unit
  // Whatever else decides the run's result, such as its batch size. A checkpoint loads only under the same settings.
  Metadata settings{};
};

struct CheckpointOptions {
  // Leaves out the frozen parameters. Loading the checkpoint then leaves those as they are.
  bool trained_only = false;
  const amp::GradScaler* scaler = nullptr;
};

// Also holds the random generator's state, so that a resumed run gives the same bits as an unbroken one.
void save_checkpoint(const std::string& path, const nn::Module& model, const optim::Optimizer& optimizer,
                     const Progress& progress, const CheckpointOptions& options = {});
// Returns the position. If the checkpoint has no scaler, the one given stays as it is.
int64_t load_checkpoint(const std::string& path, nn::Module& model, optim::Optimizer& optimizer,
                        const Metadata& settings = {}, amp::GradScaler* scaler = nullptr);

}  // namespace remat
