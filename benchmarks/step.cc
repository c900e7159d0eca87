// Times a ResNet's training step (forward, backward and SGD) on one synthetic batch, and prints the result as JSON.
#include <remat/remat.h>

#include <nlohmann/json.hpp>

#include <algorithm>
#include <chrono>
#include <iostream>

#include "command_line.h"
#include "models/resnet.h"
#include "training/image_data.h"

ABSL_FLAG(std::string, model, "resnet50", "as for train_resnet");
ABSL_FLAG(std::string, device, "cuda+remat", "as for train_resnet");
ABSL_FLAG(std::string, budget, "", "as for train_resnet");
ABSL_FLAG(std::string, policy, "auto", "as for train_resnet");
ABSL_FLAG(int64_t, batch, 256, "images in a step");
ABSL_FLAG(std::string, dtype, "bf16", "bf16, fp32 or tf32");
ABSL_FLAG(int, warmup, 9, "steps before the timing");
ABSL_FLAG(int, steps, 6, "steps in each of three timed runs, whose median is reported");
ABSL_FLAG(bool, tune, true, "choose convolution engines by timing them");
ABSL_FLAG(std::string, trace, "", "record one more step in this file");

namespace {

using absl::GetFlag;
using Clock = std::chrono::steady_clock;

double milliseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

int benchmark(const std::vector<std::string>& /*arguments*/) {
  const remat::Device device = GetFlag(FLAGS_device);
  if (!GetFlag(FLAGS_budget).empty()) remat::set_budget(device, remat::parse_bytes(GetFlag(FLAGS_budget)));
  remat::set_policy(device, GetFlag(FLAGS_policy));
  const bool bf16 = GetFlag(FLAGS_dtype) == "bf16";
  remat::set_allow_tf32(GetFlag(FLAGS_dtype) == "tf32");
  remat::set_conv_tuning(GetFlag(FLAGS_tune));

  const examples::ResNetConfig config = examples::resnet_config(GetFlag(FLAGS_model));
  const int64_t side = config.small_images ? 32 : 224;
  const examples::Batch batch = examples::synthetic_batch({GetFlag(FLAGS_batch), 3, side, side}, config.classes)
                                    .to(device, bf16 ? remat::kBFloat16 : remat::kFloat32);
  examples::ResNet model(config);
  model.to(device);
  remat::optim::SGD sgd(model.parameters(), {.lr = 0.01, .momentum = 0.9});

  const auto time_steps = [&](int steps) {
    const Clock::time_point start = Clock::now();
    for (int step = 0; step < steps; ++step) {
      const remat::AutocastGuard autocast(bf16);
      remat::cross_entropy(model.forward(batch.images), batch.labels).backward();
      sgd.step();
      sgd.zero_grad();
    }
    remat::synchronize(device);
    return milliseconds_since(start) / steps;
  };
  const double first_step_ms = time_steps(1);
  for (int step = 0; step < GetFlag(FLAGS_warmup); ++step) {
    time_steps(1);
    remat::wait_for_plan(device);
  }
  remat::reset_stats(device);
  std::array<double, 3> runs{};
  for (double& run : runs) run = time_steps(GetFlag(FLAGS_steps));
  std::sort(runs.begin(), runs.end());

  const nlohmann::ordered_json result{{"step_ms", runs[1]},
                                      {"first_step_ms", first_step_ms},
                                      {"timed_steps", runs.size() * static_cast<size_t>(GetFlag(FLAGS_steps))},
                                      {"stats", nlohmann::ordered_json::parse(remat::stats(device).to_json())}};
  std::cout << result.dump() << '\n';
  if (!GetFlag(FLAGS_trace).empty()) {
    remat::start_trace(device);
    time_steps(1);
    remat::stop_trace(device, GetFlag(FLAGS_trace), GetFlag(FLAGS_model));
  }
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  return examples::run_program(argc, argv, {"bench_step [flags]: times a training step.", __FILE__}, benchmark);
}
