#include <remat/runtime/tensor/parts/in_parts.h>

#include <remat/runtime/tensor/context.h>
#include <remat/runtime/tensor/fusion.h>
#include <remat/runtime/tensor/parts/split_op.h>

#include <algorithm>

namespace remat::internal {
namespace {

using Outcome = Splitter::Outcome;

bool has_parts(const Tensor& tensor) { return tensor.defined() && storage_of(tensor).is_in_parts(); }

// The optimizer makes tensors that last. And a program that makes one of its own and cannot have it should hear so at
// once.
bool may_defer(TensorList inputs) {
  if (ComputeAtOnce::is_in_force()) return false;
  return inputs.empty() ? current_origin().pass == Pass::kBackward : current_origin().pass != Pass::kUpdate;
}

// Null for an op that can have no parts, not even one.
std::shared_ptr<NativeSplitOp> describe(Context& context, const OpPtr& op, TensorList inputs, TensorList outputs,
                                        bool is_in_place) {
  std::vector<Spec> specs;
  std::vector<bool> is_left_out;
  for (const Tensor& input : inputs) is_left_out.push_back(!input.defined());
  for (const TensorList tensors : {inputs, outputs}) {
    for (const Tensor& tensor : tensors) specs.push_back(tensor.defined() ? spec_of(tensor) : Spec());
  }
  const auto is_empty = [](const Spec& spec) { return spec.numel() == 0; };
  if (!op->is_deterministic() || std::ranges::any_of(specs, is_empty) || (is_in_place && !op->is_elementwise()))
    return nullptr;
  if (is_in_place && view_of(specs.back()).overlaps_itself()) return nullptr;
  const Spec& result = specs.back();
  const bool may_fuse = context.fuser().is_worth_deferring(result.numel()) && result.is_dense() &&
                        result.bytes() == storage_of(outputs[0]).bytes;
  auto split_op = std::make_shared<NativeSplitOp>(context, op, specs, std::move(is_left_out), is_in_place, may_fuse);
  if (split_op->axes) split_op->traced = parts_for_trace(split_op->split, split_op->least_step);
  return split_op;
}

class InParts {
 public:
  InParts(Context& context, const OpPtr& op, TensorList inputs, TensorList outputs, bool is_in_place)
      : context_(context), op_(op), inputs_(inputs), outputs_(outputs), is_in_place_(is_in_place) {}

  bool run() {
    const auto choose = [&](Splitter::Way way) { return split(way); };
    if (!context_.splitter().find_split(choose, [&] { return operand_values(); })) return false;
    make_results();
    return true;
  }

 private:
  std::vector<Value*> operand_values() const {
    std::vector<Value*> values;
    for (const Tensor& input : inputs_) {
      if (input.defined()) values.push_back(storage_of(input).value);
    }
    if (is_in_place_) values.push_back(storage_of(outputs_[0]).value);
    return values;
  }

  // A target that has its bytes is overwritten where it lies, unless it is a large result that will soon be gone.
  bool may_defer_write() const {
    const Value& target = *storage_of(outputs_[0]).value;
    return target.is_deferred ||
           (split_op_->reads_deferred() && target.has_lineage && context_.splitter().may_defer(target.bytes));
  }

  Outcome split(Splitter::Way way) {
    split_op_ = describe(context_, op_, inputs_, outputs_, is_in_place_);
    if (split_op_ == nullptr) return Outcome::kWhole;
    NativeSplitOp& op = *split_op_;
    if (!op.axes && std::ranges::none_of(inputs_, has_parts)) return Outcome::kWhole;
    settle(context_, inputs_, is_in_place_ ? outputs_ : TensorList());
    if (!op.read(operand_values()) || (is_in_place_ && (!op.axes || !may_defer_write()))) return Outcome::kWhole;
    if (op.axes) context_.copy_bits = op.axes->copy_bits;
    if (op.axes && op.axes->is_product) {
      std::vector<View> views;
      for (const Split::Tensor& tensor : op.split.tensors) views.push_back(tensor.view);
      op.whole = op.prepare(views, nullptr);
    }
    return context_.splitter().choose_split(op, operand_values(), way, op.axes && may_defer(inputs_),
                                            [&](const Split& split) { return parts_give_the_same_bits(op, split); });
  }

  void make_results() {
    for (const Tensor& output : outputs_)
      split_op_->result_bytes.push_back(storage_of(output).bytes + context_.debug().guard_bytes);
    split_op_->traced.count = std::max(split_op_->traced.count, 1U);
    context_.note_pass(current_origin().pass);
    const Values values = context_.splitter().defer(split_op_, operand_values());
    for (size_t i = 0; i < values.size(); ++i) {
      Value* const previous = storage_of(outputs_[i]).hold(values[i]);
      if (previous != nullptr) context_.engine().release(previous);
    }
    if (!split_op_->stays_deferred) context_.splitter().compute(values);
  }

  Context& context_;
  const OpPtr& op_;
  TensorList inputs_;
  TensorList outputs_;
  bool is_in_place_;
  std::shared_ptr<NativeSplitOp> split_op_;
};

}  // namespace

bool try_to_run_in_parts(Context& context, const OpPtr& op, TensorList inputs, TensorList outputs, bool is_in_place) {
  if (!context.device().is_remat() || outputs.empty()) return false;
  const auto is_too_large = [&](const Tensor& output) { return context.splitter().may_defer(output.nbytes()); };
  const bool reads_deferred =
      context.engine().has_deferred_values() && (std::ranges::any_of(inputs, has_parts) || has_parts(outputs[0]));
  if (!reads_deferred && (is_in_place || !std::ranges::any_of(outputs, is_too_large) || !may_defer(inputs)))
    return false;
  return on_device(context.device(), [&] { return InParts(context, op, inputs, outputs, is_in_place).run(); });
}

void compute_operands(const char* op, TensorList tensors) {
  for (const Tensor& tensor : tensors) {
    if (has_parts(tensor)) storage_of(tensor).compute_for(op);
  }
}

CallParts parts_for_trace(Context& context, const OpPtr& op, TensorList inputs, TensorList outputs, bool is_in_place) {
  if (!context.splitter().is_traced() || outputs.empty() || !may_defer(inputs)) return {};
  const std::shared_ptr<NativeSplitOp> split_op = describe(context, op, inputs, outputs, is_in_place);
  return split_op != nullptr ? split_op->traced : CallParts();
}

}  // namespace remat::internal
