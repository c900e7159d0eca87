#include "training/trainer.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>

#include <chrono>
#include <cmath>
#include <csignal>
#include <filesystem>
#include <iostream>

#include "training/progress_line.h"
#include "training/sizing.h"

ABSL_FLAG(std::string, device, "",
          "cpu, cuda, cpu+remat or cuda+remat, with an optional :index (default: cuda+remat if there is a GPU, else "
          "cpu+remat)");
ABSL_FLAG(std::string, budget, "",
          "the most memory to use, as in 2GiB, 2 GB, 1.5g, 512M or plain bytes; or a share of the peak that a step "
          "would have with no budget, as in 40%");
ABSL_FLAG(std::string, policy, "auto", "what to evict: auto, dtr, lru or size");
ABSL_FLAG(std::string, batch, "", "samples in a step, or \"max\" for the most that fit the budget or the device");
ABSL_FLAG(bool, dry_run, false,
          "train nothing, and need no GPU: predict a step's peak, the smallest budget and the slowdown at each");
ABSL_FLAG(std::optional<int64_t>, steps, std::nullopt, "train up to this many steps");
ABSL_FLAG(std::optional<int64_t>, epochs, std::nullopt, "train up to this many epochs, then test (default: 1)");
ABSL_FLAG(std::optional<double>, time_limit, std::nullopt, "end the training after this many seconds");
ABSL_FLAG(std::string, dtype, "", "bf16, fp32 or tf32 (default: bf16 on a GPU, fp32 on the CPU)");
ABSL_FLAG(std::optional<double>, lr, std::nullopt, "the learning rate at its peak, after which it decays");
ABSL_FLAG(uint64_t, seed, 0, "seeds the weights and the order of the data");
ABSL_FLAG(std::string, weights, "", "start from this safetensors file, index of shards, or folder with either");
ABSL_FLAG(std::string, save, "", "write the trained weights to this safetensors file");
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
using Clock = std::chrono::steady_clock;

volatile std::sig_atomic_t stop_signal = 0;

// The step in progress ends first. A second Ctrl-C, a second or more later, stops at once.
void request_stop(int signal) {
  static std::time_t first_request = 0;
  if (stop_signal == 0) first_request = std::time(nullptr);
  if (std::time(nullptr) > first_request + 1) std::_Exit(128 + signal);
  stop_signal = signal;
}

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

std::string precision_for(remat::Device device) {
  const std::string name = GetFlag(FLAGS_dtype);
  if (name.empty()) return device.is_cuda() ? "bf16" : "fp32";
  if (name == "bf16" || name == "bfloat16") return "bf16";
  if (name == "fp32" || name == "float32" || name == "f32") return "fp32";
  require(name == "tf32", "there is no dtype \"", name, "\"; choose bf16, fp32 or tf32");
  return name;
}

std::optional<int64_t> batch_flag() {
  const std::string text = GetFlag(FLAGS_batch);
  if (text.empty() || text == "max") return std::nullopt;
  int64_t batch = 0;
  require(absl::SimpleAtoi(text, &batch) && batch > 0, "--batch must be at least 1, or max; got \"", text, "\"");
  return batch;
}

bool wants_profile() { return !(GetFlag(FLAGS_report) + GetFlag(FLAGS_timeline) + GetFlag(FLAGS_profile)).empty(); }

void save_profile(const remat::Profile& profile, const std::string& title) {
  if (!GetFlag(FLAGS_profile).empty()) write_file(GetFlag(FLAGS_profile), profile.to_json());
  if (!GetFlag(FLAGS_timeline).empty()) remat::save_timeline(profile, GetFlag(FLAGS_timeline));
  if (GetFlag(FLAGS_report).empty()) return;
  remat::save_report(profile, GetFlag(FLAGS_report), title);
  std::cout << "Wrote the report " << GetFlag(FLAGS_report) << '\n';
}

std::string workload(const Run& run, const Task& task) {
  return absl::StrFormat("%s, batch %d, %s", task.model_name, task.batch_size, run.precision);
}

Run apply_flags() {
  require(!GetFlag(FLAGS_steps) || !GetFlag(FLAGS_epochs), "give --steps or --epochs, not both");
  require(GetFlag(FLAGS_steps).value_or(0) >= 0, "--steps cannot be negative");
  require(GetFlag(FLAGS_epochs).value_or(0) >= 0 && GetFlag(FLAGS_epochs).value_or(0) <= 1'000'000,
          "--epochs must be from 0 to 1000000");
  for (const std::string& path :
       {GetFlag(FLAGS_save), GetFlag(FLAGS_checkpoint), GetFlag(FLAGS_stats), GetFlag(FLAGS_trace),
        GetFlag(FLAGS_report), GetFlag(FLAGS_timeline), GetFlag(FLAGS_profile)}) {
    require_writable(path);
  }
  const remat::Device device = !GetFlag(FLAGS_device).empty() ? GetFlag(FLAGS_device)
                               : remat::cuda::is_available()  ? "cuda+remat"
                                                              : "cpu+remat";
  if (const std::optional<std::string> path = GetFlag(FLAGS_plan_cache)) remat::set_plan_cache(*path);
  if (!GetFlag(FLAGS_conv_workspace).empty())
    remat::set_conv_workspace_limit(remat::parse_bytes(GetFlag(FLAGS_conv_workspace)));
  Run run{device,
          GetFlag(FLAGS_policy),
          precision_for(device),
          GetFlag(FLAGS_seed),
          batch_flag(),
          GetFlag(FLAGS_lr),
          GetFlag(FLAGS_weights),
          GetFlag(FLAGS_epochs).has_value(),
          GetFlag(FLAGS_steps).has_value()};
  remat::set_allow_tf32(run.precision == "tf32");
  remat::manual_seed(run.seed);
  return run;
}

