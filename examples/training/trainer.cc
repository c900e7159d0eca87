#include "training/trainer.h"

#include <absl/strings/str_format.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <csignal>
#include <filesystem>
#include <iostream>

#include "training/checkpoint_checks.h"
#include "training/progress_line.h"
#include "training/sizing.h"

namespace examples {
namespace {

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

// Ranks have their own clocks and signals, and must all do the same.
template <class... Wishes>
auto wished_by_any_rank(Wishes... wishes) {
  const std::vector<double> counts = dist::all_reduce(std::vector{static_cast<double>(wishes)...});
  std::array<bool, sizeof...(wishes)> any{};
  std::ranges::transform(counts, any.begin(), [](double count) { return count > 0; });
  return any;
}

class Trainer {
 public:
  Trainer(const Options& options, Task& task)
      : options_(options), run_(options.run), task_(task), progress_{0, task.settings} {
    require(task.steps_per_epoch > 0 || !options_.epochs, "synthetic data has no epochs; use --steps");
    last_step_ = options_.steps.value_or(task.steps_per_epoch > 0 ? options_.epochs.value_or(1) * task.steps_per_epoch
                                                                  : task.endless_steps);
    progress_.settings.insert({{"--model", task.model_name},
                               {"--batch", std::to_string(task.batch_size)},
                               {"--dtype", run_.precision},
                               {"--lr", absl::StrFormat("%.9g", task.optimizer->learning_rate())},
                               {"--seed", std::to_string(run_.seed)}});
  }

  void begin() {
    std::cout << "Training " << task_.model_name << " on " << run_.device << " in " << run_.precision << ", batch "
              << task_.batch_size << (run_.share.ranks > 1 ? concat(" on each of ", run_.share.ranks, " ranks") : "")
              << '\n';
    resume();
    require_finite_start();
  }

  void train() {
    std::optional<remat::Phase> phase(std::in_place, "train", run_.device);
    // It depends on the step alone, so a finished run can be extended from its checkpoint.
    remat::optim::LambdaLR schedule(*task_.optimizer, [&](int64_t step) {
      return std::min(1.0, static_cast<double>(step + 1) / static_cast<double>(task_.warm_up_steps)) *
             std::pow(0.75, static_cast<double>(step) / static_cast<double>(task_.steps_per_decay));
    });
    ProgressLine line(run_.device, progress_.position, last_step_,
                      run_.share.ranks * task_.batches_per_step * task_.batch_size * task_.units_per_sample,
                      task_.unit);
    const Clock::time_point started_at = Clock::now();
    Clock::time_point saved_at = started_at;
    const std::string& trace = options_.trace;
    const int64_t first_step = progress_.position;
    const double time_limit = options_.time_limit.value_or(INFINITY);
    bool ends_early = wished_by_any_rank(stop_requested() || time_limit == 0)[0];
    while (progress_.position < last_step_ && !ends_early) {
      // Any step may turn out to be the last. Each recording replaces the one before.
      if (!trace.empty()) remat::start_trace(run_.device);
      if (options_.profile.any()) remat::start_profile(run_.device);
      schedule.set_step(progress_.position);
      const remat::Tensor loss = task_.step(progress_.position, scaler_);
      const auto [shows, saves, stops] =
          wished_by_any_rank(line.is_due(++progress_.position) && run_.share.rank == 0,
                             !options_.checkpoint.empty() && seconds_since(saved_at) >= options_.checkpoint_every,
                             stop_requested() || seconds_since(started_at) >= time_limit);
      ends_early = stops;
      // Only these steps wait for the device. A weight that is not finite stays so, and the next of them finds it.
      if (shows || saves || ends_early) {
        const auto value = static_cast<float>(dist::all_reduce(loss.item<double>(), dist::ReduceOp::AVG));
        if (shows) line.show(progress_.position, value, task_.seconds_waited_for_data());
        if (!std::isfinite(value)) fail_as_diverged("the loss");
      }
      if (saves) {
        require_finite_state();
        save_checkpoint();
        saved_at = Clock::now();
      }
    }
    phase.reset();
    const bool has_trained = progress_.position > first_step;
    const std::optional<remat::Profile> profile =
        has_trained && options_.profile.any() ? std::optional(remat::stop_profile(run_.device)) : std::nullopt;
    if (has_trained && !trace.empty()) remat::stop_trace(run_.device, trace, task_.title(run_));
    if (progress_.position < last_step_) std::cout << "Stopped after step " << progress_.position << '\n';
    save();
    if (!has_trained && (options_.profile.any() || !trace.empty()))
      std::cerr << "warning: no step ran, so there is none to record\n";
    if (profile) options_.profile.save(*profile, task_.title(run_));
  }

 private:
  void save() {
    const std::string& path = options_.save;
    if (options_.checkpoint.empty() && path.empty()) return;
    const remat::Phase phase("save", run_.device);
    require_finite_state();
    if (save_checkpoint()) std::cout << "Saved the checkpoint " << options_.checkpoint << '\n';
    if (path.empty()) return;
    task_.save(path);
    std::cout << "Saved the weights to " << path << '\n';
  }

