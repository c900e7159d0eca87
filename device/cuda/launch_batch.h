#pragma once

#include <remat/device/cuda/stream.h>

#include <array>
#include <memory>
#include <vector>

namespace remat::internal {

class CudaBackend;

// A library's prepared call. What it puts on the stream depends on the pointers alone.
class LibraryCall {
 public:
  using Pointers = std::array<std::byte*, 12>;

  virtual ~LibraryCall() = default;
  virtual void run(CudaBackend& backend, const Pointers& pointers) const = 0;
};

// Consecutive launches that have not reached the stream yet.
class LaunchBatch {
 public:
  void add(const KernelShape& shape, std::span<const std::byte> argument);
  void add(std::shared_ptr<const LibraryCall> call, const LibraryCall::Pointers& pointers);
  void clear();

  size_t size() const { return entries_.size(); }
  // Equal for batches that differ only in their kernels' arguments.
  const std::vector<uint64_t>& outline() const { return outline_; }

  void launch(size_t index, CudaBackend& backend) const;
  bool is_kernel(size_t index) const { return entries_[index].call == nullptr; }
  const KernelShape& shape(size_t index) const { return entries_[index].shape; }
  std::span<std::byte> argument(size_t index) {
    return std::span(arguments_).subspan(entries_[index].argument_begin, entries_[index].argument_bytes);
  }

 private:
  struct Entry {
    KernelShape shape;
    std::shared_ptr<const LibraryCall> call;
    size_t argument_begin;
    size_t argument_bytes;
  };

  void add_entry(const KernelShape& shape, std::shared_ptr<const LibraryCall> call,
                 std::span<const std::byte> argument);

  std::vector<Entry> entries_;
  std::vector<std::byte> arguments_;
  std::vector<uint64_t> outline_;
};

}  // namespace remat::internal
