#include <remat/python/torch/parts/in_parts.h>

#include <remat/python/torch/parts/deferral.h>
#include <remat/python/torch/parts/rewrites.h>

#include <ATen/native/TensorFactories.h>
#include <ATen/ops/zeros.h>
#include <absl/cleanup/cleanup.h>

namespace remat::internal {
namespace {

using Kind = PartsRule::Kind;
using Way = Splitter::Way;

thread_local bool is_in_composite = false;

DeviceArena* arena_of_deferred_operand(const Kernel& kernel) {
  for (const Operand& operand : kernel.operands) {
    if (const ManagedStorage* managed = deferred_storage(*operand.tensor)) return &managed->arena();
  }
  return nullptr;
}

// A program that makes a tensor of its own and cannot have it should hear so at once.
bool may_defer_factory(const Kernel& kernel) {
  const auto is_read = [](const Operand& operand) {
    return operand.access == Access::kRead || deferred_storage(*operand.tensor) != nullptr;
  };
  return is_in_composite || origin_of_next_op().pass == Pass::kBackward ||
         std::ranges::any_of(kernel.operands, is_read);
}

class InParts {
 public:
  InParts(DeviceArena& arena, const PartsRule& rule, AtenKernel& kernel, bool reads_deferred)
      : arena_(arena), rule_(rule), kernel_(kernel), reads_deferred_(reads_deferred) {}

  bool run() {
    if (rule_.kind == Kind::kBlank) return may_defer_factory(kernel_) && defer_blank();
    const bool is_transfer = kernel_.device != arena_.device() && std::string_view(kernel_.name) == "_to_copy";
    if (rule_.kind == Kind::kComposite || is_transfer) return may_defer_factory(kernel_) && run_composite();
    if (reads_deferred_ && rewrite()) return true;
    if (!rule_.has_axes() || kernel_.device != arena_.device()) return copy_small_views();

    for (Deferral::Outcome outcome = split(Way::kInOrder); outcome != Deferral::Outcome::kDone;
         outcome = split(Way::kInOrder)) {
      if (copy_small_views()) return true;
      if (outcome == Deferral::Outcome::kWhole || !reads_deferred_) return false;
      if (!compute_an_operand())
        return split(Way::kTrueShape) == Deferral::Outcome::kDone || split(Way::kSweeps) == Deferral::Outcome::kDone;
    }
    return true;
  }

 private:
  bool run_composite() {
    const absl::Cleanup leave = [before = std::exchange(is_in_composite, true)] { is_in_composite = before; };
    kernel_.run_as_its_ops();
    return true;
  }

  bool defer_blank() {
    at::Tensor result = kernel_.result_without_bytes();
    if (!result.defined() || result.is_complex() || has_names(*result.unsafeGetTensorImpl())) return false;
    arena_.with_op_lock([&] { Deferral(arena_, rule_, kernel_).defer_blank(result); });
    result = kernel_.returned[0].toTensor();
    const PlainAten plain;
    if (!kernel_.leaves_results_blank) at::native::fill_empty_deterministic_(result);
    return true;
  }

  bool rewrite() {
    const PlainAten plain;
    const size_t slice_bytes = arena_.splitter().large_bytes() / 2;
    const bool has_computed_target = deferred_storage(*kernel_.operands[0].tensor) == nullptr;
    if (std::string_view(kernel_.name) == "copy_" && has_computed_target) return copy_in_slices(kernel_, slice_bytes);
    if (rule_.accumulates && has_computed_target) return accumulate_in_slices(kernel_, slice_bytes);
    if (rule_.kind == Kind::kLoss && rule_.reduces) return sum_loss_from_its_terms(kernel_);
    const absl::Cleanup leave = [before = std::exchange(is_in_composite, true)] { is_in_composite = before; };
    return rule_.kind == Kind::kCat && cat_by_copies(kernel_);
  }

