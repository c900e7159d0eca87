// Chooses one algorithm for each problem. Different algorithms give different bits, so the choice is shared by all the
// devices of a card, by the ranks of a job, and through the tuning file by later runs.
#include <remat/base/check.h>
#include <remat/device/cuda/cuda_backend.h>
#include <remat/device/cuda/stopwatch.h>
#include <remat/ops/convolution/algorithm_list.h>
#include <remat/ops/convolution/tuning_file.h>
#include <remat/ops/problem_cache.h>
#include <remat/runtime/tensor/context.h>

#include <algorithm>
#include <cmath>

namespace remat::internal {
namespace {

constexpr size_t kTimedCudnnAlgorithms = 8;

LibraryCall::Pointers pointers_of(const Launch& launch, ConvPass pass) {
  const size_t a = pass == ConvPass::kForward ? 0 : 1;
  return {launch.inputs[a].data, launch.inputs[1 - a].data, launch.outputs[0].data,
          launch.preparation.workspace_bytes > 0 ? launch.workspace : nullptr, launch.inputs[2].data};
}

// Calls `use` with the process's tuning file, which is locked meanwhile.
template <class Use>
auto with_tuning_file(const std::string& path, Use use) {
  static std::mutex mutex;
  static auto* const file = new std::optional<TuningFile>;
  const std::lock_guard lock(mutex);
  if (!*file || (*file)->path() != path) {
    file->emplace(path, warn);
  }
  return use(**file);
}

struct ChosenAlgorithm {
  Algorithm algorithm;
  std::optional<std::string> note;  // if it is not the fastest; every device that uses it says so
};

// One problem's way to its algorithm: from the tuning file, or by timing, or with tuning off as first suggested.
class Tuner {
 public:
  Tuner(const Convolution& conv, const ConvSettings& settings) : conv_(conv), settings_(settings) {}

  // Returns the workspace that finish() needs.
  size_t begin(const Problem& problem) {
    CudaBackend& backend = as_cuda(problem.context.backend());
    const DType dtype = problem.outputs[0].dtype;
    // What is tried follows from the problem, so that a choice made with memory to spare suits a budget too.
    const size_t operand_bytes = problem.inputs[0].bytes() + problem.inputs[1].bytes() + problem.outputs[0].bytes();
    largest_ = std::max(2 * operand_bytes, settings_.workspace_limit.value_or(0));
    spare_ = problem.spare_bytes();
    // A workspace that took all that is spare would evict everything, gradients too. But with tuning off no stored
    // choice makes other runs agree with this one, so it takes the usual algorithm wherever that fits at all.
    limit_ = std::min(settings_.workspace_limit.value_or(std::min(largest_, settings_.tuning ? spare_ / 4 : spare_)),
                      spare_);
    what_ = concat(conv_.describe(), " in ", conv_.tf32 && dtype == kFloat32 ? "tf32" : concat(dtype));
    key_ = {backend.name(), concat("cuDNN ", cudnnGetVersion(), " and cuBLASLt ", cublasLtGetVersion()),
            settings_.workspace_limit ? concat(what_, ", workspace limit ", *settings_.workspace_limit) : what_};
    list_.emplace(backend, conv_, dtype, 2 * operand_bytes);

    if (settings_.tuning) {
      const std::optional<AlgorithmSearch> stored =
          with_tuning_file(file_path_, [&](TuningFile& f) { return f.find(key_); });
      if (stored && adopt(*stored)) return algorithm_->workspace_bytes;
      if (stored) with_tuning_file(file_path_, [&](TuningFile& file) { file.reject(key_); });
    }
    gather_candidates();
    size_t scratch = search_.algorithms[choose_algorithm(search_.algorithms, limit_)].workspace_bytes;
    for (const Algorithm& candidate : candidates_) {
      if (is_timed(candidate)) scratch = std::max(scratch, candidate.workspace_bytes);
    }
    return scratch;
  }

  void finish(const Launch& launch) {
    if (!algorithm_) {
      time_candidates(as_cuda(launch.backend), pointers_of(launch, conv_.pass));
      search_.chosen = choose_algorithm(search_.algorithms, limit_);
      algorithm_ = candidates_[search_.chosen];
      if (settings_.tuning) {
        const AlgorithmSearch stored =
            with_tuning_file(file_path_, [&](TuningFile& f) { return f.store(key_, search_); });
        if (stored != search_) adopt(stored);
      }
    }
    // What this process took for want of room is nothing for others to follow, or to keep.
    if (departs_from_file_) return;
    const std::optional<AlgorithmSearch> agreed = agreed_search(key_, search_);
    if (!agreed || *agreed == search_) return;
    if (!adopt(*agreed)) departs_from_file_ = true;
    // So the next run gives the same bits, whichever rank comes first then.
    if (settings_.tuning) with_tuning_file(file_path_, [&](TuningFile& file) { file.replace(key_, *agreed); });
  }

  ChosenAlgorithm choice() const {
    const std::optional<std::string> loss = describe_lost_speed(search_);
    if (!loss && !departs_from_file_) return {*algorithm_, std::nullopt};
    std::string note = concat(what_, " ", loss.value_or("has too little workspace for its usual engine"));
    if (departs_from_file_ || (!settings_.tuning && !settings_.workspace_limit && limit_ < largest_)) {
      note += "; a run with more memory may round differently";
      warn(note);
    }
    return {*algorithm_, std::move(note)};
  }

