#include "training/options.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>

#include <iostream>
#include <limits>

#include "flag_values.h"

ABSL_FLAG(std::string, device, "",
          "cpu, cuda, cpu+remat or cuda+remat, with an optional :index (default: cuda+remat if there is a GPU, else "
          "cpu+remat). Under mpirun, a GPU with no index is the rank's own");
ABSL_FLAG(std::string, budget, "",
          "the most memory to use, as in 2GiB, 2 GB, 1.5g, 512M or plain bytes; or a share of the peak that a step "
          "would have with no budget, as in 40%");
ABSL_FLAG(std::string, host_budget, "",
          "the most of the host's memory in which tensors may wait, weights and optimizer state too (default: none)");
ABSL_FLAG(std::string, policy, "auto", "what to evict: auto, dtr, lru or size");
ABSL_FLAG(std::string, batch, "",
          "samples in a step on each rank, or \"max\" for the most that fit the budget or the device");
ABSL_FLAG(bool, shard_optimizer, false, "under mpirun, divide the optimizer's state among the ranks");
ABSL_FLAG(bool, dry_run, false,
          "train nothing, and need no GPU: predict a step's peak, the smallest budget and the slowdown at each");
ABSL_FLAG(std::optional<int64_t>, steps, std::nullopt, "train up to this many steps");
ABSL_FLAG(std::optional<int64_t>, epochs, std::nullopt, "train up to this many epochs, then test (default: 1)");
ABSL_FLAG(std::optional<double>, time_limit, std::nullopt, "end the training after this many seconds");
ABSL_FLAG(std::string, dtype, "", "bf16, fp16, fp32 or tf32 (default: bf16 on a GPU that has it, else fp32)");
ABSL_FLAG(std::optional<double>, lr, std::nullopt, "the learning rate at its peak, after which it decays");
ABSL_FLAG(uint64_t, seed, 0, "seeds the weights and the order of the data");
ABSL_FLAG(std::string, weights, "", "start from this safetensors file, index of shards, or folder with either");
ABSL_FLAG(std::string, save, "", "write the trained weights to this safetensors file; for train_llama, to this folder");
ABSL_FLAG(std::string, checkpoint, "", "resume from this file if it exists; save to it now and then, and at the end");
ABSL_FLAG(double, checkpoint_every, 60, "seconds between checkpoints");
ABSL_FLAG(std::string, stats, "", "write the memory statistics to this JSON file");
ABSL_FLAG(std::string, trace, "", "record the last step in this file, for remat-replay");
ABSL_FLAG(std::string, report, "", "write an HTML page that shows where the last step's memory went");
ABSL_FLAG(std::string, timeline, "", "write the last step's timeline to this JSON file, for Perfetto");
ABSL_FLAG(std::string, profile, "", "write the last step's memory by module and by op to this JSON file");
ABSL_FLAG(std::optional<std::string>, plan_cache, std::nullopt,
          "keep the choices of convolution engines in this file; empty for none (default: ~/.cache/remat/plans.jsonl)");
ABSL_FLAG(std::string, conv_workspace, "",
          "the largest workspace for a convolution (default: by what the budget can spare)");

