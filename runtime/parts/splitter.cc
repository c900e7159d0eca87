#include <remat/runtime/parts/splitter.h>

#include <remat/base/check.h>
#include <remat/base/error.h>
#include <remat/base/hash.h>
#include <remat/base/lasting_name.h>

#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <bit>
#include <ranges>

// NOLINTBEGIN(misc-no-recursion): SplitOp::kDeepest bounds it
namespace remat::internal {
namespace {

// Larger parts are no quicker, and evict more.
constexpr size_t kLargestUsualPart = size_t{256} << 20U;
constexpr size_t kEnoughPartsInTests = 8;
// Each reader computes all of a chain, so a longer one is cut if there is room for the result.
constexpr uint32_t kLongChain = 16;
// With a host budget, what makes way for a result crosses the link twice, which takes as long as some 50 copies on the
// device. So a result that takes no longer than this many, for each of a few readers, is better not written.
constexpr double kCheapInCopies = 10;

// A program that takes this many times as long as its ops would whole has sweeps worth avoiding.
constexpr double kSlowProgram = 3;

thread_local bool computes_at_once = false;

bool reads_all_of_deferred(const SplitOp& op, std::span<Value* const> inputs) {
  return std::ranges::all_of(std::views::iota(size_t{0}, op.split.operand_count), [&](size_t i) {
    const Split::Tensor& operand = op.split.tensors[i];
    return !operand.is_deferred || 2 * operand.bytes() > inputs[op.inputs[i]]->bytes;
  });
}

// The values, and all that their deferred ops read.
void collect_chain(std::span<Value* const> values, absl::flat_hash_set<const Value*>& seen) {
  for (const Value* value : values) {
    if (!seen.insert(value).second || !value->is_deferred) continue;
    for (const Use& input : value->producer->inputs) collect_chain({&input.value, 1}, seen);
  }
}

}  // namespace

void Splitter::note_room() {
  const size_t large = forced_bytes_.value_or(engine_.room() / 4);
  large_bytes_.store(large, std::memory_order_relaxed);
  least_bytes_.store(engine_.host().has_budget() && !forced_bytes_ ? large / 4 : large, std::memory_order_relaxed);
}

bool Splitter::may_defer(size_t bytes) {
  note_room();
  if (bytes <= least_bytes() || computes_at_once) return false;
  return forced_bytes_ || engine_.is_over_budget() || engine_.live_bytes() + bytes > engine_.arena().capacity();
}

void Splitter::defer_above(std::optional<size_t> bytes) {
  forced_bytes_ = bytes;
  note_room();
}

// An operand that has been written must be on the device for each reader of the result. So deferring gains nothing,
// unless the result is much larger than such operands, or there is little room for it beside them.
bool Splitter::should_stay_deferred(const SplitOp& op) {
  const std::span tensors(op.split.tensors);
  const auto bytes_of = [](const Split::Tensor& tensor) { return tensor.bytes(); };
  const size_t result_bytes = bytes_of(std::ranges::max(tensors.subspan(op.split.operand_count), {}, bytes_of));
  if (!may_defer(result_bytes) || (op.depth > kLongChain && result_bytes <= 2 * large_bytes())) return false;
  const bool is_cheap = op.operands_ns + op.cost_ns <= kCheapInCopies * engine_.copy_ns(result_bytes);
  if (result_bytes <= large_bytes() && !is_cheap) return false;
  size_t largest_operand = 0;
  size_t all_bytes = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    all_bytes += tensors[i].bytes();
    if (i < op.split.operand_count) largest_operand = std::max(largest_operand, tensors[i].bytes());
  }
  return forced_bytes_ || op.reads_deferred() || 2 * result_bytes > 3 * largest_operand ||
         2 * all_bytes > 5 * large_bytes();
}

// A program holds all that its chain reads from start to end.
size_t Splitter::bytes_read(std::span<Value* const> values, const Value* written) const {
  absl::flat_hash_set<const Value*> read;
  if (written != nullptr) read.insert(written);
  collect_chain(values, read);
  size_t bytes = 0;
  for (const Value* value : read) {
    const bool takes_room = !value->is_deferred && (value->has_lineage || engine_.host().has_budget());
    if (takes_room || value == written) bytes += value->bytes;
  }
  return bytes;
}

size_t Splitter::room_beside(std::span<Value* const> values) const {
  return engine_.room() - std::min(engine_.room(), bytes_read(values));
}

// Writing cannot be undone, so an input must not add to what a program already cannot hold.
Value* Splitter::input_worth_writing(std::span<Value* const> values) const {
  const size_t room = engine_.room() - std::min(engine_.room(), values[0]->bytes);
  const size_t before = bytes_read(values);
  for (const Use& input : values[0]->producer->inputs) {
    if (!input.value->is_deferred || input.value->bytes > room) continue;
    const size_t after = bytes_read(values, input.value);
    if (after < before || after < room) return input.value;
  }
  return nullptr;
}

