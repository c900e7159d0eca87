// Picks a pass's kernel and launches it. A file that includes this compiles the kernels for one kind of GPU.
#pragma once

#include <remat/device/cuda/status.h>
#include <remat/ops/attention/tiled/kernels.h>
#include <remat/ops/kernel/launch.h>

namespace remat::internal::tiled {

template <class Gpu, class T, class Shape>
void launch_pass(const Launch& launch, const Problem& problem) {
  using Kernel = PassKernel<Gpu, T, Shape>;
  const auto* function = reinterpret_cast<const void*>(run_kernel<Kernel>);
  check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, Shape::kSharedBytes),
        "giving attention its shared memory");
  const auto source = [&](const Heads& tensor) { return Gpu::source_of(tensor, problem.batch); };
  const auto query = source(problem.query);
  const auto grad = Shape::kPass == Pass::kForward ? query : source(problem.grad);
  Kernel kernel{{{query, grad, source(problem.key), source(problem.value)}}, problem, {}};
  if (Shape::kByKeys) std::rotate(kernel.sources.items, kernel.sources.items + 2, kernel.sources.items + 4);

  const Heads& written = Shape::kByKeys ? problem.key_grad : problem.query;
  const bool is_in_parts = Shape::kPass == Pass::kQueryGrad && problem.full_bias_grad != nullptr;
  const int items_at_once = is_in_parts ? problem.items_at_once : problem.batch;
  const int heads_at_once = is_in_parts ? problem.heads_at_once : written.heads;
  const auto blocks_of_head = static_cast<int>(ceil_div(written.positions, Shape::kCrews * kTile));
  for (int item = 0; item < problem.batch; item += items_at_once) {
    for (int head = 0; head < written.heads; head += heads_at_once) {
      const int heads_of_item = std::min(heads_at_once, written.heads - head);
      const int heads = std::min(items_at_once, problem.batch - item) * heads_of_item;
      // A few times what the GPU runs at once, so that short blocks fill the gaps that long ones leave.
      constexpr int kTilesOfRun = 768;
      const int runs =
          problem.most_offset == 0 ? std::max(heads * tiles_in(written.positions) / kTilesOfRun, 1) : heads;
      kernel.grid = {item, head, heads_of_item, heads, blocks_of_head, static_cast<int>(ceil_div(heads, runs))};
      launch_kernel(launch, static_cast<unsigned>(heads * blocks_of_head), Kernel::kThreads, kernel,
                    Shape::kSharedBytes);
    }
  }
}

// `kTune` gives the Tuning for a pass and a width.
template <class Gpu, auto kTune>
void launch_tuned(const Launch& launch, const Problem& problem, Pass pass) {
  const auto of_pass = [&]<Pass kPass>() {
    const auto of_width = [&]<int kWidth>() {
      using Shape = BlockShape<kPass, kWidth, kTune(kPass, kWidth)>;
      problem.dtype == kBFloat16 ? launch_pass<Gpu, BFloat16, Shape>(launch, problem)
                                 : launch_pass<Gpu, Float16, Shape>(launch, problem);
    };
    std::max(problem.key.width, problem.value.width) <= kTile ? of_width.template operator()<kTile>()
                                                              : of_width.template operator()<kWidestHead>();
  };
  if (pass == Pass::kForward) of_pass.template operator()<Pass::kForward>();
  if (pass == Pass::kQueryGrad) of_pass.template operator()<Pass::kQueryGrad>();
  if (pass == Pass::kKeyGrad) of_pass.template operator()<Pass::kKeyGrad>();
}

}  // namespace remat::internal::tiled
