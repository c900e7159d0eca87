#include <remat/runtime/parts/program.h>

#include <remat/allocator/score.h>
#include <remat/base/check.h>
#include <remat/base/hash.h>

#include <absl/container/node_hash_map.h>

#include <algorithm>
#include <deque>
#include <ranges>

// NOLINTBEGIN(misc-no-recursion): SplitOp::kDeepest bounds it
namespace remat::internal {
namespace {

using Place = Program::Place;
using Instruction = Program::Instruction;

constexpr size_t kMostInstructions = size_t{1} << 18U;
// A fused kernel needs all of its deferred operands at once. They may take the room of this many parts.
constexpr size_t kMostLoadedParts = 4;

// Where some of a storage's elements are: element e is number e - first there.
struct Source {
  Place::Kind kind;
  size_t index;
  int64_t first;

  Place at(const View& view) const { return {kind, index, view.shifted(-first)}; }
};
using Sources = absl::InlinedVector<Source, 1>;

// A copy that begins there lies in its buffer as aligned as it would in the storage.
int64_t aligned_start(int64_t element, size_t item_bytes) {
  return element - element % static_cast<int64_t>(kAlignment / item_bytes);
}

class ProgramBuilder {
 public:
  struct TooLong {};

  explicit ProgramBuilder(size_t across_bytes) : across_bytes_(across_bytes) {}

  Program build(std::span<Value* const> values, bool keeps) {
    const SplitOp& op = *(program_.root = DeferredTask::op_of(*values[0]));
    const Split& split = op.split;
    for (const Value* value : keeps ? values : std::span<Value* const>())
      program_.results.push_back(result_index(*value));
    const bool has_parts = !op.is_blank && (!split.written || !keeps || op.fuses());
    for (size_t part = 0; has_parts && part < split.part_count(); ++part) {
      const Sources results = run_part(*values[0], program_.root, part, keeps ? values : std::span<Value* const>());
      for (size_t output = 0; keeps && output < values.size(); ++output) {
        const size_t result = program_.results[output];
        if (results[result].kind == Place::Kind::kOutput) continue;
        const View view = split.part_of(split.operand_count + result, part);
        const Place packed{Place::Kind::kBuffer, results[result].index, view.packed()};
        copy(split.written ? results[result].at(view) : packed, {Place::Kind::kOutput, output, view},
             split.tensors[split.operand_count + result].item_bytes);
      }
    }
    if (!has_parts) {
      const size_t item_bytes = split.tensors.back().item_bytes;
      const View all = View::of({0, static_cast<int64_t>(values[0]->bytes / item_bytes)});
      gather(*values[0], all, {Place::Kind::kOutput, 0, all}, item_bytes);
    }
    free_buffers();
    return std::move(program_);
  }

 private:
  // The latest parts of an op, which its readers are likely to want again.
  using Recent = std::deque<std::pair<size_t, Sources>>;
  // With no source, the elements are zeros.
  using Take = absl::FunctionRef<void(Range, std::optional<Source>)>;
  using Wants = absl::FunctionRef<bool(Range)>;
  using OpPointer = std::shared_ptr<const SplitOp>;

  void add(Instruction instruction) {
    if (program_.instructions.size() >= kMostInstructions) throw TooLong();
    for (const std::vector<Place>* places : {&instruction.from, &instruction.to}) {
      for (const Place& place : *places) {
        if (place.kind != Place::Kind::kBuffer) continue;
        if (auto waiting = allocations_.extract(place.index))
          program_.instructions.push_back(std::move(waiting.mapped()));
      }
    }
    program_.instructions.push_back(std::move(instruction));
  }

  Place new_buffer(const View& view, size_t item_bytes) {
    program_.buffer_bytes.push_back(block_bytes(static_cast<size_t>(view.span().end) * item_bytes));
    return {Place::Kind::kBuffer, program_.buffer_bytes.size() - 1, view};
  }

  // It takes no room until its first use, which may come after a long chain has run.
  Place allocate(const View& view, size_t item_bytes) {
    Place place = new_buffer(view, item_bytes);
    allocations_[place.index] = {.kind = Instruction::Kind::kAllocate, .item_bytes = item_bytes, .to = {place}};
    return place;
  }

