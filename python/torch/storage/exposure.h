// Storages that cease to be managed, and those that come to be.
//
// Code that takes a raw pointer may read or write through it at any time from then on. So the bytes are brought back,
// never move again, and nothing that was made from them depends on them.
#pragma once

#include <remat/base/error.h>
#include <remat/runtime/account/origin.h>

#include <ATen/core/Tensor.h>

#include <span>

namespace remat::internal {

class ManagedStorage;

enum class Taker : uint8_t {
  kOpaqueKernel,  // works on the current stream, and may go on after its caller has returned
  kExtension,     // works on the current stream
  kUnknownCode,   // may work on any stream
};

// These take the op lock. They do nothing to the running kernel's operands, and only an opaque kernel exposes a storage
// that this thread has borrowed.
void expose(c10::StorageImpl& storage, Taker taker, const char* reason);
void expose(const c10::TensorImpl& tensor, Taker taker, const char* reason);
// The same for any managed storage. It needs the op lock.
void mark_escaped(ManagedStorage& storage, const char* reason);

// Within a kernel, nothing can be brought back. So this throws if the storage is managed and is not open, and sets
// this_thread().has_met_hidden_tensor, in case the kernel catches that.
void require_open(c10::StorageImpl& storage);

// Makes an escaped storage managed, if it was allocated in this thread's current context and no pointer to it is known.
// Returns null otherwise. It needs the op lock.
ManagedStorage* adopt_escaped(c10::StorageImpl& storage, const c10::TensorImpl* tensor, const char* reason);
// torch.tensor() takes the pointer of an empty tensor, fills it, and keeps no pointer. It takes the op lock.
void adopt_filled(const c10::TensorImpl& tensor);

// The tensors and handles that share a storage. Its Python object is not counted.
size_t count_holders(const c10::StorageImpl& storage);
// The distinct ones among these tensors and their bases.
size_t count_holders_among(const c10::StorageImpl& storage, std::span<const at::Tensor> tensors);

// Marks a tensor that outlives steps. It has no lineage from then on. It needs the op lock.
void mark_lasting(const c10::TensorImpl& tensor, MemoryKind kind, const char* name, ModuleId owner);

// Null if it has none that holds bytes, or if its device has never had a budget.
c10::StorageImpl* storage_near_arena(const c10::TensorImpl& tensor);
c10::StorageImpl* storage_near_arena(c10::StorageImpl* storage);

}  // namespace remat::internal
