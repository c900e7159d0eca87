#include <remat/device/cuda/launch_batch.h>

#include <remat/device/cuda/cuda_backend.h>
#include <remat/device/cuda/launch.h>

#include <cstring>

namespace remat::internal {
namespace {

uint64_t packed(dim3 extent) { return uint64_t{extent.x} << 32U | extent.y << 16U | extent.z; }

}  // namespace

void LaunchBatch::add(const KernelShape& shape, std::span<const std::byte> argument) {
  add_entry(shape, nullptr, argument);
  outline_.insert(outline_.end(), {reinterpret_cast<uintptr_t>(shape.function), packed(shape.blocks),
                                   packed(shape.threads), shape.shared_bytes});
}

void LaunchBatch::add(std::shared_ptr<const LibraryCall> call, const LibraryCall::Pointers& pointers) {
  outline_.push_back(reinterpret_cast<uintptr_t>(call.get()));
  for (const std::byte* pointer : pointers) outline_.push_back(reinterpret_cast<uintptr_t>(pointer));
  add_entry({}, std::move(call), std::as_bytes(std::span(pointers)));
}

void LaunchBatch::add_entry(const KernelShape& shape, std::shared_ptr<const LibraryCall> call,
                            std::span<const std::byte> argument) {
  entries_.push_back({shape, std::move(call), arguments_.size(), argument.size()});
  arguments_.insert(arguments_.end(), argument.begin(), argument.end());
}

void LaunchBatch::clear() {
  entries_.clear();
  arguments_.clear();
  outline_.clear();
}

void LaunchBatch::launch(size_t index, CudaBackend& backend) const {
  const Entry& entry = entries_[index];
  void* argument = const_cast<std::byte*>(&arguments_[entry.argument_begin]);
  if (entry.call) {
    LibraryCall::Pointers pointers;
    std::memcpy(pointers.data(), argument, sizeof pointers);
    return entry.call->run(backend, pointers);
  }
  launch_now(entry.shape, argument, backend.stream());
}

}  // namespace remat::internal
