// A model's folder, as transformers and peft read and write it.
#pragma once

#include "models/llama.h"

namespace examples {

bool holds_adapter(const std::string& folder);
// The path itself, unless it is a folder whose config.json names the file of weights.
std::string weights_of_llama(const std::string& path);
// Whether it is a folder whose model.safetensors takes precedence over shards.
bool holds_unused_shards(const std::string& path);
// Streams in a file, a checkpoint or a folder's weights. They must all fit, but the adapters may be absent. A folder
// from peft gives the adapters alone.
void load_llama(Llama& model, const std::string& path);

// The files that a run reads from the folder that it starts from.
std::vector<std::string> files_of_llama(const std::string& folder);
// The files that save_llama() may write. It throws if a whole model and an adapter would share the folder, since
// transformers would then load something else than was saved.
std::vector<std::string> files_to_save(const std::string& folder, bool has_adapters);

// Writes the adapters if the model has any, and else the whole model with the tokenizer's files. `source` is the folder
// that it came from, or empty.
void save_llama(const Llama& model, const std::string& folder, const std::string& source);

}  // namespace examples
