// Runs a program of parts with the runtime's own kernels. Its buffers have fixed places in its workspace.
#include <remat/runtime/tensor/fusion.h>
#include <remat/runtime/tensor/op_task.h>
#include <remat/runtime/tensor/parts/split_op.h>

#include <map>

namespace remat::internal {
namespace {

using Instruction = Program::Instruction;
using Place = Program::Place;

// Gives each request the lowest place that is free.
class FirstFit {
 public:
  size_t take(size_t bytes) {
    size_t offset = 0;
    for (const auto& [begin, size] : taken_) {
      if (begin - offset >= bytes) break;
      offset = begin + size;
    }
    taken_[offset] = bytes;
    end_ = std::max(end_, offset + bytes);
    return offset;
  }
  void give_back(size_t offset) { taken_.erase(offset); }
  size_t end() const { return end_; }

 private:
  std::map<size_t, size_t> taken_;
  size_t end_ = 0;
};

class ProgramTask final : public ShapedTask {
 public:
  ProgramTask(Context& context, Program program, const char* name, std::shared_ptr<OpRecord> record)
      : context_(context),
        program_(std::move(program)),
        name_(name),
        record_(std::move(record)),
        offsets_(program_.buffer_bytes.size()) {
    FirstFit places;
    for (const Instruction& instruction : program_.instructions) {
      const bool is_run = instruction.kind == Instruction::Kind::kRun;
      for (const Place& place : instruction.to) {
        if ((is_run || instruction.kind == Instruction::Kind::kAllocate) && place.kind == Place::Kind::kBuffer)
          offsets_[place.index] = places.take(program_.buffer_bytes[place.index]);
      }
      if (is_run) {
        Run& run = runs_.emplace_back(Run{prepare(instruction), 0});
        if (run.preparation.workspace_bytes > 0)
          places.give_back(run.workspace = places.take(align_up(run.preparation.workspace_bytes)));
      }
      if (instruction.kind == Instruction::Kind::kFused) fused_.push_back(fuse(instruction));
      for (const size_t buffer : instruction.frees) places.give_back(offsets_[buffer]);
    }
    workspace_bytes_ = places.end();
  }

  size_t workspace_bytes() const { return workspace_bytes_; }

  void run(const Placement& placement) override {
    context_.backend().perform([&] {
      run_marked(context_, name_, origin_, placement.first_run, [&] {
        const Timer timer(context_, *record_, placement.first_run);
        timer.start();
        auto run = runs_.begin();
        auto fused = fused_.begin();
        for (const Instruction& instruction : program_.instructions) {
          if (instruction.kind == Instruction::Kind::kFused) {
            perform_fused(instruction, *fused++, placement);
          } else {
            perform(instruction, instruction.kind == Instruction::Kind::kRun ? &*run++ : nullptr, placement);
          }
        }
        timer.stop();
        if (context_.device().is_cpu()) context_.backend().raise_fault();
      });
    });
  }

  std::string output_shape(size_t index) const override {
    return shape_text(static_cast<const NativeSplitOp&>(*program_.root).outputs[program_.results[index]]);
  }

 private:
  struct Run {
    Preparation preparation;
    size_t workspace;
  };

  struct Fused {
    OpPtr op;
    Preparation preparation;
    std::vector<Spec> specs;  // of the loads, then of the output
  };

  Fused fuse(const Instruction& instruction) const {
    const Chain chain = chain_of(instruction);
    const auto& steps = chain.passes[0].steps;
    Fused fused{static_cast<const FusibleOp&>(*steps.back().op).fuse(chain, context_), {}, {}};
    for (const Chain::Step& step : steps) {
      if (step.op == nullptr) fused.specs.push_back(step.spec);
    }
    fused.preparation = fused.op->prepare({fused.specs, chain.outputs, context_, context_.device().is_cuda(), 0});
    fused.specs.push_back(chain.outputs[0]);
    return fused;
  }

  std::byte* base_of(const Place& place, const Placement& placement) const {
    return context_.address(place.kind == Place::Kind::kBuffer  ? placement.workspace + offsets_[place.index]
                            : place.kind == Place::Kind::kInput ? placement.inputs[place.index]
                                                                : placement.outputs[place.index]);
  }

  void perform_fused(const Instruction& instruction, const Fused& fused, const Placement& placement) {
    absl::InlinedVector<Operand, 8> loads;
    for (const Place& place : instruction.from) {
      const Spec& spec = fused.specs[loads.size()];
      loads.push_back({&spec, base_of(place, placement) + static_cast<size_t>(spec.offset) * element_size(spec.dtype)});
    }
    const Operand output{&fused.specs.back(), base_of(instruction.to[0], placement)};
    fused.op->run(
        {loads, {&output, 1}, {}, nullptr, fused.preparation, context_.backend(), context_.device().is_cuda()});
    context_.backend().end_op(move_cost_ns(output->bytes()));
  }

  static Preparation prepare(const Instruction& instruction) {
    const auto& op = static_cast<const NativeSplitOp&>(*instruction.op);
    std::vector<View> views;
    for (const std::vector<Place>* places : {&instruction.from, &instruction.to}) {
      for (const Place& place : *places) views.push_back(place.view);
    }
    return op.prepare(views, op.whole ? &*op.whole : nullptr);
  }

  void perform(const Instruction& instruction, const Run* run, const Placement& placement) {
    if (instruction.kind == Instruction::Kind::kAllocate) return;
    absl::InlinedVector<NativeSplitOp::Bound, 6> tensors;
    for (const std::vector<Place>* places : {&instruction.from, &instruction.to}) {
      for (const Place& place : *places) tensors.push_back({base_of(place, placement), place.view});
    }
    if (run == nullptr)
      return copy_bits(context_, tensors.size() > 1 ? tensors.data() : nullptr, tensors.back(), instruction.item_bytes);
    const auto& op = static_cast<const NativeSplitOp&>(*instruction.op);
    op.launch(tensors, run->preparation, context_.address(placement.workspace + run->workspace));
    context_.backend().end_op(op.cost_ns / static_cast<double>(op.split.part_count()));
  }

  Context& context_;
  Program program_;
  const char* name_;
  std::shared_ptr<OpRecord> record_;
  Origin origin_ = current_origin();
  std::vector<size_t> offsets_;  // by buffer
  std::vector<Run> runs_;
  std::vector<Fused> fused_;
  size_t workspace_bytes_ = 0;
};

}  // namespace

Values Context::execute_program(Call call, Program program) {
  auto task = std::make_unique<ProgramTask>(*this, std::move(program), call.name, record_of(call));
  call.workspace_bytes = task->workspace_bytes();
  call.task = std::move(task);
  return submit(std::move(call), current_origin().pass);
}

void Context::hand_over(Value* deferred, Value* computed) {
  const auto& holder = static_cast<const Storage&>(*labels()[*deferred].holder);
  const_cast<Storage&>(holder).hold(computed);  // NOLINT(cppcoreguidelines-pro-type-const-cast): labels only read
  engine().release(deferred);
}

}  // namespace remat::internal
