#pragma once

#include <remat/runtime/planning/step.h>

#include <vector>

namespace remat::internal {

// The stay of one of the step's own values on the host, by stages; see offloads.h. It takes no room from `away_from`
// until `back_at`, when its fetch starts, and it cannot be read before `read_at`.
struct Offload {
  uint32_t value;
  uint32_t away_from;
  uint32_t back_at;
  uint32_t read_at;
};

// A run of `op` just before that stage's own. A stage runs its recomputations in the order of the ops.
struct Recomputation {
  uint32_t stage;
  uint32_t op;

  friend auto operator<=>(const Recomputation&, const Recomputation&) = default;  // NOLINT(modernize-use-nullptr)
};

// A step as the search sees it: one op for each stage, and only the values that are worth planning for. The small
// ones are never dropped, and share a reserve beside the weights.
struct Dataflow {
  struct Op {
    std::vector<uint32_t> inputs;  // each once
    std::vector<uint32_t> outputs;
    int64_t workspace_bytes = 0;
    uint32_t overwritten = Step::kNever;  // the value that outputs[0] replaces
    double cost_ns = 0;
    bool recomputable = false;
    // The last stage before an output loses its lineage, as a saved activation does when backward writes over it.
    uint32_t deadline = Step::kNever;
    // The stages at which one of its operands is on a offload.
    uint32_t closed_from = Step::kNever;
    uint32_t closed_until = 0;
    std::vector<uint32_t> weights{};  // that it reads, if they are streamed
    const Step::Event* event = nullptr;

    bool can_run_again_at(uint32_t stage) const {
      return recomputable && stage <= deadline && (stage < closed_from || stage >= closed_until);
    }
  };

  struct Value {
    int64_t bytes = 0;  // 0 if it is small
    uint32_t producer = 0;
    uint32_t needed_at = Step::kNever;  // a stage at which it must be resident, though the op does not read it
    uint32_t lost_lineage_at = Step::kNever;
  };

  struct Weight {
    double fetch_ns;
    std::vector<int64_t> uses{};  // as values of `streamed_before`
  };

  // The step must outlive it.
  Dataflow(const Step& step, size_t room);
  // The search then counts on these, and chooses the recomputations around them.
  void take_offloads(std::vector<Offload> chosen);

  // A recomputation fetches its weights once more, unless the step itself uses them at about that time.
  double cost_ns(Recomputation run) const;

  Step::Pressure pressure;
  std::vector<Op> ops;
  std::vector<Value> values;  // numbered as in the step
  std::vector<Offload> offloads;
  size_t reserve_bytes = 0;
  std::vector<Weight> weights;
  std::vector<int64_t> streamed_before;  // by stage: the bytes of all uses of weights until then
  int64_t reach_bytes = 0;               // a weight stays on the device while so many bytes of others pass

 private:
  void add_weights(const Step& step);
};

}  // namespace remat::internal
