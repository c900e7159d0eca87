// Fine-tunes a model of the Llama family under a memory budget.
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include <cmath>
#include <filesystem>
#include <iostream>
#include <numeric>

#include "common.h"
#include "flag_values.h"
#include "models/llama_folder.h"
#include "training/token_data.h"
#include "training/trainer.h"

ABSL_FLAG(std::string, model, "",
          "a Hugging Face folder; or llama-tiny, llama-1b, llama-3b or llama-8b for that shape with random weights "
          "(default: the folder in --weights; else llama-1b on a GPU, llama-tiny on the CPU)");
ABSL_FLAG(std::string, data, "synthetic",
          "a file from tools/make_tokens.py, or other tokens; or \"synthetic\" for one random batch");
ABSL_FLAG(std::string, format, "",
          "for a file with no header: bytes or tokens, or tokens16, tokens32 or tokens64 to state their width");
ABSL_FLAG(std::optional<int64_t>, length, std::nullopt, "tokens in a sample (default: 2048 on a GPU, 256 on the CPU)");
ABSL_FLAG(int64_t, lora, 0, "train adapters of this rank, and leave the weights frozen; 0 trains the weights");
ABSL_FLAG(double, lora_alpha, 8, "an adapter counts this over its rank times");
ABSL_FLAG(int64_t, accumulate, 1, "add up the gradients of this many batches for each step");
ABSL_FLAG(std::string, weight_dtype, "",
          "bf16 or fp32, for the weights and their optimizer state (default: as --dtype with --lora, else fp32)");
ABSL_FLAG(int64_t, sample, 0, "at the end, print up to this many tokens that the model writes");
ABSL_FLAG(double, temperature, 0, "of the sample; 0 takes the likeliest tokens");

