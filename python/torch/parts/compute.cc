// Runs a program of parts with PyTorch's kernels.
#include <remat/base/check.h>
#include <remat/python/torch/fusion/chain_kernel.h>
#include <remat/python/torch/ops/first_run.h>
#include <remat/python/torch/parts/aten_split_op.h>

#include <c10/core/StreamGuard.h>

#include <list>

namespace remat::internal {
namespace {

class ProgramTask final : public Task {
 public:
  ProgramTask(DeviceArena& arena, std::shared_ptr<const Program> program, const char* name,
              std::shared_ptr<OpRecord> record, bool* has_begun)
      : arena_(arena), program_(std::move(program)), name_(name), record_(std::move(record)), has_begun_(has_begun) {
    for (const Program::Instruction& instruction : program_->instructions) {
      if (instruction.fused != nullptr) chains_.push_back(ChainKernel::of(arena, chain_of(instruction)));
    }
  }

  void run(const Placement& placement) override {
    static const Pattern kNoPattern;
    static const Placement kNoPlacement{};
    if (placement.first_run) *has_begun_ = true;
    const Allocations allocations(arena_, name_, kNoPattern, kNoPlacement, 0);
    run_counted(arena_, *record_, placement.first_run, allocations, [&] {
      const c10::StreamGuard on_main_stream(arena_.main_stream());
      const PlainAten plain;
      Run run{*this, placement, std::vector<c10::Storage>(program_->buffer_bytes.size())};
      for (const Program::Instruction& instruction : program_->instructions) run.perform(instruction);
      return Tensors();
    });
  }

 private:
  struct Run {
    using Place = Program::Place;

    c10::Storage storage_of(const Place& place, size_t item_bytes) const {
      if (place.kind == Place::Kind::kBuffer) return buffers[place.index];
      const size_t offset = (place.kind == Place::Kind::kInput ? placement.inputs : placement.outputs)[place.index];
      return storage_at(task.arena_.address(offset), bytes_of(place, item_bytes), task.arena_.device());
    }

    static size_t bytes_of(const Place& place, size_t item_bytes) {
      return static_cast<size_t>(place.view.span().end) * item_bytes;
    }

    void perform(const Program::Instruction& instruction) {
      using Kind = Program::Instruction::Kind;
      const size_t item_bytes = instruction.item_bytes;
      if (instruction.kind == Kind::kRun) {
        run_part(static_cast<const AtenSplitOp&>(*instruction.op), instruction);
      } else if (instruction.kind == Kind::kFused) {
        run_fused(instruction);
      } else if (const Place& to = instruction.to[0]; instruction.kind == Kind::kAllocate) {
        buffers[to.index] = new_storage(bytes_of(to, item_bytes), task.arena_.device());
      } else if (instruction.kind == Kind::kZero) {
        copy_bits({}, to.view, storage_of(to, item_bytes), to.view, item_bytes);
      } else {
        const Place& from = instruction.from[0];
        copy_bits(storage_of(from, item_bytes), from.view, storage_of(to, item_bytes), to.view, item_bytes);
      }
      for (const size_t buffer : instruction.frees) buffers[buffer] = {};
    }

    void run_fused(const Program::Instruction& instruction) {
      const auto base_of = [&](const Place& place) {
        return static_cast<std::byte*>(storage_of(place, 0).mutable_data());
      };
      absl::InlinedVector<std::byte*, 8> loads;
      for (const Place& place : instruction.from) {
        const size_t item_bytes = instruction.fused->loads[loads.size()].item_bytes;
        loads.push_back(base_of(place) + static_cast<size_t>(place.view.offset) * item_bytes);
      }
      task.chains_[next_chain++]->run(loads, {{base_of(instruction.to[0])}});
    }

    at::Tensor operand_at(const AtenSplitOp& op, size_t i, const Place& place) const {
      const bool is_own = place.kind == Place::Kind::kOwn;
      return op.operand_on(i, is_own ? op.own_storage(i) : storage_of(place, op.split.tensors[i].item_bytes),
                           place.view);
    }

    void run_part(const AtenSplitOp& op, const Program::Instruction& instruction) {
      if (op.keeps_true_shape) return run_part_in_true_shape(op, instruction);
      Tensors operands;
      for (const Place& place : instruction.from) operands.push_back(operand_at(op, operands.size(), place));
      const Tensors results = op.run(operands);
      for (size_t i = 0; i < instruction.to.size(); ++i) keep(results[i], instruction.to[i]);
    }