size_t free_bytes_on(remat::Device device) {
  // The budget of a device that has none is what it can give.
  if (device.is_cuda()) return remat::stats(device).budget_bytes;
  return remat::device_info()[0].free_bytes;
}

// Settles `--batch max` and a budget in percent, by dry runs.
std::optional<size_t> size_run(Run& run, const MakeTask& make_task) {
  const std::string text = GetFlag(FLAGS_budget);
  const bool wants_largest = GetFlag(FLAGS_batch) == "max";
  std::optional<size_t> budget;
  if (!text.empty()) {
    budget = remat::parse_budget(text, [&] {
      require(!wants_largest, "--batch max needs a budget in bytes, not a share of the peak");
      return forecast_of(run, make_task).peak_bytes();
    });
    if (text.ends_with('%')) std::cout << "A budget of " << text << " is " << remat::format_bytes(*budget) << '\n';
  }
  if (wants_largest) {
    const size_t room = budget ? *budget : free_bytes_on(run.device);
    run.batch = largest_batch(run, room, make_task);
    std::cout << "The largest batch in " << remat::format_bytes(room) << " is " << *run.batch << '\n';
  }
  return budget;
}

void report_dry_run(const Run& run, std::optional<size_t> budget, const MakeTask& make_task) {
  std::string title;
  const remat::Forecast forecast = forecast_of(run, [&](const Run& dry) {
    std::unique_ptr<Task> task = make_task(dry);
    title = workload(run, *task);
    return task;
  });
  std::cout << "A dry run of " << title << ", on " << run.device << '\n' << forecast;
  if (budget) {
    require(run.device.is_remat() || *budget >= forecast.peak_bytes(), "the step does not fit in ",
            remat::format_bytes(*budget), " on ", run.device, ", which evicts nothing; add +remat");
    const std::optional<double> slowdown = forecast.slowdown(*budget);
    require(slowdown.has_value(), "the step does not fit in ", remat::format_bytes(*budget));
    std::cout << absl::StrFormat("slowdown in %s: %.4f\n", remat::format_bytes(*budget), slowdown.value_or(0));
  }
  if (wants_profile()) save_profile(forecast.profile(budget), "A dry run of " + title);
}

class Trainer {
 public:
  Trainer(const Run& run, Task& task) : run_(run), task_(task), progress_{0, task.settings} {
    require(task.steps_per_epoch > 0 || !run.by_epochs, "synthetic data has no epochs; use --steps");
    last_step_ = GetFlag(FLAGS_steps)
                     .value_or(task.steps_per_epoch > 0 ? GetFlag(FLAGS_epochs).value_or(1) * task.steps_per_epoch
                                                        : task.endless_steps);
    progress_.settings.insert({{"--model", task.model_name},
                               {"--batch", std::to_string(task.batch_size)},
                               {"--dtype", run.precision},
                               {"--lr", absl::StrFormat("%.9g", task.optimizer->learning_rate())},
                               {"--seed", std::to_string(run.seed)}});
  }

  void train() {
    std::cout << "Training " << task_.model_name << " on " << run_.device << " in " << run_.precision << ", batch "
              << task_.batch_size << '\n';
    resume();
    std::optional<remat::Phase> phase(std::in_place, "train", run_.device);
    // It depends on the step alone, so a finished run can be extended from its checkpoint.
    remat::optim::LambdaLR schedule(*task_.optimizer, [&](int64_t step) {
      return std::min(1.0, static_cast<double>(step + 1) / static_cast<double>(task_.warm_up_steps)) *
             std::pow(0.75, static_cast<double>(step) / static_cast<double>(task_.steps_per_decay));
    });
    ProgressLine line(run_.device, progress_.position, last_step_, task_.batch_size * task_.units_per_sample,
                      task_.unit);
    const Clock::time_point started_at = Clock::now();
    Clock::time_point saved_at = started_at;
    const std::string trace = GetFlag(FLAGS_trace);
    const int64_t first_step = progress_.position;
    while (progress_.position < last_step_ && !stop_requested() &&
           seconds_since(started_at) < GetFlag(FLAGS_time_limit).value_or(INFINITY)) {
      // Any step may turn out to be the last. Each recording replaces the one before.
      if (!trace.empty()) remat::start_trace(run_.device);
      if (wants_profile()) remat::start_profile(run_.device);
      schedule.set_step(progress_.position);
      const remat::Tensor loss = task_.step(progress_.position);
      line.update(++progress_.position, loss);
      if (seconds_since(saved_at) >= GetFlag(FLAGS_checkpoint_every)) {
        save_checkpoint();
        saved_at = Clock::now();
      }
    }
    phase.reset();
    const bool has_trained = progress_.position > first_step;
    const std::optional<remat::Profile> profile =
        has_trained && wants_profile() ? std::optional(remat::stop_profile(run_.device)) : std::nullopt;
    if (has_trained && !trace.empty()) remat::stop_trace(run_.device, trace, workload(run_, task_));
    if (progress_.position < last_step_) std::cout << "Stopped after step " << progress_.position << '\n';
    save();
    if (!has_trained && (wants_profile() || !trace.empty()))
      std::cerr << "warning: no step ran, so there is none to record\n";
    if (profile) save_profile(*profile, workload(run_, task_));
  }