namespace examples {
namespace {

using absl::GetFlag;
using remat::Tensor;

// Empty if the model is one of the named shapes.
std::string model_folder(const std::string& weights) {
  const std::string model = GetFlag(FLAGS_model);
  if (named_llama_config(model)) return "";
  const std::string& folder = model.empty() ? weights : model;
  require(folder.empty() || std::filesystem::is_directory(folder), "there is no folder ", folder,
          "; give --model a folder with a config.json, or llama-tiny, llama-1b, llama-3b or llama-8b");
  require(folder.empty() || !holds_adapter(folder), folder,
          " holds an adapter; give it as --weights, and its model as --model");
  return folder;
}

// --save names a folder here, and the model's folder holds more than weights.
void name_own_files(RunFiles& files) {
  for (const std::string& folder : {model_folder(files.weights), files.weights}) {
    if (!std::filesystem::is_directory(folder)) continue;
    for (const std::string& path : files_of_llama(folder)) files.other_inputs.push_back({"the model's", path});
  }
  const NamedPath save = std::exchange(files.save, {});
  if (save.path.empty()) return;
  std::error_code error;
  std::filesystem::create_directories(save.path, error);
  require(!error, "--save: cannot make the folder ", save.path, ": ", error.message());
  for (const std::string& path : files_to_save(save.path, GetFlag(FLAGS_lora) > 0))
    files.accounts.push_back({save.name, path});
}

void check_own_flags() {
  constexpr int64_t kMost = 1 << 16;
  require(GetFlag(FLAGS_lora) >= 0 && GetFlag(FLAGS_lora) <= kMost, "--lora must be from 0 to ", kMost);
  require(GetFlag(FLAGS_lora_alpha) > 0 && std::isfinite(GetFlag(FLAGS_lora_alpha)),
          "--lora-alpha must be above 0 and finite");
  require(GetFlag(FLAGS_accumulate) > 0 && GetFlag(FLAGS_accumulate) <= kMost, "--accumulate must be from 1 to ",
          kMost);
  require(GetFlag(FLAGS_sample) >= 0, "--sample cannot be negative");
  require(GetFlag(FLAGS_temperature) == 0 || GetFlag(FLAGS_temperature) >= 1e-6,
          "--temperature must be 0, or at least 1e-6");
}

remat::DType weight_dtype(const Run& run) {
  const std::string name = GetFlag(FLAGS_weight_dtype);
  if (name.empty()) return GetFlag(FLAGS_lora) > 0 ? run.input_dtype() : remat::kFloat32;
  const std::string precision = precision_of(name, run.device);
  require(precision == "fp32" || (precision == "bf16" && run.precision == "bf16"),
          "--weight-dtype must be fp32, or bf16 with --dtype bf16");
  return dtype_of(precision);
}

void check_tokens_for(const LlamaConfig& config, const std::string& folder, const TokenFile& file) {
  const std::string path = GetFlag(FLAGS_data);
  require(!file.is_text() || folder.empty() || GetFlag(FLAGS_format) == "bytes", path,
          " holds no tokens; make them with: python tools/make_tokens.py --tokenizer ", folder, " ", path,
          " --output FILE");
  const int64_t vocabulary = file.vocabulary().value_or(config.vocabulary);
  const std::string mismatch =
      concat(path, " was made by a tokenizer of ", vocabulary, " tokens, but the model has ", config.vocabulary);
  require(vocabulary <= config.vocabulary, mismatch);
  // Models pad their vocabularies a little.
  if (!folder.empty() && vocabulary < config.vocabulary / 100 * 99) std::cerr << "warning: " << mismatch << '\n';
  if (!file.doubt().empty()) std::cerr << "warning: " << file.doubt() << '\n';
}

// A base model knows only the end of a text, while a chat template may end its turns in another token. This makes the
// model stop at the file's end tokens too. A whole model is saved with them. But transformers gives an adapter the end
// tokens of its base model, so an adapter has to learn to write one of those next.
EndTarget adopt_end_tokens(LlamaConfig& config, TokenFile& file) {
  static const std::vector<int64_t> of_file = file.end_tokens();
  const std::vector<int64_t> own = config.end_tokens;
  std::vector<int64_t> added;
  std::ranges::copy_if(of_file, std::back_inserter(added),
                       [&](int64_t token) { return std::ranges::count(own, token) == 0; });
  std::ranges::copy(added, std::back_inserter(config.end_tokens));
  const bool teaches = GetFlag(FLAGS_lora) > 0 && !own.empty();
  for (const int64_t token : added) {
    std::cout << "The data ends in " << file.text_of({token}) << ", which is no eos_token_id of the model, so "
              << (teaches ? concat("the adapter learns to write ", file.text_of({own[0]}), " after it\n")
                          : "it is added\n");
  }
  return teaches ? EndTarget{added, own[0]} : EndTarget{};
}

class LlamaTask final : public Task {
 public:
  explicit LlamaTask(const Run& run) : run_(run), folder_(model_folder(run.weights)) {
    check_own_flags();
    LlamaConfig config = configure();
    batch_size = run.batch.value_or(run_.device.is_cuda() ? 4 : 2);
    batches_per_step = GetFlag(FLAGS_accumulate);
    settings = {{"--data", "synthetic"},
                {"--length", std::to_string(length_)},
                {"--accumulate", std::to_string(batches_per_step)},
                {"--lora", std::to_string(GetFlag(FLAGS_lora))},
                {"--lora-alpha", absl::StrFormat("%.9g", GetFlag(FLAGS_lora_alpha))},
                {"--weight-dtype", remat::dtype_name(weight_dtype(run))}};
    if (file_ == nullptr) {
      synthetic_ = remat::randint(config.vocabulary, {batch_size, length_ + 1});
    } else {
      check_tokens_for(config, folder_, *file_);
      pack_and_split(run, adopt_end_tokens(config, *file_));
    }
    require(GetFlag(FLAGS_sample) == 0 || (file_ != nullptr && file_->has_texts()),
            "--sample needs --data from tools/make_tokens.py, which holds the tokens' texts");
    build_model(run, config);

    const double rate = llama_->lora() ? 2e-4 : folder_.empty() && run.weights.empty() ? 6e-4 : 2e-5;
    optimizer = std::make_unique<remat::optim::AdamW>(
        llama_->trained_parameters(), remat::optim::AdamWOptions{.lr = run.lr.value_or(rate), .weight_decay = 0});
    checkpoints_trained_only = true;
    largest_gradient_norm = 1;
    warm_up_steps = 10;
    steps_per_decay = 2000;
    unit = "tokens";
    units_per_sample = length_;
  }

