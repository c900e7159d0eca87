// A libFuzzer target for the file readers. Any outcome but a result or a remat::Error is a finding.
#include <remat/remat.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>

namespace {

template <class Read>
void try_reading(Read read) {
  try {
    read();
  } catch (const remat::Error& error) {
    if (std::string_view(error.what()).find("/proc/self/fd/") == std::string_view::npos) std::abort();  // unnamed file
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {  // NOLINT: libFuzzer's name
  static const int file = memfd_create("input", 0);
  static const std::string path = "/proc/self/fd/" + std::to_string(file);
  if (ftruncate(file, 0) != 0 || pwrite(file, data, size, 0) != static_cast<ssize_t>(size)) std::abort();

  try_reading([] { remat::data::read_idx(path).to_vector<uint8_t>(); });
  try_reading([] {
    for (const auto& item : remat::load_safetensors(path).tensors) item.value().to_vector<float>();
  });
  try_reading([] {
    const remat::nn::Linear model(2, 1);
    remat::optim::Adam adam(model->parameters());
    remat::load_checkpoint(path, *model, adam);
    model(remat::ones({1, 2})).backward();
    adam.step();
  });
  return 0;
}