  Source allocate_for(Range range, size_t item_bytes) {
    const int64_t first = aligned_start(range.begin, item_bytes);
    return {Place::Kind::kBuffer, allocate(View::of({0, range.end - first}), item_bytes).index, first};
  }

  void copy(const std::optional<Place>& from, const Place& to, size_t item_bytes) {
    program_.cost_ns += move_cost_ns(static_cast<size_t>(to.view.count()) * item_bytes);
    if (!from) return add({.kind = Instruction::Kind::kZero, .item_bytes = item_bytes, .to = {to}});
    add({.kind = Instruction::Kind::kCopy, .item_bytes = item_bytes, .from = {*from}, .to = {to}});
  }
  void copy(const Place& from, const Place& to, size_t item_bytes) { copy(std::optional(from), to, item_bytes); }

  Source input(Value& value) {
    std::vector<Value*>& inputs = program_.inputs;
    const auto index = static_cast<size_t>(std::ranges::find(inputs, &value) - inputs.begin());
    if (index == inputs.size()) inputs.push_back(&value);
    return {Place::Kind::kInput, index, 0};
  }

  // Goes through a range of the value's storage in order, computing each stretch that is wanted.
  void cover(Value& value, Range range, Wants wants, Take take) {
    if (range.size() <= 0) return;
    if (!value.is_deferred) return take(range, input(value));
    const SplitOp& op = *DeferredTask::op_of(value);
    if (op.is_blank) return take(range, std::nullopt);
    const Split& split = op.split;
    const size_t result = result_index(value);
    const auto span_of = [&](size_t part) { return split.part_of(split.operand_count + result, part).span(); };
    // What a write leaves alone comes from the old version.
    const auto pass_to = [&](int64_t end) {
      if (split.written) cover(operand_value(value, *split.written), {range.begin, end}, wants, take);
    };
    const auto parts = std::views::iota(size_t{0}, split.part_count());
    const auto is_before = [&](size_t part) { return span_of(part).end <= range.begin; };
    for (auto part = std::ranges::partition_point(parts, is_before); part != parts.end(); ++part) {
      const Range span = span_of(*part);
      if (span.begin >= range.end) break;
      pass_to(span.begin);
      const Range stretch{std::max(range.begin, span.begin), std::min(range.end, span.end)};
      if (wants(stretch)) take(stretch, run_part(value, DeferredTask::op_of(value), *part)[result]);
      range.begin = stretch.end;
    }
    pass_to(range.end);
  }

  // Along the axis of which the box takes the least. Null if that is no better than the op's own split.
  OpPointer op_across(const SplitOp& op, const Box& box) {
    const auto& axes = op.unsplit.axes;
    const auto wanted = [&](const Split::Axis& axis) { return box.to.sizes[axis.dims.back()]; };
    const auto axis = std::ranges::min_element(axes, {}, [&](const Split::Axis& each) {
      return static_cast<double>(wanted(each)) /
             static_cast<double>(op.unsplit.tensors.back().view.sizes[each.dims.back()]);
    });
    if (2 * wanted(*axis) > axis->extent) return nullptr;
    const auto index = static_cast<size_t>(axis - axes.begin());
    const auto [entry, is_new] = ops_across_.try_emplace({&op, index});
    if (!is_new) return entry->second;
    Split whole = op.unsplit;
    for (size_t i = 0; i < whole.operand_count; ++i) whole.tensors[i].is_deferred = op.split.tensors[i].is_deferred;
    const SplitLimits limits{across_bytes_, across_bytes_, 0, op.least_step, op.part_alignment, true, true};
    const std::optional<Split> split = split_across(whole, index, wanted(*axis), limits);
    return entry->second = split ? op.with_split(*split) : nullptr;
  }

