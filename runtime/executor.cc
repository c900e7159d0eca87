#include <remat/runtime/executor.h>

#include <remat/device/check.h>
#include <remat/device/marks.h>
#include <remat/runtime/context.h>
#include <remat/runtime/dry_scope.h>
#include <remat/runtime/hash.h>

#include <algorithm>
#include <array>
#include <utility>

namespace remat::internal {
namespace {

// An op bound to its operands' specs: all that a recomputation needs.
class OpTask final : public Task {
 public:
  OpTask(Context& context, OpPtr op, bool shape_only)
      : context_(context), op_(std::move(op)), shape_only_(shape_only) {}

  void add_inputs(TensorList inputs) {
    for (const Tensor& input : inputs) add(input);
    input_count_ = specs_.size();
  }
  void add_outputs(const Specs& outputs) {
    for (const Spec& output : outputs) add(output, output.bytes());
    output_count_ = outputs.size();
  }
  void add_target(const Tensor& target) {
    add(target);
    output_count_ = 1;
  }
  void add(const Tensor& tensor) {
    tensor.defined() ? add(spec_of(tensor), storage_of(tensor).bytes) : add(Spec{}, kLeftOut);
  }

  const Op& op() const { return *op_; }
  std::span<const Spec> input_specs() const { return std::span(specs_).first(input_count_); }
  std::span<const Spec> output_specs() const { return std::span(specs_).subspan(input_count_, output_count_); }
  const OpRecord& record() const { return *record_; }
  size_t workspace_bytes() const { return preparation_.workspace_bytes; }

  void prepare(std::span<Value* const> inputs) {
    size_t evictable_bytes = 0;
    for (const Value* input : inputs) evictable_bytes += input->fixed ? 0 : input->bytes;
    const Problem problem{input_specs(),   output_specs(), context_, context_.device().is_cuda(),
                          evictable_bytes, shape_only_};
    if (has_work() && shape_only_ == context_.is_dry()) preparation_ = op_->prepare(problem);
    const uint64_t signature = this->signature();
    record_ = context_.ledger().find(signature);
    if (!record_) record_ = context_.ledger().add(op_->name(), signature, modelled_ns(problem));
  }

  void run(const Placement& placement) override {
    if (shape_only_) return;
    if (!marks_are_on()) return launch(placement);
    const std::string module = origin_.module == kNoModule ? "" : " in " + name_of(origin_.module).path;
    const Mark mark(concat(placement.first_run ? "" : "recompute ", op_->name(), module), !placement.first_run);
    launch(placement);
    context_.backend().flush();
  }

  void on_output_evicted(size_t bytes) override { record_->count_eviction(bytes); }
  const Spec* output_spec(size_t index) const override { return &output_specs()[index]; }

 private:
  static constexpr size_t kLeftOut = SIZE_MAX;
  using Operands = absl::InlinedVector<Operand, 12>;

  void launch(const Placement& placement) {
    const bool timed = context_.ledger().count_run(*record_, placement.first_run) && !context_.debug().modelled_costs;
    if (!has_work()) return;
    const Operands operands = bind(placement);
    const std::span<const Operand> all(operands);
    Backend& backend = context_.backend();
    const Launch launch{.inputs = all.first(input_count_),
                        .outputs = all.subspan(input_count_, output_count_),
                        .state = all.subspan(input_count_ + output_count_),
                        .workspace = context_.address(placement.workspace),
                        .preparation = preparation_,
                        .backend = backend,
                        .on_cuda = context_.device().is_cuda()};
    const bool guarded = context_.debug().guard_bytes > 0;
    if (guarded) visit_written(launch, operands, &Context::write_guard);
    if (timed) backend.start_timer();
    op_->run(launch);
    if (timed) {
      backend.stop_timer(record_->signature());
      context_.ledger().collect_timings(backend);
    }
    if (guarded) visit_written(launch, operands, &Context::check_guard);
    // An update ends a step: the next step's batches begin alike, and nothing is held while the program loads data.
    output_count_ == 0 ? backend.flush() : backend.end_op(record_->modelled_ns());
    if (!launch.on_cuda) backend.raise_fault();
  }

  void add(const Spec& spec, size_t storage_bytes) {
    specs_.push_back(spec);
    storage_bytes_.push_back(storage_bytes);
  }

  bool has_work() const {
    return std::any_of(specs_.begin() + input_count_, specs_.end(), [](const Spec& spec) { return spec.numel() > 0; });
  }

  uint64_t signature() const {
    uint64_t hash = mix(hash_text(op_->name()), op_->variant());
    for (const Spec& spec : specs_) {
      hash = mix(hash, static_cast<uint64_t>(spec.dtype));
      for (size_t dim = 0; dim < spec.rank(); ++dim) hash = mix(mix(hash, spec.sizes[dim]), spec.strides[dim]);
    }
    return mix(hash, preparation_.workspace_bytes);
  }

