// Chooses a convolution's tasks, and shares them among threads. The workspace holds the rearranged weight, if there is
// one, and then a slot for each thread: its scratch, and its part of a weight gradient.
#include <remat/allocator/arena.h>
#include <remat/ops/convolution/cpu/tasks.h>
#include <remat/ops/problem_cache.h>

#include <algorithm>
#include <atomic>
#include <thread>

namespace remat::internal {
namespace {

struct WorkspaceLayout {
  WorkspaceLayout(const ConvTasks& tasks, ConvPass pass)
      : needs(tasks.needs()),
        has_partials(pass == ConvPass::kWeightGradient && needs.tasks > 1),
        weight_bytes(bytes_of(needs.rearranges_weight ? needs.weight_floats : 0)),
        slot_bytes(bytes_of(std::max<int64_t>(needs.scratch_floats + (has_partials ? needs.weight_floats : 0), 1))) {}

  static size_t bytes_of(int64_t floats) { return align_up(static_cast<size_t>(floats) * sizeof(float)); }
  size_t least_bytes() const { return weight_bytes + slot_bytes; }

  ConvTasks::Needs needs;
  bool has_partials;
  size_t weight_bytes;
  size_t slot_bytes;
};

// The budget has no say, since the two kinds round differently. So oneDNN's may not ask for much more memory.
std::unique_ptr<ConvTasks> choose_tasks(const Convolution& conv) {
  std::unique_ptr<ConvTasks> general = gemm_tasks(conv);
  std::unique_ptr<ConvTasks> faster;
  if constexpr (REMAT_WITH_ONEDNN) faster = onednn_tasks(conv);
  const int64_t activations =
      conv.batch * (conv.input.volume() * conv.in_channels + conv.output.volume() * conv.out_channels);
  const size_t limit =
      std::max(WorkspaceLayout(*general, conv.pass).least_bytes(), WorkspaceLayout::bytes_of(activations / 4));
  return std::move(faster && WorkspaceLayout(*faster, conv.pass).least_bytes() <= limit ? faster : general);
}

std::shared_ptr<ConvTasks> tasks_of(const Convolution& conv) {
  static auto* const chosen = new ProblemCache<ConvTasks>;
  const std::vector<int64_t> key = conv.key();
  const std::shared_ptr<ConvTasks> known = chosen->find(key);
  return known ? known : chosen->insert(key, choose_tasks(conv));
}

}  // namespace

Preparation prepare_cpu_convolution(const Problem& problem, const Convolution& conv) {
  static const size_t threads = std::max(1U, std::thread::hardware_concurrency());
  const std::shared_ptr<ConvTasks> tasks = tasks_of(conv);
  const WorkspaceLayout layout(*tasks, conv.pass);
  const size_t affordable =
      (std::max(problem.optional_workspace_bytes(), layout.least_bytes()) - layout.weight_bytes) / layout.slot_bytes;
  const size_t slots = std::min({threads, static_cast<size_t>(layout.needs.tasks), affordable});
  return {layout.weight_bytes + slots * layout.slot_bytes, tasks};
}

void run_cpu_convolution(const Launch& launch, const Convolution& conv) {
  const auto& tasks = *static_cast<const ConvTasks*>(launch.preparation.settled.get());
  const WorkspaceLayout layout(tasks, conv.pass);
  const ConvTasks::Needs& needs = layout.needs;
  const auto floats_at = [](std::byte* bytes) { return reinterpret_cast<float*>(bytes); };
  const auto slots =
      static_cast<int64_t>((launch.preparation.workspace_bytes - layout.weight_bytes) / layout.slot_bytes);
  const auto scratch = [&](int64_t slot) {
    return floats_at(launch.workspace + layout.weight_bytes + static_cast<size_t>(slot) * layout.slot_bytes);
  };
  const ConvPointers tensors = conv_pointers(launch, conv.pass);
  float* const weight = floats_at(needs.rearranges_weight ? launch.workspace : tensors.weight);
  const bool writes_weight = conv.pass == ConvPass::kWeightGradient;

  if (needs.rearranges_weight && !writes_weight) tasks.rearrange_weight(floats_at(tensors.weight), weight, scratch(0));
  if (layout.has_partials) std::fill_n(weight, needs.weight_floats, 0.F);
  std::atomic<int64_t> next_to_run = 0;
  std::atomic<int64_t> next_to_add = 0;
#pragma omp parallel for if (slots > 1)
  for (int64_t slot = 0; slot < slots; ++slot) {
    float* const partial = scratch(slot) + needs.scratch_floats;
    const ConvData data{floats_at(tensors.input), layout.has_partials ? partial : weight, floats_at(tensors.output)};
    for (int64_t task = next_to_run++; task < needs.tasks; task = next_to_run++) {
      tasks.run(task, data, scratch(slot));
      if (!layout.has_partials) continue;
      // They are added in order. Every earlier task is running or done, so the wait is short.
      while (next_to_add != task) std::this_thread::yield();
      std::transform(weight, weight + needs.weight_floats, partial, weight, std::plus<>());
      ++next_to_add;
    }
  }
  if (needs.rearranges_weight && writes_weight) tasks.rearrange_weight(weight, floats_at(tensors.weight), scratch(0));
}

}  // namespace remat::internal