  bool try_to_gather_across(Value& value, const View& view, const Place& to, size_t item_bytes) {
    if (across_bytes_ == 0 || !value.is_deferred || view.is_dense()) return false;
    const SplitOp& own = *DeferredTask::op_of(value);
    const size_t result = own.unsplit.operand_count;
    if (own.unsplit.axes.empty() || own.unsplit.tensors.size() != result + 1) return false;
    const std::optional<Box> box = box_in(own.unsplit.tensors[result].view, view, to.view);
    const OpPointer op = box ? op_across(own, *box) : nullptr;
    if (op == nullptr) return false;

    const int64_t axis_dim = op->split.axes[0].dims[result];
    const Range wanted{box->begins[axis_dim], box->begins[axis_dim] + box->to.sizes[axis_dim]};
    for (size_t part = 0; part < op->split.part_count(); ++part) {
      const Range rows = op->split.rows_of(part);
      const Range common{std::max(rows.begin, wanted.begin), std::min(rows.end, wanted.end)};
      if (common.size() <= 0) continue;
      View from = op->split.part_of(result, part).packed();
      const View piece = box->to.narrowed(axis_dim, {common.begin - wanted.begin, common.end - wanted.begin});
      for (int64_t dim = 0; dim < std::ssize(from.sizes); ++dim) {
        const int64_t begin = dim == axis_dim ? common.begin - rows.begin : box->begins[dim];
        from = from.narrowed(dim, {begin, begin + piece.sizes[dim]});
      }
      copy({Place::Kind::kBuffer, run_part(value, op, part)[0].index, from}, {to.kind, to.index, piece}, item_bytes);
    }
    return true;
  }

  // Computes a view of an elementwise result straight into a place with the same sizes.
  bool try_to_fuse(Value& value, View view, Place to, size_t item_bytes) {
    if (!is_fused(value)) return false;
    for (size_t dim = 0; dim < view.sizes.size(); ++dim) {
      if (to.view.strides[dim] == 0) view.sizes[dim] = to.view.sizes[dim] = 1;
    }
    const size_t most_bytes =
        kMostLoadedParts * std::max(DeferredTask::op_of(value)->split.part_bytes(), across_bytes_);
    // Unless they can go across, loads of columns would each sweep, where the op's own parts sweep once for all.
    const auto may_load = [&](std::span<const FusedPart::Load> loads) {
      size_t bytes = 0;
      for (const auto& [source, seen, size] : loads) {
        if (!source->is_deferred) continue;
        if (seen.is_sparse() && across_bytes_ == 0) return false;
        bytes += size * static_cast<size_t>(seen.is_sparse() ? seen.count() : seen.span().size());
      }
      return bytes <= most_bytes;
    };
    Instruction run{.kind = Instruction::Kind::kFused,
                    .item_bytes = item_bytes,
                    .fused = DeferredTask::op_of(value)->fuse(value, view, may_load),
                    .to = {std::move(to)}};
    if (run.fused == nullptr) return false;
    size_t moved_bytes = static_cast<size_t>(view.count()) * item_bytes;
    largest_part_bytes_ = std::max(largest_part_bytes_, moved_bytes);
    for (const auto& [source, seen, size] : run.fused->loads) {
      const size_t bytes = static_cast<size_t>(seen.count()) * size;
      if (source->is_deferred) largest_part_bytes_ = std::max(largest_part_bytes_, bytes);
      run.from.push_back(source->is_deferred && seen.is_sparse() ? pack(*source, seen, size)
                                                                 : read(*source, seen, size, false));
      moved_bytes += bytes;
    }
    program_.cost_ns += move_cost_ns(moved_bytes / 2);
    program_.signature = mix(mix(program_.signature, run.fused->signature), moved_bytes);
    add(std::move(run));
    return true;
  }

  // Copies a view of the value to a place with the same sizes.
  void gather(Value& value, const View& view, const Place& to, size_t item_bytes) {
    if (try_to_fuse(value, view, to, item_bytes) || try_to_gather_across(value, view, to, item_bytes)) return;
    const auto wants = [&](Range range) {
      bool is_wanted = false;
      visit_pieces(view, to.view, range, [&](const View& /*from*/, const View& /*to*/) { is_wanted = true; });
      return is_wanted;
    };
    cover(value, view.span(), wants, [&](Range range, std::optional<Source> source) {
      visit_pieces(view, to.view, range, [&](const View& from, const View& piece) {
        copy(source ? std::optional(source->at(from)) : std::nullopt, {to.kind, to.index, piece}, item_bytes);
      });
    });
  }