namespace examples {
namespace {

using absl::GetFlag;

std::string batch_text() { return std::string(absl::StripAsciiWhitespace(GetFlag(FLAGS_batch))); }

std::optional<int64_t> batch_flag() {
  const std::string text = batch_text();
  if (GetFlag(FLAGS_batch).empty() || text == "max") return std::nullopt;
  int64_t batch = 0;
  require(absl::SimpleAtoi(text, &batch) && batch > 0 && batch <= kMostSamples, "--batch must be from 1 to ",
          kMostSamples, ", or max; got \"", text, "\"");
  return batch;
}

remat::Device device_flag() {
  const std::string name = GetFlag(FLAGS_device);
  if (name.find(':') != std::string::npos) return name;
  return dist::local_device(!name.empty() ? name : remat::cuda::is_available() ? "cuda+remat" : "cpu+remat");
}

// Only rank 0 writes these files.
std::string output_flag(const absl::Flag<std::string>& flag) { return dist::rank() == 0 ? GetFlag(flag) : ""; }

// NaN fails each comparison, and so each of these.
void check_numbers() {
  require(!GetFlag(FLAGS_steps) || !GetFlag(FLAGS_epochs), "give --steps or --epochs, not both");
  require(GetFlag(FLAGS_steps).value_or(0) >= 0, "--steps cannot be negative");
  require(GetFlag(FLAGS_epochs).value_or(0) >= 0 && GetFlag(FLAGS_epochs).value_or(0) <= 1'000'000,
          "--epochs must be from 0 to 1000000");
  const double lr = GetFlag(FLAGS_lr).value_or(0);
  require(lr >= 0 && lr <= std::numeric_limits<float>::max(), "--lr must be at least 0 and finite in float32; got ",
          lr);
  require(GetFlag(FLAGS_time_limit).value_or(0) >= 0, "--time-limit must be 0 or more seconds; leave it out for none");
  require(GetFlag(FLAGS_checkpoint_every) >= 0,
          "--checkpoint-every must be 0 or more seconds, or inf for the end alone");
}

NamedPath plan_cache_path() {
  const std::optional<std::string> chosen = GetFlag(FLAGS_plan_cache);
  return chosen ? NamedPath{"--plan-cache", *chosen} : NamedPath{"the plan cache", remat::get_plan_cache()};
}

void apply_conv_workspace() {
  const std::string text = GetFlag(FLAGS_conv_workspace);
  if (text.empty()) return;
  remat::set_conv_workspace_limit(remat::parse_bytes(text));
  if (const std::string question = unit_question(text); !question.empty())
    std::cerr << "warning: --conv-workspace " << text << " counts bytes" << question << '\n';
}

}  // namespace

Options apply_flags(const NameOwnFiles& name_own_files) {
  check_numbers();
  RunFiles files{.save = {"--save", GetFlag(FLAGS_save)},
                 .checkpoint = {"--checkpoint", GetFlag(FLAGS_checkpoint)},
                 .accounts = {{"--stats", GetFlag(FLAGS_stats)},
                              {"--trace", GetFlag(FLAGS_trace)},
                              {"--report", GetFlag(FLAGS_report)},
                              {"--timeline", GetFlag(FLAGS_timeline)},
                              {"--profile", GetFlag(FLAGS_profile)}},
                 .plan_cache = plan_cache_path(),
                 .weights = GetFlag(FLAGS_weights),
                 .data = flag_if_any("data") == "synthetic" ? "" : flag_if_any("data")};
  if (dist::rank() == 0) {
    if (name_own_files) name_own_files(files);
    require_no_file_is_lost(files);
  }
  const remat::Device device = device_flag();
  if (const std::optional<std::string> path = GetFlag(FLAGS_plan_cache)) remat::set_plan_cache(*path);
  apply_conv_workspace();
  const Run run{device,
                GetFlag(FLAGS_policy),
                precision_of(GetFlag(FLAGS_dtype), device),
                GetFlag(FLAGS_seed),
                batch_flag(),
                GetFlag(FLAGS_lr),
                GetFlag(FLAGS_weights),
                GetFlag(FLAGS_steps).has_value(),
                host_budget_of(GetFlag(FLAGS_host_budget)),
                GetFlag(FLAGS_shard_optimizer),
                {dist::rank(), dist::world_size()}};
  remat::set_allow_tf32(run.precision == "tf32");
  remat::manual_seed(dist::seed_of_rank(run.seed));
  return {.run = run,
          .budget = GetFlag(FLAGS_budget),
          .largest_batch = batch_text() == "max",
          .dry_run = GetFlag(FLAGS_dry_run),
          .steps = GetFlag(FLAGS_steps),
          .epochs = GetFlag(FLAGS_epochs),
          .time_limit = GetFlag(FLAGS_time_limit),
          .checkpoint_every = GetFlag(FLAGS_checkpoint_every),
          .save = output_flag(FLAGS_save),
          .checkpoint = GetFlag(FLAGS_checkpoint),
          .stats = output_flag(FLAGS_stats),
          .trace = output_flag(FLAGS_trace),
          .profile = {output_flag(FLAGS_report), output_flag(FLAGS_timeline), output_flag(FLAGS_profile)}};
}

const char* source_file_of_flags() { return __FILE__; }

void ProfilePaths::save(const remat::Profile& profile, const std::string& title) const {
  if (!tables.empty()) write_file(tables, profile.to_json());
  if (!timeline.empty()) remat::save_timeline(profile, timeline);
  if (report.empty()) return;
  remat::save_report(profile, report, title);
  std::cout << "Wrote the report " << report << '\n';
}

}  // namespace examples
