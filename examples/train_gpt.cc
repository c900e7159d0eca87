// Trains or fine-tunes GPT-2 under a memory budget.
#include <absl/strings/str_format.h>

#include <cmath>
#include <iostream>

#include "common.h"
#include "models/gpt.h"
#include "training/token_data.h"
#include "training/trainer.h"

ABSL_FLAG(std::string, model, "",
          "gpt2-tiny, gpt2, gpt2-medium, gpt2-large or gpt2-xl (default: that of --weights; else gpt2 on a GPU, "
          "gpt2-tiny on the CPU)");
ABSL_FLAG(std::string, data, "synthetic",
          "a text file or a file of tokens (as make_tokens.py writes), gzipped or not; or \"synthetic\" for one random "
          "batch");
ABSL_FLAG(std::string, format, "",
          "bytes or tokens, or tokens16, tokens32 or tokens64 to state their width (default: tokens if the file ends "
          "in .bin or .bin.gz, else bytes)");
ABSL_FLAG(std::optional<int64_t>, context, std::nullopt, "tokens in a sample (default: the model's most)");
ABSL_FLAG(double, dropout, 0, "the share of activations to drop");

namespace examples {
namespace {

using absl::GetFlag;

void describe(const TokenFile& file) {
  if (!file.is_text())
    std::cout << file.size() << " tokens of " << file.token_bits() << " bits in " << GetFlag(FLAGS_data) << '\n';
  if (!file.doubt().empty()) std::cerr << "warning: " << file.doubt() << '\n';
}

class GptTask final : public Task {
 public:
  explicit GptTask(const Run& run) : run_(run) {
    if (file_) describe(*file_);
    const remat::NamedTensors weights = run.weights.empty() ? remat::NamedTensors() : read_gpt_weights(run.weights);
    configure(weights, file_ && file_->is_text());
    if (const auto stated = file_ ? file_->vocabulary() : std::nullopt) fit_vocabulary(*stated, weights.size() > 0);
    batch_size = run.batch.value_or(run_.device.is_cuda() ? 16 : 4);
    if (file_) {
      split_file(run);
      digest_data = [file = file_] { return file->digest(); };
    } else {
      synthetic_ = remat::randint(config_.vocabulary, {batch_size, context_ + 1});
    }
    settings = {{"--data", file_ ? file_->fingerprint() : "synthetic"},
                {"--context", std::to_string(context_)},
                {"--dropout", absl::StrFormat("%.9g", config_.dropout)}};

    model = gpt_ = std::make_shared<Gpt>(config_);
    if (!run.weights.empty()) load_all_but_new_head(*model, weights, run.weights);
    optimizer = std::make_unique<remat::optim::AdamW>(
        model->parameters(),
        remat::optim::AdamWOptions{.lr = run.lr.value_or(run.weights.empty() ? 6e-4 : 5e-5), .betas = {0.9, 0.95}});
    largest_gradient_norm = 1;
    steps_per_decay = 2000;
    unit = "tokens";
    units_per_sample = context_;
  }

  remat::Tensor loss(int64_t step) override { return loss_of(file_ ? samples(order_->indices(step)) : synthetic_); }

  void test() override {
    double total = 0;
    for (const int64_t first : run_.own_batches(training_samples_, all_samples_, batch_size)) {
      if (stop_requested()) break;
      std::vector<int64_t> indices;
      for (int64_t index = first; index < std::min(first + batch_size, all_samples_); ++index) indices.push_back(index);
      total += loss_of(samples(indices)).item<double>() * static_cast<double>(indices.size());
    }
    const auto totals = totals_of_test({total});
    if (!totals || all_samples_ == training_samples_) return;
    const double mean = (*totals)[0] / static_cast<double>(all_samples_ - training_samples_);
    std::cout << absl::StrFormat("test loss %.4f, perplexity %.2f (the last %d tokens)\n", mean, std::exp(mean),
                                 (all_samples_ - training_samples_) * context_);
  }

 private:
  void configure(const remat::NamedTensors& weights, bool on_bytes) {
    model_name = GetFlag(FLAGS_model);
    if (model_name.empty() && weights.size() > 0) {
      config_ = gpt_config_of(weights);
      model_name = absl::StrFormat("GPT-2 with %d layers of %d", config_.layers, config_.width);
    } else {
      if (model_name.empty()) model_name = run_.device.is_cuda() ? "gpt2" : "gpt2-tiny";
      config_ = gpt_config(model_name);
      config_.vocabulary = weights.size() > 0 ? gpt_config_of(weights).vocabulary : on_bytes ? 256 : config_.vocabulary;
    }
    config_.dropout = GetFlag(FLAGS_dropout);
    require(config_.dropout >= 0 && config_.dropout < 1, "--dropout must be at least 0 and below 1");
    context_ = GetFlag(FLAGS_context).value_or(config_.context);
    require(context_ > 0 && context_ <= config_.context, "--context must be from 1 to ", config_.context,
            " for this model");
  }

  void fit_vocabulary(int64_t stated, bool has_weights) {
    constexpr int64_t kMostPadding = 127;
    if (!has_weights) {
      config_.vocabulary = stated;
    } else if (stated > config_.vocabulary || stated + kMostPadding < config_.vocabulary) {
      std::cerr << "warning: " << GetFlag(FLAGS_data) << " has a vocabulary of " << stated << ", but the weights have "
                << config_.vocabulary << "; make it with their tokenizer\n";
    }
  }

  void split_file(const Run& run) {
    all_samples_ = std::max<int64_t>(file_->size() - 1, 0) / context_;
    require(all_samples_ > 0, GetFlag(FLAGS_data), " has ", file_->size(), " tokens, too few for a --context of ",
            context_);
    training_samples_ = samples_to_train_on(all_samples_);
    if (!run.batch) batch_size = run.batch_within(training_samples_, batch_size);
    steps_per_epoch = order_.emplace(training_samples_, batch_size, run.seed, "training samples", kFlagNames, run.share)
                          .steps_per_epoch();
  }

  remat::Tensor samples(std::vector<int64_t> indices) {
    for (int64_t& index : indices) index *= context_;
    return file_->windows(indices, context_ + 1, config_.vocabulary);
  }

  remat::Tensor loss_of(const remat::Tensor& tokens) const {
    const remat::Tensor given = tokens.narrow(1, 0, context_).to(run_.device);
    return gpt_->loss(given, tokens.narrow(1, 1, context_).to(run_.device));
  }

  Run run_;
  GptConfig config_{};
  std::shared_ptr<Gpt> gpt_;
  int64_t context_ = 0;
  remat::Tensor synthetic_;
  std::shared_ptr<TokenFile> file_ = token_file_of_flags();
  std::optional<ShuffledBatches> order_;
  int64_t training_samples_ = 0;
  int64_t all_samples_ = 0;
};

}  // namespace
}  // namespace examples

int main(int argc, char** argv) {
  return examples::run_training(argc, argv,
                                {"train_gpt [flags]: trains or fine-tunes GPT-2 under a memory budget.", __FILE__},
                                [](const examples::Run& run) { return std::make_unique<examples::GptTask>(run); });
}