 private:
  // The stored choice stands whatever the limit is now, unless it cannot fit at all: it decides the bits.
  bool adopt(AlgorithmSearch stored) {
    const bool fits = stored.choice().workspace_bytes <= spare_;
    if (!fits) stored.chosen = choose_algorithm(stored.algorithms, limit_);
    const std::optional<Algorithm> algorithm = list_->build(stored.choice().index);
    if (!algorithm || algorithm->name != stored.choice().name) return false;
    search_ = std::move(stored);
    algorithm_ = algorithm;
    departs_from_file_ = !fits;
    return true;
  }

  // The list goes on until it has a lean algorithm, for a later run that has less to spare.
  void gather_candidates() {
    size_t from_cudnn = 0;
    size_t smallest = SIZE_MAX;
    for (int64_t index = 0; index < AlgorithmList::kGemmAlgorithms || index < list_->count(); ++index) {
      const bool enough = !settings_.tuning || from_cudnn >= kTimedCudnnAlgorithms;
      if (enough && smallest <= std::min(limit_, settings_.tuning ? largest_ / 16 : limit_)) break;
      const std::optional<Algorithm> algorithm = list_->build(index);
      const auto is_same = [&](const Algorithm& other) { return other.name == algorithm->name; };
      if (!algorithm || std::any_of(candidates_.begin(), candidates_.end(), is_same)) continue;
      const bool is_wanted = !enough && algorithm->workspace_bytes <= largest_;
      if (!is_wanted && algorithm->workspace_bytes >= smallest) continue;
      from_cudnn += index >= AlgorithmList::kGemmAlgorithms ? 1 : 0;
      smallest = std::min(smallest, algorithm->workspace_bytes);
      if (!candidates_.empty() && candidates_.back().workspace_bytes > largest_) {
        candidates_.pop_back();  // it only stood in, in case none was smaller
        search_.algorithms.pop_back();
      }
      candidates_.push_back(*algorithm);
      search_.algorithms.push_back({index, algorithm->name, algorithm->workspace_bytes, std::nullopt});
    }
    require(!candidates_.empty(), "cuDNN has no deterministic engine for ", what_);
  }

  // Algorithms above the limit are timed too where they fit with ease, to tell what the limit costs.
  bool is_timed(const Algorithm& candidate) const {
    return settings_.tuning && candidate.workspace_bytes <= std::max(limit_, spare_ / 2);
  }

  void time_candidates(CudaBackend& backend, const LibraryCall::Pointers& pointers) {
    double best_ns = INFINITY;
    for (size_t i = 0; i < candidates_.size(); ++i) {
      if (!is_timed(candidates_[i])) continue;
      const auto run = [&] { candidates_[i].call->run(backend, pointers); };
      run();  // loads its kernels
      double ns = time_launches_ns(backend.stream(), 1, run);
      if (ns < 1.5 * best_ns + 5000) ns = time_launches_ns(backend.stream(), 4, run);
      search_.algorithms[i].ns = std::round(ns);
      best_ns = std::min(best_ns, ns);
    }
  }

  const Convolution conv_;
  const ConvSettings settings_;
  const std::string file_path_ = get_plan_cache();
  std::string what_;
  TuningKey key_;
  size_t largest_ = 0;
  size_t spare_ = 0;
  size_t limit_ = 0;
  std::optional<AlgorithmList> list_;
  std::vector<Algorithm> candidates_;
  AlgorithmSearch search_;
  std::optional<Algorithm> algorithm_;
  bool departs_from_file_ = false;
};

// Gives a Tuner the convolution's own operands, and an output and scratch memory from the arena. Its result is
// dropped at once, so nothing of that is kept, not even in a recipe.
class ConvSearch final : public Op {
 public:
  ConvSearch(const Convolution& conv, Tuner& tuner) : conv_(conv), tuner_(tuner) {}
  const char* name() const override { return "conv_search"; }
  Specs outputs(std::span<const Spec> inputs) const override { return {conv_.result_spec(inputs[0].dtype)}; }
  Preparation prepare(const Problem& problem) const override { return {tuner_.begin(problem)}; }
  void run(const Launch& launch) const override { tuner_.finish(launch); }
  bool is_deterministic() const override { return false; }

 private:
  Convolution conv_;
  Tuner& tuner_;
};

}  // namespace

Preparation choose_cuda_convolution(const Convolution& conv, TensorList inputs) {
  static auto* const cache = new ProblemCache<const ChosenAlgorithm>;
  if (inputs[0].dtype() == kBFloat16) card_at(inputs[0].device().index()).require_bf16("convolution");
  const ConvSettings settings = conv_settings();
  std::vector<int64_t> key = conv.key();
  key.insert(key.end(), {inputs[0].device().index(), static_cast<int64_t>(inputs[0].dtype()), settings.tuning ? 1 : 0,
                         static_cast<int64_t>(settings.workspace_limit.value_or(SIZE_MAX))});
  std::shared_ptr<const ChosenAlgorithm> chosen = cache->find(key);
  if (!chosen) {
    Tuner tuner(conv, settings);
    execute(std::make_shared<ConvSearch>(conv, tuner), inputs);
    chosen = cache->insert(key, std::make_shared<ChosenAlgorithm>(tuner.choice()));
  }
  if (chosen->note) note_slower_path(inputs[0], *chosen->note);
  return {chosen->algorithm.workspace_bytes, chosen->algorithm.call};
}

void run_cuda_convolution(const Launch& launch, const Convolution& conv) {
  as_cuda(launch.backend)
      .held()
      .add(std::static_pointer_cast<const LibraryCall>(launch.preparation.settled), pointers_of(launch, conv.pass));
}

}  // namespace remat::internal
