// Trains a ResNet under a memory budget.
#include <remat/remat.h>

#include <absl/strings/str_format.h>

#include <chrono>
#include <cmath>
#include <csignal>
#include <filesystem>
#include <iostream>
#include <optional>

#include "command_line.h"
#include "models/resnet.h"
#include "training/image_data.h"
#include "training/progress_line.h"

constexpr const char* kFashionMnist = "/usr/share/datasets/fashion-mnist";

ABSL_FLAG(std::string, model, "resnet20", "resnet20, resnet18, resnet50, resnet152 or resnet1202");
ABSL_FLAG(std::string, device, "",
          "cpu, cuda, cpu+remat or cuda+remat, with an optional :index (default: cuda+remat if there is a GPU, else "
          "cpu+remat)");
ABSL_FLAG(std::string, budget, "", "the most memory to use, as in 2GiB, 2 GB, 1.5g, 512M or plain bytes");
ABSL_FLAG(std::string, policy, "auto", "what to evict: auto, dtr, lru or size");
ABSL_FLAG(int64_t, batch, 128, "images in a step");
ABSL_FLAG(std::optional<int64_t>, steps, std::nullopt, "train up to this many steps");
ABSL_FLAG(std::optional<int64_t>, epochs, std::nullopt,
          "train up to this many epochs, then report test accuracy (default: 1, or 20 steps of synthetic data)");
ABSL_FLAG(std::optional<double>, time_limit, std::nullopt, "end the training after this many seconds");
ABSL_FLAG(std::string, dtype, "", "bf16, fp32 or tf32 (default: bf16 on a GPU, fp32 on the CPU)");
ABSL_FLAG(double, lr, 0.1, "the learning rate at its peak; it then falls by a quarter every 250 steps");
ABSL_FLAG(uint64_t, seed, 0, "seeds the weights and the order of the data");
ABSL_FLAG(std::string, data, kFashionMnist,
          "a folder of Fashion-MNIST's IDX files, gzipped or not, or \"synthetic\" for one random batch");
ABSL_FLAG(std::optional<int64_t>, image_size, std::nullopt,
          "of synthetic images (default: 32 for resnet20 and resnet1202, else 224)");
ABSL_FLAG(std::string, save, "", "write the trained weights to this safetensors file");
ABSL_FLAG(std::string, checkpoint, "", "resume from this file if it exists; save to it now and then, and at the end");
ABSL_FLAG(double, checkpoint_every, 60, "seconds between checkpoints");
ABSL_FLAG(std::string, stats, "", "write the memory statistics to this JSON file");
ABSL_FLAG(std::string, trace, "", "record the last step in this file, for remat-replay");

