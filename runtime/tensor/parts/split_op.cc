#include <remat/runtime/tensor/parts/split_op.h>

#include <remat/runtime/tensor/fusion.h>
#include <remat/runtime/tensor/op_task.h>

namespace remat::internal {
namespace {

std::shared_ptr<Term> term_of(const OpPtr& op, std::span<const Spec> specs, const std::vector<bool>& is_left_out) {
  Specs input_specs;
  Term::Positions positions;
  for (size_t i = 0; i < is_left_out.size(); ++i) {
    positions.push_back(is_left_out[i] ? Term::kLeftOut : static_cast<int>(input_specs.size()));
    if (!is_left_out[i]) input_specs.push_back(specs[i]);
  }
  return std::make_shared<Term>(specs.back(), std::static_pointer_cast<const FusibleOp>(op), std::move(input_specs),
                                std::move(positions));
}

}  // namespace

NativeSplitOp::NativeSplitOp(Context& own_context, OpPtr own_op, std::span<const Spec> specs,
                             std::vector<bool> left_out, bool is_in_place, bool may_fuse)
    : context(own_context), op(std::move(own_op)), is_left_out(std::move(left_out)) {
  const std::span<const Spec> input_specs = specs.first(is_left_out.size());
  outputs.assign(specs.begin() + std::ssize(input_specs), specs.end());
  name = op->name();
  signature = signature_of(*op, specs);
  cost_ns = modelled_ns(*op, {input_specs, outputs, context, context.device().is_cuda(), 0});
  axes = op->axes(input_specs, outputs);
  minds_alignment = takes_outputs = overwrites = true;

  std::vector<Extents> labels;
  const auto add = [&](size_t i) {
    const Spec& spec = axes ? axes->tensors[i].spec : specs[i];
    split.tensors.push_back({view_of(spec), element_size(spec.dtype)});
    dtypes.push_back(spec.dtype);
    takes_strides.push_back(!axes || axes->tensors[i].takes_strides);
    labels.push_back(axes ? Extents(axes->tensors[i].labels.begin(), axes->tensors[i].labels.end()) : Extents());
  };
  for (size_t i = 0; i < specs.size(); ++i) {
    if (i >= is_left_out.size() || !is_left_out[i]) add(i);
  }
  if (is_in_place) {
    split.written = split.tensors.size() - 1;
    add(specs.size() - 1);
  }
  split.operand_count = split.tensors.size() - outputs.size();
  for (size_t i = 0; i < split.operand_count; ++i) inputs.push_back(i);
  if (!axes) return;
  split.set_axes(labels, axes->count);
  std::erase_if(split.axes, [](const Split::Axis& axis) { return axis.extent == 1; });
  unsplit = split;
  if (may_fuse && op->is_elementwise()) term = term_of(op, specs, is_left_out);
  split.join_axes(fuses());
  checks_indices = axes->checks_indices;
  least_step = axes->is_product && context.device().is_cuda() ? kLeastProductRows : 0;
}

std::shared_ptr<const SplitOp> NativeSplitOp::with_split(const Split& other) const {
  if (!parts_give_the_same_bits(*this, other)) return nullptr;
  auto copy = std::make_shared<NativeSplitOp>(*this);
  copy->split = other;
  return copy;
}

Preparation NativeSplitOp::prepare(std::span<const View> views, const Preparation* of_whole) const {
  std::vector<Spec> specs;
  for (size_t i = 0; i < views.size();) {
    const bool is_there = specs.size() >= is_left_out.size() || !is_left_out[specs.size()];
    specs.push_back(is_there ? spec_of(views[i], dtypes[i]) : Spec());
    i += is_there ? 1 : 0;
  }
  const std::span<const Spec> all(specs);
  return op->prepare({all.first(is_left_out.size()), all.subspan(is_left_out.size()), context,
                      context.device().is_cuda(), 0, of_whole});
}

void NativeSplitOp::launch(std::span<const Bound> tensors, const Preparation& preparation, std::byte* workspace) const {
  absl::InlinedVector<Spec, 6> specs(tensors.size());
  absl::InlinedVector<Operand, 12> operands;
  for (size_t i = 0; i < tensors.size(); ++i) {
    while (operands.size() < is_left_out.size() && is_left_out[operands.size()]) operands.emplace_back();
    specs[i] = spec_of(tensors[i].view, dtypes[i]);
    operands.push_back({&specs[i], tensors[i].base + static_cast<size_t>(specs[i].offset) * element_size(dtypes[i])});
  }
  const std::span<const Operand> all(operands);
  op->run({.inputs = all.first(is_left_out.size()),
           .outputs = all.subspan(is_left_out.size()),
           .state = {},
           .workspace = workspace,
           .preparation = preparation,
           .backend = context.backend(),
           .on_cuda = context.device().is_cuda()});
}

void copy_bits(Context& context, const NativeSplitOp::Bound* from, const NativeSplitOp::Bound& to, size_t item_bytes) {
  constexpr std::array kByWidth{kUInt8, kBFloat16, kFloat32, kInt64};
  const auto operand_of = [&](const NativeSplitOp::Bound& bound, Spec& spec) {
    spec = spec_of(bound.view, kByWidth.at(static_cast<size_t>(std::countr_zero(item_bytes))));
    for (size_t dim = 0; dim < spec.rank(); ++dim) spec.sizes[dim] = to.view.strides[dim] == 0 ? 1 : spec.sizes[dim];
    return Operand{&spec, bound.base + static_cast<size_t>(spec.offset) * item_bytes};
  };
  std::array<Spec, 2> specs;
  const Preparation none;
  context.copy_bits({{}, {}, {}, nullptr, none, context.backend(), context.device().is_cuda()},
                    operand_of(to, specs[0]), from != nullptr ? operand_of(*from, specs[1]) : Operand());
}

}  // namespace remat::internal
