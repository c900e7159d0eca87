#include <remat/python/torch/fusion/terms.h>

#include <remat/python/torch/fusion/formula_check.h>
#include <remat/python/torch/ops/first_run.h>
#include <remat/python/torch/parts/deferral.h>

namespace remat::internal {
namespace {

class TermMaker {
 public:
  TermMaker(DeviceArena& arena, const FusionRule& rule, AtenKernel& kernel)
      : arena_(arena), fuser_(arena.fuser()), rule_(rule), kernel_(kernel) {}

  bool make() {
    if (!std::ranges::all_of(kernel_.operands, [&](const Operand& operand) { return can_read(*operand.tensor); }))
      return false;
    if (rule_.is_in_place() && !may_put_write_off()) return false;
    if (rule_.is_patchwork()) {
      const std::optional<PatchworkCall> call = rule_.patchwork(kernel_.arguments());
      return call && fuser_.would_defer(call->result) && make_patchwork(*call);
    }
    const std::optional<ElementwiseCall> call = rule_.elementwise(kernel_.arguments());
    if (!call || !agrees_with_aten(arena_, rule_, kernel_, *call)) return false;
    if (rule_.is_in_place()) return write(*call);
    return hand_out(fuser_.try_to_defer(named(call->step), call->result, [&] { return operands_of(*call); }),
                    call->result);
  }

 private:
  ManagedStorage& storage_of(const at::Tensor& tensor) const {
    return *storage_in(arena_, *tensor.unsafeGetTensorImpl());
  }

  bool can_read(const c10::TensorImpl& tensor) const {
    const ManagedStorage* managed = storage_in(arena_, tensor);
    if (tensor.is_wrapped_number()) return managed == nullptr && !rule_.is_patchwork() && !is_target(tensor);
    if (managed == nullptr || managed->is_lent() || managed->is_blank) return false;
    // A view of a term is passed down to its operands, which a view as another dtype cannot be.
    const Term* term = Term::of(*managed->value());
    return term == nullptr || scalar_type_of(term->spec.dtype) == tensor.dtype();
  }
  bool is_target(const c10::TensorImpl& tensor) const {
    return rule_.is_in_place() && &tensor == kernel_.operands[0].tensor;
  }

  // A target that has its bytes is overwritten where it lies, which takes no room. The exception is a sum of gradients
  // that a term is added to: its next version saves writing that term and reading it again.
  bool may_put_write_off() const {
    const Value& target = *storage_in(arena_, *kernel_.operands[0].tensor)->value();
    if (target.is_deferred) return true;
    const auto can_be_inlined = [&](const Operand& operand) {
      const ManagedStorage* managed = storage_in(arena_, *operand.tensor);
      const Term* term = managed != nullptr ? Term::of(*managed->value()) : nullptr;
      return term != nullptr && !term->is_patchwork();
    };
    const Label& label = arena_.labels()[target];
    return current_origin().pass == Pass::kBackward && label.origin.pass == Pass::kBackward &&
           label.kind >= MemoryKind::kActivations && std::ranges::any_of(kernel_.operands, can_be_inlined);
  }

  ElementwisePtr named(std::shared_ptr<AtenStep> step) const {
    step->op_name = kernel_.name;
    step->why_no_lineage = why_no_lineage_now();
    return step;
  }

  Term::Operands operands_of(const ElementwiseCall& call) const {
    Term::Operands operands;
    for (const at::Tensor* tensor : call.operands)
      operands.push_back(tensor != nullptr ? Term::Operand{storage_of(*tensor).value(), spec_of(*tensor).value()}
                                           : Term::Operand());
    return operands;
  }

