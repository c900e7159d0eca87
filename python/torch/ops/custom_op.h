// Ops from outside ATen. Like torch.compile, remat believes what such an op's schema says it writes, and that the
// pointers which it takes end with its call.
//
// One that is known to be pure is a kernel like any other. Any other runs with its operands borrowed, and so are the
// results of the ops that it calls. Afterwards all of these can move and wait on the host again. Its results are never
// recomputed, but lineage starts afresh from them.
#pragma once

#include <remat/base/error.h>
#include <remat/python/torch/ops/kernel.h>

#include <ATen/core/function_schema.h>

#include <atomic>

namespace remat::internal {

inline constexpr const char* kFromCustomOps = "results of custom ops";

// One overload. It lasts as long as the process.
struct CustomOp {
  // A functional one writes nothing, and returns new tensors.
  static CustomOp& define(const c10::FunctionSchema& schema, bool is_functional);
  // Takes "library::op", for all of its functional overloads. Returns how many those are.
  static size_t allow_recompute(const std::string& name);

  bool writes_unsaid(size_t argument) const { return argument < 64 && (undeclared_writes >> argument & 1U) != 0; }
  void stop_recomputing();

  const char* name;
  bool is_functional;
  std::atomic<const char*> cause;  // for a Label
  std::atomic<bool> may_be_recomputed = false;
  // Schemas are often written without their marks for writes. So in its first calls all operands count as written, and
  // checksums tell which were.
  std::atomic<int> checked_calls_left = 2;
  std::atomic<uint64_t> undeclared_writes = 0;  // a bit for each argument
};

// An op that was to be recomputed used a managed tensor that is not one of its arguments.
struct HiddenTensor : Error {
  explicit HiddenTensor(const CustomOp& custom);
  const CustomOp* op;
};

// With no lock. A collective is waited for.
void run_custom_op(Kernel& kernel);

// The one that this thread is in, by run_custom_op(), or null.
const CustomOp* running_custom_op();
// It may use the new storage through a const pointer, so that must stay where it is. It needs the op lock.
void lend_to_running_custom_op(c10::StorageImpl& storage);
// It has told the allocator that it uses the block at that address on another stream. It needs the state lock.
void note_stream_in_custom_op(const void* address, c10::Stream stream);

// Collectives that are being coalesced start later, all together, so waiting for one does not end its use of pointers.
bool& is_coalescing_collectives();

}  // namespace remat::internal