    // The whole op runs, on deferred operands of which only this part's rows are real.
    void run_part_in_true_shape(const AtenSplitOp& op, const Program::Instruction& instruction) {
      std::list<AliasedMemory> memory;
      Tensors operands;
      for (const Place& place : instruction.from) {
        const size_t i = operands.size();
        const Split::Tensor& whole = op.split.tensors[i];
        if (!whole.is_deferred) {
          operands.push_back(operand_at(op, i, {place.kind, place.index, whole.view}));
          continue;
        }
        const View part = op.split.part_of(i, instruction.part);
        const int64_t count = whole.view.span().end;
        const AliasedMemory& all = memory.emplace_back(
            pages_of(task.arena_), static_cast<size_t>(count) * whole.item_bytes, Windows{count, {part.span()}});
        const c10::Storage storage = storage_at(all.address(), all.bytes(), op.device);
        copy_bits(storage_of(place, whole.item_bytes), place.view, storage, part, whole.item_bytes);
        operands.push_back(op.operand_on(i, storage, whole.view));
      }
      const at::Tensor result = op.run(operands)[0];
      keep(tensor_on(result.storage(), result.scalar_type(), op.split.part_of(operands.size(), instruction.part)),
           instruction.to[0]);
    }

    // A kernel may lay a part out otherwise than it would the whole.
    void keep(const at::Tensor& result, const Place& place) {
      const View actual = view_of(*result.unsafeGetTensorImpl());
      require(actual.sizes == place.view.sizes, "remat: a part of ", task.name_, " has other sizes than were foreseen");
      bool is_as_foreseen = actual.offset == 0;
      for (size_t dim = 0; dim < actual.sizes.size(); ++dim)
        is_as_foreseen = is_as_foreseen && (actual.sizes[dim] == 1 || actual.strides[dim] == place.view.strides[dim]);
      c10::Storage& buffer = buffers[place.index];
      buffer = is_as_foreseen ? result.storage() : new_storage(bytes_of(place, result.itemsize()), result.device());
      if (!is_as_foreseen) copy_bits(result.storage(), actual, buffer, place.view, result.itemsize());
    }

    const ProgramTask& task;
    const Placement& placement;
    std::vector<c10::Storage> buffers;
    size_t next_chain = 0;
  };

  DeviceArena& arena_;
  std::shared_ptr<const Program> program_;
  const char* name_;
  std::shared_ptr<OpRecord> record_;
  bool* has_begun_;                                   // it holds only until the first run
  std::vector<std::unique_ptr<ChainKernel>> chains_;  // of the fused instructions, in order
};

}  // namespace

// The workspace leaves out what the kernels allocate, and the gaps between buffers. Operands cannot move while the
// program runs, so one that finds no hole starts again in a larger one.
Values DeviceArena::execute_program(Call call, Program program) {
  const char* why_no_lineage = why_no_lineage_now();
  const auto shared = std::make_shared<const Program>(std::move(program));
  size_t spare = engine().room();
  for (const size_t bytes : call.output_bytes) spare -= std::min(spare, block_bytes(bytes));
  for (const Value* input : call.inputs)
    spare -= std::min(spare, input->has_lineage || host_budget() > 0 ? input->bytes : 0);
  for (size_t hole = call.workspace_bytes;; hole = std::min(2 * hole + kAlignment, spare)) {
    bool has_begun = false;
    try {
      Values outputs = engine().execute(
          {.task = std::make_unique<ProgramTask>(*this, shared, call.name, record_of(call), &has_begun),
           .name = call.name,
           .inputs = call.inputs,
           .output_bytes = call.output_bytes,
           .workspace_bytes = hole,
           .cost_ns = call.cost_ns,
           .signature = call.signature,
           .replayable = why_no_lineage == nullptr,
           .allocates = true,
           .is_program = true});
      for (const Value* output : outputs) {
        if (why_no_lineage != nullptr) labels()[*output].name = why_no_lineage;
      }
      return outputs;
    } catch (const OutOfMemory&) {
      if (!has_begun || hole >= spare || engine().failure_was_planted()) throw;
    }
  }
}

void DeviceArena::hand_over(Value* deferred, Value* computed) {
  ManagedStorage* holder = holder_of(*deferred);
  if (holder == nullptr) return engine().release(computed);  // its release is waiting for the lock
  holder->hold(computed);
  holder->follow(address_of(*computed));
}

}  // namespace remat::internal