namespace examples {
namespace {

using absl::GetFlag;
using remat::Tensor;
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

void require(bool holds, const std::string& message) {
  if (!holds) throw remat::Error(message);
}

std::string precision_for(remat::Device device) {
  const std::string name = GetFlag(FLAGS_dtype);
  if (name.empty()) return device.is_cuda() ? "bf16" : "fp32";
  if (name == "bf16" || name == "bfloat16") return "bf16";
  if (name == "fp32" || name == "float32" || name == "f32") return "fp32";
  require(name == "tf32", "there is no dtype \"" + name + "\"; choose bf16, fp32 or tf32");
  return name;
}

void check_flags() {
  require(GetFlag(FLAGS_batch) > 0, "--batch must be at least 1");
  require(!GetFlag(FLAGS_steps) || !GetFlag(FLAGS_epochs), "give --steps or --epochs, not both");
  require(GetFlag(FLAGS_steps).value_or(0) >= 0, "--steps cannot be negative");
  require(GetFlag(FLAGS_epochs).value_or(0) >= 0 && GetFlag(FLAGS_epochs).value_or(0) <= 1'000'000,
          "--epochs must be from 0 to 1000000");
  require(GetFlag(FLAGS_image_size).value_or(1) > 0, "--image-size must be at least 1");
  const bool synthetic = GetFlag(FLAGS_data) == "synthetic";
  require(!synthetic || !GetFlag(FLAGS_epochs), "synthetic data has no epochs; use --steps");
  require(synthetic || !GetFlag(FLAGS_image_size), "--image-size goes with --data synthetic");
  require(GetFlag(FLAGS_data) != kFashionMnist || std::filesystem::exists(GetFlag(FLAGS_data)),
          "Fashion-MNIST is not in " + GetFlag(FLAGS_data) +
              "; install the package dataset-fashion-mnist, or use --data DIR or --data synthetic");
  for (const std::string& path :
       {GetFlag(FLAGS_save), GetFlag(FLAGS_checkpoint), GetFlag(FLAGS_stats), GetFlag(FLAGS_trace)}) {
    require_writable(path);
  }
}

// It depends on the step alone, so a finished run can be extended from its checkpoint.
double learning_rate(int64_t step) {
  constexpr double kWarmUpSteps = 40;
  constexpr double kStepsPerDecay = 250;
  return GetFlag(FLAGS_lr) * std::min(1.0, static_cast<double>(step + 1) / kWarmUpSteps) *
         std::pow(0.75, static_cast<double>(step) / kStepsPerDecay);
}

class Trainer {
 public:
  explicit Trainer(remat::Device device) : device_(device), precision_(precision_for(device)) {
    remat::set_allow_tf32(precision_ == "tf32");
    remat::manual_seed(GetFlag(FLAGS_seed));
    ResNetConfig config = resnet_config(GetFlag(FLAGS_model));
    std::string data_name;
    if (GetFlag(FLAGS_data) == "synthetic") {
      const int64_t side = GetFlag(FLAGS_image_size).value_or(config.small_images ? 32 : 224);
      synthetic_ = synthetic_batch({batch_size_, config.in_channels, side, side}, config.classes);
      last_step_ = GetFlag(FLAGS_steps).value_or(20);
      data_name = absl::StrFormat("synthetic, %d px", side);
    } else {
      train_.emplace(GetFlag(FLAGS_data), remat::data::Split::kTrain);
      if (!GetFlag(FLAGS_steps)) test_.emplace(GetFlag(FLAGS_data), remat::data::Split::kTest);
      require(batch_size_ <= train_->size(),
              absl::StrFormat("--batch %d is more than the %d training images", batch_size_, train_->size()));
      config.small_images = true;
      config.in_channels = 1;
      config.classes = std::max<int64_t>(train_->classes(), 10);
      last_step_ = GetFlag(FLAGS_steps).value_or(GetFlag(FLAGS_epochs).value_or(1) * (train_->size() / batch_size_));
      data_name = train_->fingerprint();
    }
    model_ = std::make_shared<ResNet>(config);
    model_->to(device_);
    if (synthetic_) synthetic_ = on_device(*synthetic_);
    sgd_.emplace(model_->parameters(), remat::optim::SGDOptions{.momentum = 0.9, .weight_decay = 5e-4});
    progress_.settings = {{"--model", GetFlag(FLAGS_model)},
                          {"--batch", std::to_string(batch_size_)},
                          {"--dtype", precision_},
                          {"--lr", absl::StrFormat("%.9g", GetFlag(FLAGS_lr))},
                          {"--seed", std::to_string(GetFlag(FLAGS_seed))},
                          {"--data", data_name}};
  }

  void train() {
    std::cout << "Training " << GetFlag(FLAGS_model) << " on " << device_ << " in " << precision_ << ", batch "
              << batch_size_ << '\n';
    resume();
    ProgressLine line(device_, progress_.position, last_step_, batch_size_);
    const Clock::time_point started_at = Clock::now();
    Clock::time_point saved_at = started_at;
    const std::string trace = GetFlag(FLAGS_trace);
    const int64_t first_step = progress_.position;
    while (progress_.position < last_step_ && stop_signal == 0 &&
           seconds_since(started_at) < GetFlag(FLAGS_time_limit).value_or(INFINITY)) {
      // Any step may turn out to be the last. Each recording replaces the one before.
      if (!trace.empty()) remat::start_trace(device_);
      const Tensor loss = step();
      line.update(++progress_.position, loss);
      if (seconds_since(saved_at) >= GetFlag(FLAGS_checkpoint_every)) {
        save_checkpoint();
        saved_at = Clock::now();
      }
    }
    if (!trace.empty() && progress_.position > first_step) {
      remat::stop_trace(device_, trace,
                        absl::StrFormat("%s, batch %d, %s", GetFlag(FLAGS_model), batch_size_, precision_));
    }
    if (progress_.position < last_step_) std::cout << "Stopped after step " << progress_.position << '\n';
    if (save_checkpoint()) std::cout << "Saved the checkpoint " << checkpoint_ << '\n';
    if (const std::string path = GetFlag(FLAGS_save); !path.empty()) {
      remat::save(model_, path);
      std::cout << "Saved the weights to " << path << '\n';
    }
  }