  double modelled_ns(const Problem& problem) const {
    const Throughput rates = context_.backend().throughput();
    double bytes = 0;
    for (const Spec& spec : specs_) bytes += static_cast<double>(spec.bytes());
    return rates.launch_ns + std::max(bytes / rates.bytes_per_ns, op_->flops(problem) / rates.flops_per_ns);
  }

  Operands bind(const Placement& placement) const {
    Operands operands;
    const auto bind_next = [&](std::span<const size_t>::iterator& offset) {
      const size_t i = operands.size();
      if (storage_bytes_[i] == kLeftOut) return operands.push_back({});
      const size_t first = static_cast<size_t>(specs_[i].offset) * element_size(specs_[i].dtype);
      operands.push_back({&specs_[i], context_.address(*offset++ + first)});
    };
    auto input = placement.inputs.begin();
    auto output = placement.outputs.begin();
    auto state = placement.state.begin();
    while (operands.size() < input_count_) bind_next(input);
    // The engine hands over a target without lineage as state.
    while (operands.size() < input_count_ + output_count_) bind_next(placement.outputs.empty() ? state : output);
    while (placement.first_run && operands.size() < specs_.size()) bind_next(state);
    return operands;
  }

  template <class Visit>
  void visit_written(const Launch& launch, const Operands& operands, Visit visit) const {
    for (size_t i = input_count_; i < operands.size(); ++i) {
      if (!operands[i]) continue;
      const size_t first = static_cast<size_t>(specs_[i].offset) * element_size(specs_[i].dtype);
      (context_.*visit)(operands[i].data - first, storage_bytes_[i]);
    }
    if (workspace_bytes() > 0) (context_.*visit)(launch.workspace, workspace_bytes());
  }