// Several parts are held at once: one or two of each op in the chain that is under way.
SplitLimits Splitter::limits(const SplitOp& op, std::span<Value* const> inputs, Way way) const {
  const size_t largest = (way == Way::kSweeps ? room_beside(inputs) : engine_.room()) / 4;
  const bool is_held_twice = way == Way::kTrueShape || (way == Way::kSweeps && op.stays_deferred);
  return {.usual_bytes = std::min(std::bit_floor(large_bytes() / 8), kLargestUsualPart),
          .largest_bytes = is_held_twice ? largest / 2 : largest,
          .enough_parts = forced_bytes_ ? kEnoughPartsInTests : kEnoughParts,
          .least_step = forced_bytes_ ? 0 : op.least_step,
          .alignment = op.part_alignment,
          .is_deferred = op.stays_deferred,
          .sweeps = way == Way::kSweeps,
          .wants_few_parts = way != Way::kInOrder};
}

Splitter::Outcome Splitter::choose_split(SplitOp& op, std::span<Value* const> inputs, Way way, bool is_allowed_to_defer,
                                         GivesTheSameBits gives_the_same_bits) {
  note_room();
  op.stays_deferred = op.split.written || (is_allowed_to_defer && should_stay_deferred(op));
  if (op.stays_deferred ? op.depth > SplitOp::kDeepest : !op.reads_deferred()) return Outcome::kWhole;
  SplitLimits allowed = limits(op, inputs, way);
  std::vector<Split> candidates = candidate_splits(op.split, allowed);
  // One part would write those operands too, only to drop them, and would hold the results twice.
  if (!op.stays_deferred && reads_all_of_deferred(op, inputs))
    std::erase_if(candidates, [](const Split& split) { return split.axes.empty(); });
  if (way == Way::kSweeps && !op.stays_deferred) {
    // Only writing the operand whole is left after this, so parts that crowd the rest of the chain are worth a try.
    allowed.largest_bytes *= 2;
    std::ranges::move(candidate_splits(op.split, allowed) | std::views::take(1), std::back_inserter(candidates));
  }
  for (Split& split : candidates) {
    if (!gives_the_same_bits(split)) continue;
    op.split = std::move(split);
    return Outcome::kSplit;
  }
  // An operand that was written for a deferred result would take its room from every later reader of that result.
  const auto leaves_room = [&](const Value* input) { return input->is_deferred && input->bytes <= 2 * large_bytes(); };
  if (way == Way::kInOrder && op.stays_deferred && std::ranges::none_of(inputs, leaves_room))
    return choose_split(op, inputs, Way::kSweeps, is_allowed_to_defer, gives_the_same_bits);
  return Outcome::kNoSplit;
}

bool Splitter::find_split(absl::FunctionRef<Outcome(Way)> choose, absl::FunctionRef<std::vector<Value*>()> operands) {
  for (;;) {
    const Outcome outcome = choose(Way::kInOrder);
    if (outcome != Outcome::kNoSplit) return outcome == Outcome::kSplit;
    if (!try_to_compute_one(operands())) return choose(Way::kSweeps) == Outcome::kSplit;
  }
}

Values Splitter::defer(const std::shared_ptr<const SplitOp>& op, std::span<Value* const> inputs) {
  const std::optional<size_t> written = op->split.written;
  Values outputs = engine_.defer({.task = std::make_unique<DeferredTask>(op),
                                  .name = op->name,
                                  .inputs = inputs,
                                  .output_bytes = op->result_bytes,
                                  .cost_ns = op->cost_ns,
                                  .signature = op->signature,
                                  .overwritten_input = written ? static_cast<int>(op->inputs[*written]) : -1,
                                  .parts = op->traced});
  if (!op->stays_deferred) return outputs;
  if (!forced_bytes_) engine_.set_over_budget();
  try {
    if (op->checks_indices) execute_program({outputs.data(), 1}, false);
  } catch (...) {
    for (Value* output : outputs) engine_.release(output);
    throw;
  }
  return outputs;
}

std::optional<Program> Splitter::quickest_program(std::span<Value* const> values, bool keeps) const {
  const SplitOp& op = *DeferredTask::op_of(*values[0]);
  std::optional<Program> in_order = make_program(values, keeps);
  if (in_order && in_order->cost_ns <= kSlowProgram * (op.operands_ns + op.cost_ns)) return in_order;
  size_t room = room_beside(values);
  for (const Value* value : values) room -= std::min(room, value->bytes);
  for (const size_t share : {4U, 8U, 16U}) {
    std::optional<Program> across = make_program(values, keeps, room / share);
    if (!across || (in_order && in_order->cost_ns <= across->cost_ns)) break;
    if (across->workspace_bytes <= room - room / 8) return across;
  }
  return in_order;
}