  bool write(const ElementwiseCall& call) {
    const at::Tensor& tensor = kernel_.arguments()[0].toTensor();
    ManagedStorage& target = storage_of(tensor);
    const Term::Operands operands = operands_of(call);
    // ATen must be left to refuse a write that overlaps itself or what it reads.
    const auto overlaps = [&](const Term::Operand& read) {
      return read.value == target.value() && read.spec != call.result;
    };
    if (!call.result.is_dense() || call.result.bytes() != target.nbytes() || std::ranges::any_of(operands, overlaps))
      return false;
    Value* next = nullptr;
    if (target.value()->is_deferred) {
      next = fuser_.try_to_defer_write(named(call.step), {target.value(), call.result}, operands);
    } else if (fuser_.would_defer(call.result)) {
      next = fuser_.try_to_defer(named(call.step), call.result, [&] { return operands_of(call); });
    }
    if (next == nullptr) return false;
    note_reads(*next);
    target.hold(next);
    target.note_late_write();
    target.loop_mark.note_replaced();
    target.loop_mark.stamp();
    kernel_.returned = {tensor};
    return true;
  }

  bool make_patchwork(const PatchworkCall& call) {
    Value* whole = fuser_.try_to_defer(named(AtenStep::copying()), call.result, [] { return Term::Operands(); });
    for (const auto& [source, view, place] : call.patches) {
      if (whole == nullptr) break;
      Value* const next =
          fuser_.try_to_defer_write(named(AtenStep::copying()), {whole, place}, {{storage_of(*source).value(), view}});
      arena_.engine().release(std::exchange(whole, next));
    }
    return hand_out(whole, call.result);
  }

  bool hand_out(Value* term, const Spec& spec) {
    if (term == nullptr) return false;
    note_reads(*term);
    const at::Tensor result =
        tensor_on(storage_at(nullptr, spec.bytes(), arena_.device()), scalar_type_of(spec.dtype), view_of(spec));
    ManagedStorage::adopt(arena_, term, *result.storage().unsafeGetStorageImpl(), result.unsafeGetTensorImpl())
        .loop_mark.stamp();
    kernel_.returned = {result};
    return true;
  }

  // It also labels the term, as a kernel's first run would its result.
  void note_reads(const Value& term) const {
    Label& label = arena_.labels()[term];
    const char* why_no_lineage = why_no_lineage_now();
    if (why_no_lineage != nullptr) label.name = why_no_lineage;
    for (const Operand& operand : kernel_.operands) {
      ManagedStorage* managed = storage_in(arena_, *operand.tensor);
      if (managed == nullptr) continue;
      managed->loop_mark.note_use();
      if (why_no_lineage == nullptr && label.cause == nullptr) label.cause = arena_.labels()[*managed->value()].cause;
    }
  }