  // Each batch counts by its targets, so that a step is the same however it is cut into batches and ranks.
  void for_each_loss(int64_t step, const std::function<void(const Tensor&)>& use) override {
    std::vector<PackedBatch> batches;
    int64_t learned = 0;
    const std::vector<int64_t> rows = order_ ? order_->indices(step) : std::vector<int64_t>();
    for (int64_t i = 0; i < batches_per_step; ++i) {
      batches.push_back(
          order_ ? batch_of({rows.begin() + i * batch_size, rows.begin() + (i + 1) * batch_size})
                 : PackedBatch{synthetic_.narrow(1, 0, length_), synthetic_.narrow(1, 1, length_), {}, {}, 1});
      learned += batches.back().learned;
    }
    const double learned_by_a_rank = dist::all_reduce(static_cast<double>(learned), dist::ReduceOp::AVG);
    for (const PackedBatch& batch : batches)
      use(model->scoped([&] { return loss_of(batch); }) * (static_cast<double>(batch.learned) / learned_by_a_rank));
  }

  void test() override {
    double total = 0;
    int64_t learned = 0;
    for (const int64_t first : run_.own_batches(training_rows_, all_rows_, batch_size)) {
      if (stop_requested()) break;
      std::vector<int64_t> rows(static_cast<size_t>(std::min(batch_size, all_rows_ - first)));
      std::iota(rows.begin(), rows.end(), first);
      const PackedBatch batch = batch_of(rows);
      total += loss_of(batch).item<double>() * static_cast<double>(batch.learned);
      learned += batch.learned;
    }
    const auto totals = totals_of_test({total, static_cast<double>(learned)});
    if (!totals || (*totals)[1] == 0) return;
    const double mean = (*totals)[0] / (*totals)[1];
    std::cout << absl::StrFormat("test loss %.4f, perplexity %.2f (%.0f held-out tokens)\n", mean, std::exp(mean),
                                 (*totals)[1]);
  }

  // It goes on from the start of the last row: in a chat from the first question, and in a text from a few words.
  void show_sample() override {
    constexpr int64_t kTextPrompt = 16;
    if (GetFlag(FLAGS_sample) == 0) return;
    const PackedBatch row = batch_of({all_rows_ - 1});
    const int64_t question = (row.targets >= 0).argmax().item<int64_t>() + 1;
    const int64_t length = question > 1 ? question : std::min(kTextPrompt, (row.documents == 0).sum().item<int64_t>());
    const std::vector<int64_t> prompt = row.tokens[0].narrow(0, 0, length).to_vector<int64_t>();
    std::cout << "\nGiven:\n" << file_->text_of(prompt) << "\nthe model writes:\n" << std::flush;
    std::cout << file_->text_of(llama_->generate(prompt, GetFlag(FLAGS_sample), GetFlag(FLAGS_temperature))) << '\n';
  }

  void save(const std::string& path) const override { save_llama(*llama_, path, folder_); }

 private:
  LlamaConfig configure() {
    model_name =
        GetFlag(FLAGS_model).empty() ? run_.device.is_cuda() ? "llama-1b" : "llama-tiny" : GetFlag(FLAGS_model);
    const int64_t stated_vocabulary = (file_ != nullptr ? file_->vocabulary() : std::nullopt).value_or(256);
    LlamaConfig config =
        folder_.empty() ? named_llama_config(model_name, stated_vocabulary).value() : read_llama_config(folder_);
    if (!folder_.empty())
      model_name = concat(config.family, " with ", config.windows.size(), " layers of ", config.width);
    if (!config.unknown_settings.empty())
      std::cerr << "warning: these settings in config.json are unknown, and have no effect: "
                << absl::StrJoin(config.unknown_settings, ", ") << '\n';
    length_ = GetFlag(FLAGS_length).value_or(std::min<int64_t>(config.context, run_.device.is_cuda() ? 2048 : 256));
    require(length_ > 0 && length_ <= kMostSamples, "--length must be from 1 to ", kMostSamples);
    if (length_ > config.context && config.rope.type == "default")
      std::cerr << "warning: --length " << length_ << " is beyond the model's max_position_embeddings, "
                << config.context << '\n';
    return config;
  }