Values Splitter::execute_program(std::span<Value* const> values, bool keeps) {
  const SplitOp& op = *DeferredTask::op_of(*values[0]);
  const char* name = lasting_name(concat(op.name, " in parts"));
  std::optional<Program> program = quickest_program(values, keeps);
  if (!program) engine_.fail(concat(name, " would compute its operands too many times"));
  absl::InlinedVector<size_t, 2> output_bytes;
  for (const size_t result : program->results) output_bytes.push_back(op.result_bytes[result]);
  const std::vector<Value*> inputs = std::move(program->inputs);
  Call call{.name = name,
            .inputs = inputs,
            .output_bytes = output_bytes,
            .workspace_bytes = program->workspace_bytes,
            .cost_ns = program->cost_ns,
            .signature = mix(program->signature, hash_text(name)),
            .is_program = true};
  return owner_.execute_program(std::move(call), *std::move(program));
}

// A program needs all that its chain reads at once, so the ops may fit one by one where it does not.
Values Splitter::execute_program_or_each_op(std::span<Value* const> values) {
  for (;;) {
    try {
      return execute_program(values, true);
    } catch (const OutOfMemory&) {
      Value* input = input_worth_writing(values);
      if (input == nullptr || engine_.failure_was_planted() || !try_to_compute(input)) throw;
    }
  }
}

void Splitter::compute(std::span<Value* const> values) {
  const Values outputs = execute_program_or_each_op(values);
  for (size_t i = 0; i < values.size(); ++i) replace(values[i], outputs[i]);
}

void Splitter::replace(Value* deferred, Value* computed) {
  const bool is_held = deferred->is_held();
  engine_.replace(deferred, computed);
  if (is_held) owner_.hand_over(deferred, computed);
}

void Splitter::compute_for(const char* op, Value* value, absl::FunctionRef<std::string()> shape) {
  try {
    compute({&value, 1});
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(concat(op, " needs all of a ", shape(), " at once, since remat knows no parts of it that give ",
                             "the same bits; ", error.what()),
                      error.requested_bytes(), error.budget_bytes(), error.unevictable_bytes());
  }
}

bool Splitter::try_to_compute_one(std::span<Value* const> values) {
  Value* smallest = nullptr;
  for (Value* value : values) {
    if (value->is_deferred && (smallest == nullptr || value->bytes <= smallest->bytes)) smallest = value;
  }
  return smallest != nullptr && smallest->bytes <= 3 * large_bytes() && try_to_compute(smallest);
}

bool Splitter::try_to_compute(Value* value) {
  try {
    compute({&value, 1});
  } catch (const OutOfMemory&) {
    if (engine_.failure_was_planted()) throw;
    return false;
  }
  return true;
}

ComputeAtOnce::ComputeAtOnce() : before_(std::exchange(computes_at_once, true)) {}

ComputeAtOnce::~ComputeAtOnce() { computes_at_once = before_; }

bool ComputeAtOnce::is_in_force() { return computes_at_once; }

// The first axis decides which operands are split. Later ones only add parts, as long as they split all of those.
CallParts parts_for_trace(const Split& whole, int64_t least_step) {
  CallParts parts{.count = 1};
  int64_t rows = 1;
  for (const Split::Axis& axis : whole.axes) {
    if (axis.extent == 1) continue;
    uint32_t split = 0;
    uint32_t swept = 0;
    for (size_t i = 0; i < std::min<size_t>(whole.operand_count, CallParts::kMostInputs); ++i) {
      const View& view = whole.tensors[i].view;
      if (axis.dims[i] == Split::kNoDim || view.strides[axis.dims[i]] == 0) continue;
      const bool is_outermost = view.narrowed(axis.dims[i], {0, 1}).span().size() <= view.strides[axis.dims[i]];
      (is_outermost ? split : swept) |= 1U << i;
    }
    if (rows == 1) std::tie(parts.split, parts.swept) = std::pair(split, swept);
    if (((parts.split | parts.swept) & ~(split | swept)) != 0) break;
    rows *= axis.extent;
  }
  parts.count =
      static_cast<uint32_t>(std::clamp<int64_t>(rows / std::max<int64_t>(least_step, 1), 1, Splitter::kEnoughParts));
  return parts;
}

CallParts all_in_parts(size_t operand_count) {
  const uint64_t bits = (uint64_t{1} << std::min(operand_count, CallParts::kMostInputs)) - 1;
  return {.count = Splitter::kEnoughParts, .split = static_cast<uint32_t>(bits)};
}

}  // namespace remat::internal
// NOLINTEND(misc-no-recursion)
