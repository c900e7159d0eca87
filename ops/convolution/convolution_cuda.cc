// Chooses one cuDNN engine for each problem. Different engines give different bits, so the choice is shared by all the
// devices of a card, and follows from the problem alone unless the budget forces another.
#include <remat/device/bytes.h>
#include <remat/device/cuda/cuda_backend.h>
#include <remat/ops/convolution/cudnn_graph.h>
#include <remat/ops/plan_cache.h>
#include <remat/runtime/context.h>

#include <algorithm>
#include <limits>

namespace remat::internal {
namespace {

constexpr size_t kTunedEngines = 12;

struct Candidate {
  int64_t engine;
  size_t workspace_bytes;
};

class ConvPlan {
 public:
  ConvPlan(const Problem& problem, const Convolution& conv, const ConvSettings& settings)
      : graph_(as_cuda(problem.context.backend()).cudnn(), conv, problem.outputs[0].dtype) {
    const size_t operand_bytes = problem.inputs[0].bytes() + problem.inputs[1].bytes() + problem.outputs[0].bytes();
    const size_t limit = settings.workspace_limit.value_or(2 * operand_bytes);
    const size_t spare = problem.spare_bytes();
    std::optional<Candidate> smallest;
    std::optional<Candidate> ruled_out;
    for (int64_t engine = 0; engine < graph_.engine_count(); ++engine) {
      const std::optional<size_t> bytes = graph_.build(engine);
      if (!bytes) continue;
      const Candidate candidate{engine, *bytes};
      if (!smallest || *bytes < smallest->workspace_bytes) smallest = candidate;
      if (*bytes <= std::min(limit, spare)) candidates_.push_back(candidate);
      if (*bytes <= limit && *bytes > spare && !ruled_out) ruled_out = candidate;
      if (candidates_.size() == (settings.tuning ? kTunedEngines : 1)) break;
    }
    const std::string what = concat(conv.name(), " of ", conv.input_sizes(), " by ", conv.weight_sizes());
    require(smallest.has_value(), "cuDNN has no deterministic engine for ", what, " in ", problem.outputs[0].dtype);
    if (candidates_.empty()) candidates_.push_back(*smallest);
    if (ruled_out && workspace_bytes() <= spare) {
      problem.context.add_note(concat(what, " wanted a workspace of ", format_bytes(ruled_out->workspace_bytes),
                                      ", but the budget spared ", format_bytes(spare),
                                      "; a run with more memory may round differently"));
    }
  }

  // Until the first run has chosen, enough for any candidate.
  size_t workspace_bytes() const {
    const std::lock_guard lock(mutex_);
    size_t bytes = 0;
    for (const Candidate& candidate : candidates_) bytes = std::max(bytes, candidate.workspace_bytes);
    return bytes;
  }

  bool has_run() const {
    const std::lock_guard lock(mutex_);
    return has_run_;
  }

  // Tuning times the candidates on the first run's own operands, so it needs no memory beyond the workspace.
  void run(CudaBackend& backend, const ConvPointers& pointers, std::byte* workspace) const {
    const std::lock_guard lock(mutex_);
    if (candidates_.size() > 1) candidates_ = {fastest(backend, pointers, workspace)};
    has_run_ = true;
    graph_.execute(backend.cudnn(), candidates_[0].engine, pointers, workspace);
  }

 private:
  Candidate fastest(CudaBackend& backend, const ConvPointers& pointers, std::byte* workspace) const {
    constexpr int kTimedRuns = 3;
    const Event start = make_event(cudaEventDefault);
    const Event stop = make_event(cudaEventDefault);
    Candidate best = candidates_[0];
    float best_ms = std::numeric_limits<float>::infinity();
    for (const Candidate& candidate : candidates_) {
      for (int run = 0; run <= kTimedRuns; ++run) {
        if (run == 1) check(cudaEventRecord(start.get(), backend.stream()), "cudaEventRecord");
        graph_.execute(backend.cudnn(), candidate.engine, pointers, workspace);
      }
      float ms = 0;
      check(cudaEventRecord(stop.get(), backend.stream()), "cudaEventRecord");
      check(cudaEventSynchronize(stop.get()), "timing a convolution");
      check(cudaEventElapsedTime(&ms, start.get(), stop.get()), "cudaEventElapsedTime");
      if (ms < best_ms) std::tie(best, best_ms) = std::pair(candidate, ms);
    }
    return best;
  }

  CudnnConvolution graph_;
  mutable std::mutex mutex_;
  mutable std::vector<Candidate> candidates_;
  mutable bool has_run_ = false;
};

}  // namespace

Preparation prepare_cuda_convolution(const Problem& problem, const Convolution& conv) {
  static auto* const cache = new PlanCache<ConvPlan>;
  const ConvSettings settings = conv_settings();
  PlanCache<ConvPlan>::Key key = conv.key();
  key.insert(key.end(), {problem.context.device().index(), static_cast<int64_t>(problem.outputs[0].dtype),
                         settings.tuning ? 1 : 0, static_cast<int64_t>(settings.workspace_limit.value_or(SIZE_MAX))});
  // A plan that has never run was made for a call that failed, perhaps under another budget.
  const std::shared_ptr<ConvPlan> plan = cache->get(key, [&](const std::shared_ptr<ConvPlan>& cached) {
    return cached && cached->has_run() ? cached : std::make_shared<ConvPlan>(problem, conv, settings);
  });
  return {plan->workspace_bytes(), plan};
}

void run_cuda_convolution(const Launch& launch, const Convolution& conv) {
  static_cast<const ConvPlan*>(launch.preparation.plan.get())
      ->run(as_cuda(launch.backend), conv_pointers(launch, conv.pass), launch.workspace);
}

}  // namespace remat::internal