  void resume() {
    const std::string& path = options_.checkpoint;
    if (path.empty()) return;
    const bool exists = std::filesystem::exists(path);
    require(wished_by_any_rank(exists)[0] == exists, "cannot resume from ", path,
            ": other ranks have that file, and this one does not; put it where all machines can read it");
    const std::string ranks = std::to_string(run_.share.ranks);
    if (exists) {
      remat::Metadata required = progress_.settings;
      // Whoever changes the number of ranks may want to keep either a rank's batch or their sum.
      const std::string saved_ranks = remat::load_metadata(path).try_emplace("setting.ranks", "1").first->second;
      if (saved_ranks != ranks) required.erase("--batch");
      progress_.position = dist::load_checkpoint(path, *task_.model, *task_.optimizer, required, &scaler_);
      require(progress_.position >= 0, "cannot resume from ", path, ": its position is negative");
    }
    if (run_.share.ranks > 1) progress_.settings["ranks"] = ranks;
    if (task_.digest_data) {
      const DataDigest digest = task_.digest_data();
      if (exists) require_same_data(path, digest);
      progress_.settings.merge(settings_of(digest));
    }
    if (!exists) return;
    saved_step_ = progress_.position;
    std::cout << "Resumed from " << path << " after step " << progress_.position << '\n';
  }

  // Otherwise the learning rate would get the blame for a bad file.
  void require_finite_start() const {
    const std::string& source = saved_step_ ? options_.checkpoint : run_.weights;
    if (source.empty()) return;
    if (const auto name = first_not_finite(*task_.model, *task_.optimizer, Frozen::kChecked))
      fail("cannot train from ", source, ": ", *name, " is not finite");
  }

  void require_finite_state() const {
    if (const auto name = first_not_finite(*task_.model, *task_.optimizer, Frozen::kSkipped)) fail_as_diverged(*name);
  }

  [[noreturn]] void fail_as_diverged(const std::string& what) const {
    const std::string kept = saved_step_ ? absl::StrFormat("%s still holds step %d, and --weights can start from it",
                                                           options_.checkpoint, *saved_step_)
                                         : "Nothing was saved";
    fail("the training has diverged: ", what, " is not finite at step ", progress_.position, "; try a lower --lr. ",
         kept);
  }

  bool save_checkpoint() {
    if (options_.checkpoint.empty()) return false;
    dist::save_checkpoint(options_.checkpoint, *task_.model, *task_.optimizer, progress_,
                          {.trained_only = task_.checkpoints_trained_only, .scaler = &scaler_});
    saved_step_ = progress_.position;
    return true;
  }

  const Options& options_;
  const Run& run_;
  Task& task_;
  remat::Progress progress_;
  remat::amp::GradScaler scaler_{{.enabled = run_.precision == "fp16"}};
  int64_t last_step_ = 0;
  std::optional<int64_t> saved_step_;  // the one in the checkpoint's file
};

int train_as_a_rank(const MakeTask& make_task, const NameOwnFiles& name_own_files) {
  // Rank 0 speaks for all. Once they read different data, each may have warnings of its own.
  const bool speaks = dist::rank() == 0;
  if (!speaks) std::cout.rdbuf(nullptr);
  std::streambuf* const warnings = speaks ? std::cerr.rdbuf() : std::cerr.rdbuf(nullptr);
  Options options = apply_flags(name_own_files);
  const Run& run = options.run;
  const std::optional<size_t> budget = settle_batch_and_budget(options, make_task);
  if (options.dry_run) {
    report_dry_run(options, budget, make_task);
    return 0;
  }
  std::signal(SIGINT, request_stop);
  std::signal(SIGTERM, request_stop);
  remat::set_host_budget(run.device, run.host_budget);
  if (budget) remat::set_budget(run.device, *budget);
  remat::set_policy(run.device, run.policy);
  std::optional<remat::Phase> phase(std::in_place, "load", run.device);
  const std::unique_ptr<Task> task = make_task(run);
  phase.emplace("move to " + run.device.str(), run.device);
  task->prepare(run);
  phase.reset();
  const remat::AutocastGuard autocast = autocast_to(run.precision);
  Trainer trainer(options, *task);
  trainer.begin();
  std::cerr.rdbuf(warnings);
  trainer.train();
  task->model->eval();
  const remat::NoGradGuard no_grad;
  if (!run.by_steps || task->steps_per_epoch == 0) task->test();
  if (speaks && !stop_requested()) task->show_sample();

  remat::synchronize(run.device);
  const remat::Stats stats = remat::stats(run.device);
  const size_t after_the_cpu = run.device.is_cuda() ? 1 + static_cast<size_t>(run.device.index()) : 0;
  if (speaks) std::cout << '\n' << stats << '\n' << remat::device_info().at(after_the_cpu) << std::flush;
  if (!options.stats.empty()) write_file(options.stats, stats.to_json());
  return stop_requested() ? 128 + stop_signal : 0;
}

}  // namespace

bool stop_requested() { return stop_signal != 0; }

std::optional<std::vector<double>> totals_of_test(std::vector<double> own) {
  if (wished_by_any_rank(stop_requested())[0]) return std::nullopt;
  return dist::all_reduce(std::move(own));
}

void print_accuracy(int64_t correct, int64_t seen) {
  const auto totals = totals_of_test({static_cast<double>(correct), static_cast<double>(seen)});
  if (!totals || (*totals)[1] == 0) return;
  std::cout << absl::StrFormat("test accuracy %.2f%% (%.0f of %.0f)\n", 100 * (*totals)[0] / (*totals)[1], (*totals)[0],
                               (*totals)[1]);
}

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

int run_training(int argc, char** argv, Usage usage, const MakeTask& make_task, const NameOwnFiles& name_own_files) {
  usage.shared_source_file = source_file_of_flags();
  return run_program(argc, argv, usage, [&](const std::vector<std::string>& /*arguments*/) {
    return dist::run([&] { return train_as_a_rank(make_task, name_own_files); });
  });
}

}  // namespace examples
