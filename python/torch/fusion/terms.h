// Fusion under PyTorch. The Fuser (runtime/fusion/fuser.h) and the generator (runtime/codegen) are the native
// runtime's.
//
//     rules.h           which ops are fused, and their dtypes and strides
//     functions.h       what they compute
//     formula_check.h   whether this PyTorch computes the same
//     chain_kernel.h    runs a chain
//
// Only managed storages take part, since any other may change unseen while a term waits. The calls need the op lock.
#pragma once

#include <remat/python/torch/fusion/rules.h>
#include <remat/python/torch/ops/aten_kernel.h>

namespace remat::internal {

class DeviceArena;
class Term;
struct SplitOp;

// Makes the kernel's result a term. If it returns false, the kernel must run.
bool try_to_make_term(DeviceArena& arena, const FusionRule& rule, AtenKernel& kernel);
// For a kernel that runs in parts, and has the op's tensors. Null unless it can be fused there.
std::shared_ptr<Term> term_for_parts(DeviceArena& arena, AtenKernel& kernel, const SplitOp& op);
// Runs a composite op as the ops that it is made of, if those would be fused. This one needs no lock.
bool try_to_decompose(const FusionRule& rule, AtenKernel& kernel);
// Call before a kernel runs, and allocates `new_bytes`. No term then reads what it writes, and its operands in that
// arena are written.
void settle_terms(DeviceArena& arena, const Kernel& kernel, size_t new_bytes);
// The same, but a product's factor stays a term if it only copies a written value, as the casts to float32 and back
// before a LoRA adapter do. The kernel must then be given value_to_read() of each operand.
void settle_terms_but_copies(DeviceArena& arena, const Kernel& kernel, size_t new_bytes);
Value* value_to_read(Value* operand);

}  // namespace remat::internal