  Context& context_;
  OpPtr op_;
  bool shape_only_;
  Origin origin_ = current_origin();
  Preparation preparation_;
  std::shared_ptr<OpRecord> record_;
  absl::InlinedVector<Spec, 3> specs_;  // inputs, outputs, state
  absl::InlinedVector<size_t, 6> storage_bytes_;
  size_t input_count_ = 0;
  size_t output_count_ = 0;
};

using ValueList = absl::InlinedVector<Value*, 8>;

ValueList values_of(TensorList tensors) {
  ValueList values;
  for (const Tensor& tensor : tensors) {
    if (tensor.defined()) values.push_back(storage_of(tensor).value);
  }
  return values;
}

// Adds the tensors to a search for their one context.
const Storage* common_storage(const char* op, TensorList tensors, const Storage* first) {
  for (const Tensor& tensor : tensors) {
    if (!tensor.defined()) continue;
    const Storage& storage = storage_of(tensor);
    if (first == nullptr) first = &storage;
    require(storage.context == first->context, op, ": expected all tensors on one device, but got ", first->device,
            " and ", storage.device, "; move one with .to()");
  }
  return first;
}

// Whether the op is to be a dry run's, with no kernel. What it writes then has no values either.
bool is_shape_only(const char* op, const Context& context, TensorList inputs, TensorList written) {
  bool shape_only = context.is_dry() || (inputs.empty() && DryScope::current() != nullptr);
  for (const TensorList tensors : {inputs, written}) {
    for (const Tensor& tensor : tensors) {
      if (!tensor.defined()) continue;
      require_readable(op, storage_of(tensor));
      shape_only = shape_only || storage_of(tensor).shape_only;
    }
  }
  for (const Tensor& tensor : written) {
    if (!tensor.defined()) continue;
    require_changeable(op, storage_of(tensor));
    if (shape_only) storage_of(tensor).shape_only = true;
  }
  return shape_only;
}

// The context is locked.
Values submit(Context& context, std::unique_ptr<OpTask> task, Call call) {
  return on_device(context.device(), [&] {
    task->prepare(call.inputs);
    call.label = task->op().name();
    call.signature = task->record().signature();
    call.cost_ns = task->record().cost_ns();
    call.workspace_bytes = task->workspace_bytes() == 0 ? 0 : task->workspace_bytes() + context.debug().guard_bytes;
    call.replayable = call.replayable && context.device().is_remat() && task->op().is_deterministic();
    call.task = std::move(task);
    Values outputs = context.engine().execute(std::move(call));
    if (context.debug().evict_after_each_op) context.engine().evict_all();
    return outputs;
  });
}

void hold(Storage& storage, Value* value) {
  storage.value = value;
  value->spec = &storage.made_as;
}

Results execute_in(const std::shared_ptr<Context>& context, OpPtr op, TensorList inputs, TensorList state) {
  const bool shape_only = is_shape_only(op->name(), *context, inputs, state);
  auto task = std::make_unique<OpTask>(*context, std::move(op), shape_only);
  task->add_inputs(inputs);
  const Specs specs = task->op().outputs(task->input_specs());
  task->add_outputs(specs);
  for (const Tensor& tensor : state) task->add(tensor);

  Results results;
  for (const Spec& spec : specs) {
    results.push_back(make_tensor(std::make_shared<Storage>(context, spec, shape_only), spec));
  }

  const auto lock = context->lock();
  absl::InlinedVector<size_t, 4> output_bytes;
  for (const Spec& spec : specs) output_bytes.push_back(context->block_bytes_for(spec.bytes(), shape_only));
  const ValueList read = values_of(inputs);
  const ValueList written = values_of(state);
  const bool reads_its_state =
      !specs.empty() && std::find_first_of(read.begin(), read.end(), written.begin(), written.end()) != read.end();
  const Values outputs =
      submit(*context, std::move(task),
             {.inputs = read, .output_bytes = output_bytes, .state = written, .replayable = !reads_its_state});
  for (size_t i = 0; i < outputs.size(); ++i) hold(storage_of(results[i]), outputs[i]);
  for (const Tensor& tensor : state) {
    if (tensor.defined()) ++storage_of(tensor).version;
  }
  return results;
}

// What the budget leaves for a workspace beside these bytes and the problem's outputs.
size_t room_beside(size_t bytes, const Problem& problem) {
  const size_t guard_bytes = problem.context.debug().guard_bytes;
  for (const Spec& output : problem.outputs) bytes += align_up(output.bytes() + guard_bytes);
  const size_t capacity = problem.context.engine().arena().capacity();
  return align_down(capacity - std::min(bytes + guard_bytes, capacity));
}

}  // namespace

size_t Problem::luxury_bytes() const {
  Engine& engine = context.engine();
  return std::min(engine.arena().capacity() / 32,
                  engine.residency().is_short() ? spare_bytes() : room_beside(engine.live_bytes(), *this));
}

size_t Problem::spare_bytes() const {
  Engine& engine = context.engine();
  // Debts would give way to all that a plain device has room for.
  return room_beside(std::min(engine.residency().unevictable_bytes() + evictable_input_bytes, engine.live_bytes()),
                     *this);
}

Results execute(OpPtr op, TensorList inputs, TensorList state) {
  const Storage* storage = common_storage(op->name(), state, common_storage(op->name(), inputs, nullptr));
  require(storage != nullptr, op->name(), ": the tensor is undefined");
  return execute_in(storage->context, std::move(op), inputs, state);
}

Tensor execute_on(Device device, OpPtr op) { return execute_in(Context::of(device), std::move(op), {}, {})[0]; }

void execute_in_place(OpPtr op, TensorList inputs, const Tensor& target) {
  Storage& storage = storage_of(target);
  common_storage(op->name(), inputs, &storage);
  Context& context = *storage.context;
  const bool shape_only = is_shape_only(op->name(), context, inputs, {target});
  auto task = std::make_unique<OpTask>(context, std::move(op), shape_only);
  task->add_inputs(inputs);
  task->add_target(target);

  const auto lock = context.lock();
  ValueList read = values_of(inputs);
  // A write that replaces every element without reading any starts a new history.
  const bool depends = !covers_storage(target) || std::find(read.begin(), read.end(), storage.value) != read.end();
  if (depends) read.push_back(storage.value);
  const size_t bytes = storage.bytes + context.debug().guard_bytes;
  const Values next = submit(context, std::move(task),
                             {.inputs = read,
                              .output_bytes = {&bytes, 1},
                              .overwritten_input = depends ? static_cast<int>(read.size()) - 1 : -1,
                              .target = storage.value});
  if (!next.empty()) {
    Value* const previous = storage.value;
    hold(storage, next[0]);
    context.engine().release(previous);
  }
  ++storage.version;
}

void require_same_device(const char* op, TensorList tensors) { common_storage(op, tensors, nullptr); }

void end_lineage(const Tensor& tensor, Role role, ModuleId owner) {
  struct Facts {
    const char* label;
    MemoryKind kind;
    Pass pass;
  };
  constexpr std::array kByRole{Facts{"parameters", MemoryKind::kWeights, Pass::kForward},
                               Facts{"buffers", MemoryKind::kWeights, Pass::kForward},
                               Facts{"gradients", MemoryKind::kGradients, Pass::kBackward},
                               Facts{"optimizer state", MemoryKind::kOptimizerState, Pass::kUpdate}};
  const Facts& facts = kByRole.at(static_cast<size_t>(role));
  const Storage& storage = storage_of(tensor);
  const auto lock = storage.context->lock();
  on_device(storage.device, [&] { storage.context->engine().fix(storage.value); });
  storage.value->label = facts.label;
  storage.value->kind = facts.kind;
  if (owner != kNoModule) storage.value->origin = {owner, facts.pass};
}

}  // namespace remat::internal
