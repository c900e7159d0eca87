// A kernel is whatever PyTorch runs on tensors and remat can see: an ATen op, or a Triton or Inductor launch.
#pragma once

#include <remat/runtime/engine/value.h>

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <absl/container/inlined_vector.h>

#include <memory>
#include <span>

namespace remat::internal {

enum class Access : uint8_t {
  kShape,  // its bytes are not read
  kRead,
  kOverwrite,   // every element is written, and none is read
  kWrite,       // some are written, and none is read
  kUpdate,      // it may be read and written
  kStatistics,  // it is updated, and no result depends on it
};

constexpr bool writes(Access access) { return access > Access::kRead; }

// Whether it is defined, and a strided view of one storage.
inline bool is_plain(const c10::TensorImpl& tensor) {
  return tensor.key_set().has(c10::DispatchKey::Dense) && !tensor.is_nested() && !tensor.is_mkldnn() &&
         tensor.unsafe_storage();
}

inline at::Tensor handle_of(c10::TensorImpl& tensor) {
  return at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(&tensor));
}

struct Operand {
  c10::TensorImpl* tensor;
  Access access;
  bool is_out = false;  // as in out=: the kernel may resize it, and it is no harm to write it twice
  uint16_t argument = 0;
};

using Tensors = absl::InlinedVector<at::Tensor, 4>;

// How sums of products grow with the operands, for a first guess at the time.
enum class Arithmetic : uint8_t { kSlight, kProduct, kConvolution, kAttention };

inline constexpr const char* kInOtherLayout = "parts of sparse, nested and quantized tensors";

// Runs a kernel again, on other tensors with the same layouts.
class Replay {
 public:
  virtual ~Replay() = default;
  virtual Tensors run(std::span<const at::Tensor> operands) = 0;
};

// Does a kernel's work with the host's processor, on any thread, and gives the same bits.
class HostKernel {
 public:
  struct Bytes {
    std::byte* first;
    int64_t count;  // of elements
  };

  virtual ~HostKernel() = default;
  virtual void run(std::span<const Bytes> operands, const std::byte* extra) const = 0;

  at::Tensor extra_input;                   // what the device has worked out for it
  int threads = at::get_num_threads() - 1;  // the program's own thread goes on launching kernels
};

struct CustomOp;
class DeviceArena;
class DirectRun;

class Kernel {
 public:
  virtual ~Kernel() = default;
  // Returns its results, defined or not.
  virtual Tensors run() = 0;
  // Lets go of what run() made.
  virtual void forget_results() {}
  // Call before run().
  virtual std::unique_ptr<Replay> record() = 0;
  // For one that leaves its result blank: the result with no bytes behind it, or nothing if that cannot be told.
  virtual at::Tensor result_without_bytes() { return {}; }
  // For a collective that has run: makes the current stream, or on the CPU this thread, wait for it.
  virtual void wait_for_work() {}
  // These two are for fusion (fusion/terms.h). If the first returns true, the kernel must not run.
  virtual bool try_to_defer(DeviceArena& /*arena*/) { return false; }
  virtual bool is_elementwise() const { return false; }

  const char* name = "";           // outlives the engine
  c10::Device device = c10::kCPU;  // of its results
  absl::InlinedVector<Operand, 6> operands;
  uint64_t settings = 0;  // a hash of the other arguments that decide what it allocates
  Arithmetic arithmetic = Arithmetic::kSlight;
  // If remat cannot see what it does, why not. Its operands are then exposed, and all that it allocates is escaped.
  const char* why_opaque = nullptr;
  CustomOp* custom = nullptr;
  DirectRun* direct_run = nullptr;  // if its next calls may take the fast path
  bool is_collective = false;       // it is opaque, unless it is waited for
  bool repeats_its_bits = true;
  const char* cause = nullptr;  // for a Label, if it does not
  bool has_results = true;
  bool has_foreseeable_results = true;  // their sizes follow from the operands' sizes
  bool leaves_results_blank = false;
  bool tunes_itself = false;  // its temporaries come only once
  bool uses_cudnn_convolution = false;
  CallParts parts{};  // by operand, while a trace is taken

  // For a part of a write that is sure to find room.
  bool may_wait = false;
  std::unique_ptr<HostKernel> on_host;

  // Set by the caller, if it may call run() again after a lack of memory.
  bool may_run_twice = false;
};

// A product multiplies this operand by the next. An addend may come before them, and an `out` after.
inline size_t first_factor(const Kernel& product) {
  const auto& operands = product.operands;
  return operands.size() - (writes(operands.back().access) && operands.size() > 2 ? 3 : 2);
}

// A guess at the most that it allocates, for one that cannot start again if it finds no hole.
inline size_t likely_allocations(const Kernel& kernel) {
  constexpr size_t kTimesItsOperands = 8;
  size_t bytes = 0;
  for (const Operand& operand : kernel.operands)
    bytes += block_bytes(static_cast<size_t>(operand.tensor->numel()) * operand.tensor->itemsize());
  return kTimesItsOperands * bytes;
}

// Runs the kernel under its device's budget, if there is one, and in any case with its operands' bytes at hand.
void launch(Kernel& kernel);
// Those that have concerned a budget.
uint64_t count_launches();

}  // namespace remat::internal