  void pack_and_split(const Run& run, const EndTarget& end) {
    static PackedDocuments documents(file_, length_, end);
    documents_ = &documents;
    all_rows_ = documents.size();
    require(all_rows_ > 0, GetFlag(FLAGS_data), " has nothing to learn");
    std::cout << file_->size() << " tokens in " << GetFlag(FLAGS_data) << " make " << all_rows_ << " samples of "
              << length_ << '\n';
    training_rows_ = samples_to_train_on(all_rows_);
    if (!run.batch) batch_size = run.batch_within(training_rows_ / batches_per_step, batch_size);
    ArgumentNames names = kFlagNames;
    if (batches_per_step > 1) names.batch_size = "--batch or --accumulate";
    steps_per_epoch =
        order_.emplace(training_rows_, batch_size * batches_per_step, run.seed, "training samples", names, run.share)
            .steps_per_epoch();
    settings["--data"] = file_->fingerprint();
    digest_data = [file = file_] { return file->digest(); };
  }

  void build_model(const Run& run, const LlamaConfig& config) {
    model = llama_ = std::make_shared<Llama>(config, run_.device, weight_dtype(run));
    const bool has_adapters = GetFlag(FLAGS_lora) > 0;
    // --weights may hold only adapters, which go on top of the model's own weights.
    const bool needs_own_weights = run.weights.empty() || (has_adapters && run.weights != folder_);
    if (needs_own_weights && folder_.empty()) llama_->initialize();
    if (has_adapters) llama_->add_adapters({GetFlag(FLAGS_lora), GetFlag(FLAGS_lora_alpha)});
    if (remat::is_dry_run()) return;
    std::vector<std::string> files;
    for (const std::string& path : {needs_own_weights ? folder_ : "", run.weights}) {
      if (path.empty()) continue;
      if (holds_unused_shards(path))
        std::cerr << "warning: " << path
                  << " holds two sets of weights; like transformers, this takes model.safetensors and not the shards\n";
      load_llama(*llama_, path);
      std::cout << "Loaded " << path << '\n';
      std::ranges::copy(remat::files_of_weights(weights_of_llama(path)), std::back_inserter(files));
    }
    // The checkpoint will not hold them, so it must know them again. It may be its own --weights.
    const std::string checkpoint = flag_if_any("checkpoint");
    std::erase_if(files, [&](const std::string& path) {
      std::error_code absent;
      return std::filesystem::equivalent(path, checkpoint, absent);
    });
    if (has_adapters && !checkpoint.empty()) settings["the frozen weights"] = digest_of("", files).contents;
  }

  PackedBatch batch_of(const std::vector<int64_t>& rows) const {
    return documents_->rows(rows, llama_->config().vocabulary);
  }

  Tensor loss_of(const PackedBatch& batch) const {
    LlamaInput input{batch.tokens.to(run_.device)};
    if (file_ != nullptr && !documents_->has_one_document_a_row()) {
      input.positions = batch.positions.to(run_.device);
      input.documents = batch.documents.to(run_.device);
    }
    return llama_->loss(input, batch.targets.to(run_.device));
  }

  Run run_;
  std::string folder_;
  std::shared_ptr<Llama> llama_;
  int64_t length_ = 0;
  Tensor synthetic_;
  std::shared_ptr<TokenFile> file_ = token_file_of_flags();
  PackedDocuments* documents_ = nullptr;  // the file's, which is packed once
  std::optional<ShuffledBatches> order_;
  int64_t training_rows_ = 0;
  int64_t all_rows_ = 0;
};

}  // namespace
}  // namespace examples

int main(int argc, char** argv) {
  return examples::run_training(
      argc, argv, {"train_llama [flags]: fine-tunes a model of the Llama family under a memory budget.", __FILE__},
      [](const examples::Run& run) { return std::make_unique<examples::LlamaTask>(run); }, examples::name_own_files);
}