  // A range in one piece, which is a copy only if it has to be.
  Source fetch(Value& value, Range range, size_t item_bytes, bool minds_alignment) {
    std::optional<Source> whole;
    const auto take = [&](Range stretch, std::optional<Source> source) {
      if (source && stretch == range && (!minds_alignment || aligned_start(source->first, item_bytes) == source->first))
        return void(whole = source);
      if (!whole) whole = allocate_for(range, item_bytes);
      const View view = View::of(stretch);
      copy(source ? std::optional(source->at(view)) : std::nullopt, whole->at(view), item_bytes);
    };
    const auto wants_all = [](Range /*stretch*/) { return true; };
    cover(value, range, wants_all, take);
    return whole.value();
  }

  // A view with its own strides.
  Place read(Value& value, const View& view, size_t item_bytes, bool minds_alignment) {
    if (is_fused(value) && !view.overlaps_itself()) {
      const auto known = last_fused_.find(&value);
      if (known != last_fused_.end() && known->second.first == view) return known->second.second;
      const Place place = allocate_for(view.span(), item_bytes).at(view);
      if (try_to_fuse(value, view, place, item_bytes)) return (last_fused_[&value] = {view, place}).second;
    }
    return fetch(value, view.span(), item_bytes, minds_alignment).at(view);
  }

  Place pack(Value& value, const View& view, size_t item_bytes) {
    Place packed = allocate(view.packed(), item_bytes);
    gather(value, view, packed, item_bytes);
    return packed;
  }

  static bool is_fused(const Value& value) { return value.is_deferred && DeferredTask::op_of(value)->fuses(); }

  static Value& operand_value(const Value& result, size_t operand) {
    return *result.producer->inputs[DeferredTask::op_of(result)->inputs[operand]].value;
  }

  Place operand_place(const Value& result, const SplitOp& op, size_t operand, size_t part) {
    const Split::Tensor& tensor = op.split.tensors[operand];
    const View view = op.split.part_of(operand, part);
    if (op.inputs[operand] == SplitOp::kNoInput) return {Place::Kind::kOwn, operand, view};
    Value& value = operand_value(result, operand);
    if (operand == op.split.written && !tensor.is_packed) {
      const Source fresh = allocate_for(view.span(), tensor.item_bytes);
      const View span = View::of(view.span());
      if (!op.overwrites || !view.is_dense()) gather(value, span, fresh.at(span), tensor.item_bytes);
      return fresh.at(view);
    }
    if (!tensor.is_packed) return read(value, view, tensor.item_bytes, op.minds_alignment);
    if (operand == op.split.written && op.overwrites) return allocate(view.packed(), tensor.item_bytes);
    return pack(value, view, tensor.item_bytes);
  }

  // Straight in an output, if a kernel could not tell that from a buffer.
  Place result_place(const SplitOp& op, size_t tensor, const View& view, std::span<Value* const> outputs) {
    const size_t item_bytes = op.split.tensors[tensor].item_bytes;
    const auto output = std::ranges::find(outputs, tensor - op.split.operand_count,
                                          [](const Value* value) { return result_index(*value); });
    const View packed = view.packed();
    if (!op.takes_outputs || output == outputs.end() || !view.is_dense() ||
        aligned_start(view.offset, item_bytes) != view.offset)
      return new_buffer(packed, item_bytes);
    return {Place::Kind::kOutput, static_cast<size_t>(output - outputs.begin()), packed.shifted(view.offset)};
  }

  Sources run_fused(Value& result, const SplitOp& op, size_t part, bool is_output) {
    const View view = op.split.part_of(op.split.operand_count, part);
    const size_t item_bytes = op.split.tensors.back().item_bytes;
    const Place to = is_output ? Place{Place::Kind::kOutput, 0, view} : allocate(view.packed(), item_bytes);
    if (!try_to_fuse(result, view, to, item_bytes)) return {};
    return {{to.kind, to.index, view.offset - to.view.offset}};
  }

  Sources run_kernel(const Value& result, const SplitOp& op, size_t part, std::span<Value* const> outputs) {
    const Split& split = op.split;
    Instruction run{.kind = Instruction::Kind::kRun, .op = &op, .part = part};
    for (size_t operand = 0; operand < split.operand_count; ++operand)
      run.from.push_back(operand_place(result, op, operand, part));
    Sources results;
    for (size_t tensor = split.operand_count; tensor < split.tensors.size(); ++tensor) {
      const View view = split.part_of(tensor, part);
      const Place& place =
          split.written ? run.from[*split.written] : run.to.emplace_back(result_place(op, tensor, view, outputs));
      results.push_back({place.kind, place.index, view.offset - place.view.offset});
    }
    add(std::move(run));
    program_.cost_ns += op.cost_ns / static_cast<double>(split.part_count());
    program_.signature = mix(mix(program_.signature, op.signature), split.step);
    return results;
  }