  DeviceArena& arena_;
  Fuser& fuser_;
  const FusionRule& rule_;
  AtenKernel& kernel_;
};

bool is_worth_fusing(DeviceArena& arena, const AtenKernel& kernel) {
  const auto is_large = [&](const Operand& operand) {
    return arena.fuser().is_worth_deferring(operand.tensor->numel());
  };
  // A copy to the host may be a call of the GPU's engine too. The host bounds most loops that carry a cache, and
  // deferring would only add to its work.
  return kernel.device == arena.device() && std::ranges::any_of(kernel.operands, is_large) &&
         is_ordinary(kernel, arena) && may_defer_now() && !LoopMark::is_in_loop();
}

// The written value that has this term's elements at the same offsets, or null. A cast through float32 changes only a
// NaN's payload, which a product does not pass on.
Value* original_of(const Value& copy) {
  for (const Term* term = Term::of(copy); term != nullptr;) {
    const DType dtype = Term::of(copy)->spec.dtype;
    const bool is_copy = !term->is_patchwork() && term->operand_count() == 1 && term->source(0) != nullptr &&
                         static_cast<const AtenStep&>(*term->op).kind == AtenStep::Kind::kCopies;
    if (!is_copy) return nullptr;
    const Spec& view = term->view(0);
    if (view.offset != 0 || view.sizes != term->spec.sizes || view.strides != term->spec.strides) return nullptr;
    Value* source = term->source(0);
    if (!source->is_deferred) return view.dtype == dtype ? source : nullptr;
    term = view.dtype == dtype || view.dtype == kFloat32 ? Term::of(*source) : nullptr;
  }
  return nullptr;
}

struct Unsettled {
  absl::InlinedVector<Value*, 6> read;  // terms
  absl::InlinedVector<Value*, 2> written;
};

Unsettled operands_to_settle(DeviceArena& arena, const Kernel& kernel, bool reads_originals) {
  Unsettled operands;
  for (size_t i = 0; i < kernel.operands.size(); ++i) {
    const Operand& operand = kernel.operands[i];
    const ManagedStorage* managed = operand.access == Access::kShape ? nullptr : storage_in(arena, *operand.tensor);
    if (managed == nullptr) continue;
    Value* value = managed->value();
    if (writes(operand.access)) {
      operands.written.push_back(value);
    } else if (reads_originals && i >= first_factor(kernel) && original_of(*value) != nullptr) {
      arena.engine().note_read(value);
    } else if (Term::of(*value) != nullptr) {
      operands.read.push_back(value);
    }
  }
  return operands;
}

void settle(DeviceArena& arena, const Kernel& kernel, const Unsettled& operands, size_t new_bytes) {
  arena.fuser().settle(operands.read, operands.written, new_bytes, kernel.is_elementwise());
}

}  // namespace

bool try_to_make_term(DeviceArena& arena, const FusionRule& rule, AtenKernel& kernel) {
  return (rule.is_elementwise() || rule.is_patchwork()) && is_worth_fusing(arena, kernel) &&
         TermMaker(arena, rule, kernel).make();
}

std::shared_ptr<Term> term_for_parts(DeviceArena& arena, AtenKernel& kernel, const SplitOp& op) {
  if (!kernel.is_elementwise() || !is_worth_fusing(arena, kernel)) return nullptr;
  Specs input_specs;
  for (size_t i = 0; i < kernel.operands.size(); ++i) {
    c10::TensorImpl& tensor = *kernel.operands[i].tensor;
    const bool is_input = op.inputs[i] != SplitOp::kNoInput;
    if (is_input == tensor.is_wrapped_number()) return nullptr;
    if (!is_input) continue;
    const std::optional<Spec> spec = spec_of(handle_of(tensor));
    if (!spec) return nullptr;
    input_specs.push_back(*spec);
  }
  const std::optional<ElementwiseCall> call = kernel.fusion_rule->elementwise(kernel.arguments());
  if (!call || !call->result.is_dense() || !agrees_with_aten(arena, *kernel.fusion_rule, kernel, *call)) return nullptr;
  if (op.split.written && call->result.bytes() != kernel.operands[0].tensor->unsafe_storage().nbytes()) return nullptr;
  Term::Positions positions;
  for (const at::Tensor* tensor : call->operands) {
    const auto found = std::ranges::find(kernel.operands, tensor != nullptr ? tensor->unsafeGetTensorImpl() : nullptr,
                                         &Operand::tensor);
    positions.push_back(tensor != nullptr ? static_cast<int>(op.inputs[found - kernel.operands.begin()])
                                          : Term::kLeftOut);
  }
  call->step->op_name = kernel.name;
  return std::make_shared<Term>(spec_of(op.split.tensors.back().view, call->result.dtype), call->step,
                                std::move(input_specs), std::move(positions));
}

bool try_to_decompose(const FusionRule& rule, AtenKernel& kernel) {
  DeviceArena* arena = rule.is_composite() ? DeviceArena::find(kernel.device) : nullptr;
  if (arena == nullptr || !arena->with_op_lock([&] { return is_worth_fusing(*arena, kernel); })) return false;
  kernel.run_as_its_ops();
  return true;
}

void settle_terms(DeviceArena& arena, const Kernel& kernel, size_t new_bytes) {
  settle(arena, kernel, operands_to_settle(arena, kernel, false), new_bytes);
}

void settle_terms_but_copies(DeviceArena& arena, const Kernel& kernel, size_t new_bytes) {
  if (kernel.arithmetic != Arithmetic::kProduct) return settle_terms(arena, kernel, new_bytes);
  Unsettled operands = operands_to_settle(arena, kernel, true);
  // A sweep may write a term between a copy and its original, and then the copy must be written too.
  do {
    settle(arena, kernel, operands, new_bytes);
    operands = operands_to_settle(arena, kernel, true);
  } while (!operands.read.empty());
}

Value* value_to_read(Value* operand) {
  Value* original = original_of(*operand);
  return original != nullptr ? original : operand;
}

}  // namespace remat::internal