  void report_accuracy() {
    if (!test_) return;
    model_->eval();
    const remat::NoGradGuard no_grad;
    int64_t correct = 0;
    for (int64_t first = 0; first < test_->size(); first += batch_size_) {
      if (stop_signal != 0) return;
      const Batch batch = on_device(test_->test_batch(first, batch_size_));
      correct += (logits(batch).argmax(1) == batch.labels).sum().item<int64_t>();
    }
    std::cout << absl::StrFormat("test accuracy %.2f%% (%d of %d)\n",
                                 100 * static_cast<double>(correct) / static_cast<double>(test_->size()), correct,
                                 test_->size());
  }

 private:
  Batch on_device(const Batch& batch) const {
    return batch.to(device_, precision_ == "bf16" ? remat::kBFloat16 : remat::kFloat32);
  }

  Tensor logits(const Batch& batch) const {
    const remat::AutocastGuard autocast(precision_ == "bf16");
    return model_->forward(batch.images).to(remat::kFloat32);
  }

  Tensor step() {
    const Batch batch = synthetic_
                            ? *synthetic_
                            : on_device(train_->training_batch(progress_.position, batch_size_, GetFlag(FLAGS_seed)));
    Tensor loss = remat::cross_entropy(logits(batch), batch.labels);
    loss.backward();
    sgd_->options().lr = learning_rate(progress_.position);
    sgd_->step();
    sgd_->zero_grad();
    return loss;
  }

  void resume() {
    if (checkpoint_.empty() || !std::filesystem::exists(checkpoint_)) return;
    progress_.position = remat::load_checkpoint(checkpoint_, *model_, *sgd_, progress_.settings);
    require(progress_.position >= 0, "cannot resume from " + checkpoint_ + ": its position is negative");
    std::cout << "Resumed from " << checkpoint_ << " after step " << progress_.position << '\n';
  }

  bool save_checkpoint() const {
    if (!checkpoint_.empty()) remat::save_checkpoint(checkpoint_, *model_, *sgd_, progress_);
    return !checkpoint_.empty();
  }

  const remat::Device device_;
  const std::string precision_;
  const int64_t batch_size_ = GetFlag(FLAGS_batch);
  const std::string checkpoint_ = GetFlag(FLAGS_checkpoint);
  int64_t last_step_ = 0;
  std::optional<GreyImages> train_;
  std::optional<GreyImages> test_;
  std::optional<Batch> synthetic_;
  std::shared_ptr<ResNet> model_;
  std::optional<remat::optim::SGD> sgd_;
  remat::Progress progress_;
};

int train_resnet(const std::vector<std::string>& /*arguments*/) {
  std::signal(SIGINT, request_stop);
  std::signal(SIGTERM, request_stop);
  check_flags();
  const remat::Device device = !GetFlag(FLAGS_device).empty() ? GetFlag(FLAGS_device)
                               : remat::cuda::is_available()  ? "cuda+remat"
                                                              : "cpu+remat";
  if (!GetFlag(FLAGS_budget).empty()) remat::set_budget(device, remat::parse_bytes(GetFlag(FLAGS_budget)));
  remat::set_policy(device, GetFlag(FLAGS_policy));

  Trainer trainer(device);
  trainer.train();
  trainer.report_accuracy();

  remat::synchronize(device);
  const remat::Stats stats = remat::stats(device);
  std::cout << '\n' << stats << std::flush;
  if (!GetFlag(FLAGS_stats).empty()) write_file(GetFlag(FLAGS_stats), stats.to_json());
  return stop_signal == 0 ? 0 : 128 + stop_signal;
}

}  // namespace
}  // namespace examples

int main(int argc, char** argv) {
  return examples::run_program(argc, argv, {"train_resnet [flags]: trains a ResNet under a memory budget.", __FILE__},
                               examples::train_resnet);
}