  Sources run_part(Value& result, const OpPointer& op, size_t part, std::span<Value* const> outputs = {}) {
    const auto [entry, is_new] = recent_.try_emplace(op.get());
    Recent& recent = entry->second;
    const size_t part_bytes = op->split.part_bytes();
    if (is_new) program_.ops.push_back(op);
    largest_part_bytes_ = std::max(largest_part_bytes_, part_bytes);
    if (const auto known = std::ranges::find(recent, part, &Recent::value_type::first); known != recent.end())
      return known->second;

    Sources results = op->fuses() ? run_fused(result, *op, part, !outputs.empty()) : Sources();
    if (results.empty()) results = run_kernel(result, *op, part, outputs);

    // Enough for the largest part of any reader. One that is not wanted again is freed all the same.
    recent.emplace_front(part, results);
    recent.resize(std::min(recent.size(), 2 * largest_part_bytes_ / part_bytes));
    return results;
  }

  void free_buffers() {
    std::vector<bool> is_held(program_.buffer_bytes.size());
    size_t held_bytes = 0;
    for (Instruction& instruction : std::views::reverse(program_.instructions)) {
      for (const std::vector<Place>* places : {&instruction.from, &instruction.to}) {
        for (const Place& place : *places) {
          if (place.kind != Place::Kind::kBuffer || is_held[place.index]) continue;
          is_held[place.index] = true;
          held_bytes += program_.buffer_bytes[place.index];
          instruction.frees.push_back(place.index);
        }
      }
      const size_t own_bytes = instruction.op != nullptr ? align_up(instruction.op->workspace_bytes) : 0;
      program_.workspace_bytes = std::max(program_.workspace_bytes, held_bytes + own_bytes);
      if (instruction.kind != Instruction::Kind::kAllocate && instruction.kind != Instruction::Kind::kRun) continue;
      for (const Place& made : instruction.to) {
        if (made.kind == Place::Kind::kBuffer) held_bytes -= program_.buffer_bytes[made.index];
      }
    }
  }

  size_t across_bytes_;
  Program program_;
  absl::node_hash_map<const SplitOp*, Recent> recent_;
  absl::node_hash_map<std::pair<const SplitOp*, size_t>, OpPointer> ops_across_;  // by op and axis
  absl::node_hash_map<size_t, Instruction> allocations_;                          // of buffers not yet used
  absl::node_hash_map<const Value*, std::pair<View, Place>> last_fused_;          // as Recent, for read()
  size_t largest_part_bytes_ = 0;
};

}  // namespace

size_t result_index(const Value& value) {
  const auto& outputs = value.producer->outputs;
  return static_cast<size_t>(std::ranges::find(outputs, &value, &Recipe::Output::value) - outputs.begin());
}

bool SplitOp::read(std::span<Value* const> values) {
  for (size_t i = 0; i < split.operand_count; ++i) {
    Split::Tensor& operand = split.tensors[i];
    operand.is_deferred = inputs[i] != kNoInput && values[inputs[i]]->is_deferred;
    if (!operand.is_deferred) continue;
    const SplitOp& maker = *DeferredTask::op_of(*values[inputs[i]]);
    const size_t made = maker.split.operand_count + result_index(*values[inputs[i]]);
    if (maker.split.tensors[made].item_bytes != operand.item_bytes) return false;
    depth = std::max(depth, maker.depth + 1);
    operands_ns += maker.operands_ns + maker.cost_ns;
  }
  return true;
}

void DeferredTask::run(const Placement& /*placement*/) {
  fail("a result of ", op_->name, " was read before it was computed");
}

std::optional<Program> make_program(std::span<Value* const> values, bool keeps, size_t across_bytes) {
  try {
    return ProgramBuilder(across_bytes).build(values, keeps);
  } catch (const ProgramBuilder::TooLong&) {
    return std::nullopt;
  }
}

}  // namespace remat::internal
// NOLINTEND(misc-no-recursion)