 private:
  void save() const {
    const std::string path = GetFlag(FLAGS_save);
    if (checkpoint_.empty() && path.empty()) return;
    const remat::Phase phase("save", run_.device);
    if (save_checkpoint()) std::cout << "Saved the checkpoint " << checkpoint_ << '\n';
    if (path.empty()) return;
    remat::save(task_.model, path);
    std::cout << "Saved the weights to " << path << '\n';
  }

  void resume() {
    if (checkpoint_.empty() || !std::filesystem::exists(checkpoint_)) return;
    progress_.position = remat::load_checkpoint(checkpoint_, *task_.model, *task_.optimizer, progress_.settings);
    require(progress_.position >= 0, "cannot resume from ", checkpoint_, ": its position is negative");
    std::cout << "Resumed from " << checkpoint_ << " after step " << progress_.position << '\n';
  }

  bool save_checkpoint() const {
    if (!checkpoint_.empty()) remat::save_checkpoint(checkpoint_, *task_.model, *task_.optimizer, progress_);
    return !checkpoint_.empty();
  }

  const Run& run_;
  Task& task_;
  const std::string checkpoint_ = GetFlag(FLAGS_checkpoint);
  remat::Progress progress_;
  int64_t last_step_ = 0;
};

}  // namespace

bool stop_requested() { return stop_signal != 0; }

void load_all_but_new_head(remat::nn::Module& model, const remat::NamedTensors& weights, const std::string& path,
                           const std::string& head) {
  const remat::LoadReport report = model.load_state_dict(weights, {.strict = false});
  const std::string unfit = "the weights in " + path + " do not fit the model: ";
  const auto is_head = [&](const std::string& key) { return !head.empty() && key.starts_with(head); };
  bool is_new = false;
  for (const std::string& key : report.unexpected_keys) require(is_head(key), unfit, "it has no ", key);
  for (const std::string& key : report.missing_keys) {
    // Files from before PyTorch 0.4.1 lack that count.
    require(is_head(key) || key.ends_with(".num_batches_tracked"), unfit, "they lack ", key);
    is_new = is_new || is_head(key);
  }
  for (const std::string& key : report.mismatched_keys) {
    require(is_head(key), unfit, key, " has shape ", weights[key].sizes(), ", but the model's has ",
            model.state_dict()[key].sizes());
    is_new = true;
  }
  std::cout << "Loaded " << path << (is_new ? ", with a new head" : "") << '\n';
}

int run_training(int argc, char** argv, Usage usage, const MakeTask& make_task) {
  usage.shared_source_file = __FILE__;
  return run_program(argc, argv, usage, [&](const std::vector<std::string>& /*arguments*/) {
    Run run = apply_flags();
    const std::optional<size_t> budget = size_run(run, make_task);
    if (GetFlag(FLAGS_dry_run)) {
      report_dry_run(run, budget, make_task);
      return 0;
    }
    std::signal(SIGINT, request_stop);
    std::signal(SIGTERM, request_stop);
    if (budget) remat::set_budget(run.device, *budget);
    remat::set_policy(run.device, run.policy);
    std::optional<remat::Phase> phase(std::in_place, "load", run.device);
    const std::unique_ptr<Task> task = make_task(run);
    phase.emplace("move to " + run.device.str(), run.device);
    task->model->to(run.device);
    phase.reset();
    const remat::AutocastGuard autocast(run.precision == "bf16");
    Trainer(run, *task).train();
    if (!run.by_steps || task->steps_per_epoch == 0) {
      task->model->eval();
      const remat::NoGradGuard no_grad;
      task->test();
    }

    remat::synchronize(run.device);
    const remat::Stats stats = remat::stats(run.device);
    std::cout << '\n'
              << stats << '\n'
              << remat::device_info()[run.device.is_cuda() ? 1 + static_cast<size_t>(run.device.index()) : 0]
              << std::flush;
    if (!GetFlag(FLAGS_stats).empty()) write_file(GetFlag(FLAGS_stats), stats.to_json());
    return stop_requested() ? 128 + stop_signal : 0;
  });
}

}  // namespace examples
