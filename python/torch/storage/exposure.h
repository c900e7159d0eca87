// What remat does before code that it cannot see gets at a tensor's bytes. That code may read or write them at any time
// from then on. So they are brought back, never move again, and nothing that was made from them depends on them.
#pragma once

#include <remat/runtime/account/origin.h>

#include <c10/core/TensorImpl.h>

namespace remat::internal {

enum class Taker : uint8_t {
  kKernel,    // works on the current stream
  kStranger,  // may work on any
};

// These take a turn. Within a kernel they do nothing, since its operands are open.
void expose(c10::StorageImpl& storage, Taker taker, const char* reason);
void expose(const c10::TensorImpl& tensor, Taker taker, const char* reason);

// Marks a tensor that outlives steps. It has no lineage from then on. Weights are trusted even if a pointer to them is
// out, or nothing could be recomputed in a model that was ever saved. It needs a Turn.
void mark_lasting(const c10::TensorImpl& tensor, MemoryKind kind, const char* name, ModuleId owner);

// Null if it has none that holds bytes, or if its device has never had a budget.
c10::StorageImpl* storage_near_arena(const c10::TensorImpl& tensor);

}  // namespace remat::internal