  Deferral::Outcome split(Way way) {
    std::vector<ForeseenResult> results;
    const Deferral::Outcome outcome = arena_.with_op_lock([&] {
      Deferral deferral(arena_, rule_, kernel_);
      const Deferral::Outcome own = deferral.try_to_split(way);
      if (own == Deferral::Outcome::kDone) results = deferral.results();
      return own;
    });
    if (outcome == Deferral::Outcome::kNeedsCopies) {
      run_on_copies([&](const Operand& operand) { return !Deferral::can_keep(*operand.tensor, arena_); });
      return Deferral::Outcome::kDone;
    }
    const PlainAten plain;
    for (size_t i = 0; i < results.size(); ++i) {
      const ForeseenResult& result = results[i];
      if (result.is_split) continue;
      const c10::IntArrayRef sizes(result.view.sizes.data(), result.view.sizes.size());
      kernel_.returned[i] = result.options ? at::zeros(sizes, *result.options) : result.plain;
    }
    return outcome;
  }

  // False if there is nothing to copy.
  bool run_on_copies(absl::FunctionRef<bool(const Operand&)> is_copied) {
    if (std::ranges::none_of(kernel_.operands, is_copied)) return false;
    const PlainAten plain;
    Tensors operands;
    for (const Operand& operand : kernel_.operands) {
      const at::Tensor tensor = handle_of(*operand.tensor);
      operands.push_back(is_copied(operand) ? copy_with_gaps(tensor) : tensor);
    }
    torch::jit::Stack stack = BareArguments(kernel_.arguments()).with(operands);
    kernel_.onward().op.callBoxed(stack);
    kernel_.returned = std::move(stack);
    return true;
  }

  // So any op can read a few rows of a tensor that does not fit. The copy itself comes here too, and must not recur.
  bool copy_small_views() {
    if (std::string_view(kernel_.name) == "clone") return false;
    return run_on_copies([&](const Operand& operand) {
      const c10::TensorImpl& tensor = *operand.tensor;
      if (operand.access != Access::kRead || tensor.numel() == 0 || deferred_storage(tensor) == nullptr) return false;
      const auto is_written_too = [&](const Operand& other) {
        return writes(other.access) && other.tensor->unsafe_storage().is_alias_of(tensor.unsafe_storage());
      };
      const size_t bytes = static_cast<size_t>(view_of(tensor).span().size()) * tensor.itemsize();
      return bytes <= arena_.splitter().large_bytes() && bytes < tensor.unsafe_storage().nbytes() &&
             std::ranges::none_of(kernel_.operands, is_written_too);
    });
  }

  bool compute_an_operand() {
    return arena_.with_op_lock([&] {
      std::vector<Value*> values;
      for (const Operand& operand : kernel_.operands) {
        if (const ManagedStorage* managed = deferred_storage(*operand.tensor)) values.push_back(managed->value());
      }
      return arena_.splitter().try_to_compute_one(values);
    });
  }

  DeviceArena& arena_;
  const PartsRule& rule_;
  AtenKernel& kernel_;
  bool reads_deferred_;
};

}  // namespace

bool try_to_run_in_parts(const PartsRule& rule, AtenKernel& kernel) {
  DeviceArena* arena = arena_of_deferred_operand(kernel);
  const bool reads_deferred = arena != nullptr;
  if (!reads_deferred && rule.kind != Kind::kNone) arena = DeviceArena::find(kernel.device);
  if (arena == nullptr || kernel.why_opaque != nullptr) return false;
  if (arena->splitter().is_traced() && (rule.has_axes() || may_defer_factory(kernel)))
    kernel.parts = rule.parts_for_trace(kernel);
  if (reads_deferred) return is_ordinary(kernel, *arena) && InParts(*arena, rule, kernel, true).run();
  const size_t bytes = rule.likely_result_bytes(kernel);
  const auto lacks_room = [&] {
    arena->fuser().make_way(bytes);  // Terms may keep operands that the program has let go.
    return is_too_large(*arena, bytes);
  };
  return bytes > arena->splitter().least_bytes() && is_ordinary(kernel, *arena) && arena->with_op_lock(lacks_room) &&
         InParts(*arena, rule, kernel, false).run();
}

}  // namespace remat::internal
