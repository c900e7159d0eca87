#include <remat/ops/copy/pack.h>

#include <remat/allocator/arena.h>
#include <remat/ops/kernel/launch.h>

namespace remat::internal {
namespace {

constexpr int kPackedAlignment = 16;

// The table of copies travels as the kernel's argument, which may be up to 4 KiB.
struct CopiesKernel {
  static constexpr int kMostCopies = 64;
  static constexpr int64_t kChunk = 2048;

  struct Entry {
    std::byte* to;
    const std::byte* from;
    int64_t copied_bytes;
    int64_t written_bytes;  // the rest are zeros
    int64_t first_chunk = 0;
  };

  int size = 0;
  Array<Entry, kMostCopies> entries{};

  REMAT_KERNEL void operator()(int64_t chunk) const {
    int low = 0;
    for (int width = kMostCopies / 2; width > 0; width /= 2) {
      if (low + width < size && entries[low + width].first_chunk <= chunk) low += width;
    }
    const Entry entry = entries[low];
    const int64_t begin = (chunk - entry.first_chunk) * kChunk;
    const int64_t end = lesser(begin + kChunk, entry.written_bytes);
    const bool is_aligned =
        (reinterpret_cast<uintptr_t>(entry.to) | reinterpret_cast<uintptr_t>(entry.from)) % kPackedAlignment == 0;
    for (int64_t at = begin + kPackedAlignment * Team::lane(); at < end; at += kPackedAlignment * Team::size()) {
      if (is_aligned && at + kPackedAlignment <= entry.copied_bytes) {
        store_pack(entry.to + at, load_pack<kPackedAlignment>(entry.from + at));
        continue;
      }
      for (int64_t i = at; i < lesser(at + kPackedAlignment, end); ++i)
        entry.to[i] = i < entry.copied_bytes ? entry.from[i] : std::byte{};
    }
  }
};

void launch_copies(const Launch& launch, const std::vector<CopiesKernel::Entry>& entries) {
  for (size_t next = 0; next < entries.size();) {
    CopiesKernel kernel;
    int64_t chunks = 0;
    for (; next < entries.size() && kernel.size < CopiesKernel::kMostCopies; ++next) {
      kernel.entries[kernel.size] = entries[next];
      kernel.entries[kernel.size++].first_chunk = chunks;
      chunks += ceil_div(entries[next].written_bytes, CopiesKernel::kChunk);
    }
    for_each_row(launch, chunks, CopiesKernel::kChunk / kPackedAlignment, kernel);
  }
}

class PackOp final : public Op {
 public:
  PackOp(std::vector<size_t> offsets, DType dtype) : offsets_(std::move(offsets)), dtype_(dtype) {}
  const char* name() const override { return "pack"; }
  Specs outputs(std::span<const Spec> /*inputs*/) const override {
    return {contiguous_spec(static_cast<int64_t>(offsets_.back() / element_size(dtype_)), dtype_)};
  }
  // So that no recipe keeps the inputs.
  bool is_deterministic() const override { return false; }

  void run(const Launch& launch) const override {
    std::vector<CopiesKernel::Entry> entries;
    for (size_t i = 0; i < launch.inputs.size(); ++i) {
      const Operand& input = launch.inputs[i];
      entries.push_back({launch.outputs[0].data + offsets_[i], input.data,
                         static_cast<int64_t>(input ? input->bytes() : 0),
                         static_cast<int64_t>(offsets_[i + 1] - offsets_[i])});
    }
    launch_copies(launch, entries);
  }

 private:
  std::vector<size_t> offsets_;
  DType dtype_;
};

class UnpackOp final : public Op {
 public:
  explicit UnpackOp(std::vector<size_t> offsets) : offsets_(std::move(offsets)) {}
  const char* name() const override { return "unpack"; }
  Specs outputs(std::span<const Spec> /*inputs*/) const override { return {}; }

  void run(const Launch& launch) const override {
    std::vector<CopiesKernel::Entry> entries;
    for (size_t i = 0; i < launch.state.size(); ++i) {
      const auto bytes = static_cast<int64_t>(launch.state[i]->bytes());
      entries.push_back({launch.state[i].data, launch.inputs[0].data + offsets_[i], bytes, bytes});
    }
    launch_copies(launch, entries);
  }

 private:
  std::vector<size_t> offsets_;
};

}  // namespace

std::vector<size_t> offsets_in_pack(const std::vector<size_t>& bytes) {
  std::vector<size_t> offsets{0};
  for (const size_t each : bytes) {
    offsets.back() = align_up(offsets.back(), kPackedAlignment);
    offsets.push_back(offsets.back() + each);
  }
  return offsets;
}

Tensor pack(TensorList tensors, const std::vector<size_t>& offsets, DType dtype) {
  return execute(std::make_shared<PackOp>(offsets, dtype), tensors)[0];
}

void unpack(const Tensor& packed, const std::vector<size_t>& offsets, TensorList tensors) {
  execute(std::make_shared<UnpackOp>(offsets), {packed}, tensors);
}

}  // namespace remat::internal
