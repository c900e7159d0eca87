// Trains or fine-tunes a ResNet under a memory budget.
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include <iostream>

#include "data/image_data.h"
#include "models/resnet.h"
#include "training/trainer.h"

constexpr const char* kFashionMnist = "/usr/share/datasets/fashion-mnist";

ABSL_FLAG(std::string, model, "",
          "resnet20, resnet18, resnet50, resnet152 or resnet1202 (default: that of --weights, else resnet20)");
ABSL_FLAG(
    std::string, data, kFashionMnist,
    "a folder of class folders of JPEG and PNG files; a folder of IDX files like Fashion-MNIST's, gzipped or not; or "
    "\"synthetic\" for one random batch");
ABSL_FLAG(std::optional<int64_t>, image_size, std::nullopt,
          "of crops or synthetic images (default: 32 for resnet20 and resnet1202, else 224)");
ABSL_FLAG(int64_t, image_bits, 0, examples::kImageBitsHelp);
ABSL_FLAG(bool, freeze, false, "train the last layer alone");

namespace examples {
namespace {

using absl::GetFlag;

class ResNetTask final : public Task {
 public:
  explicit ResNetTask(const Run& run) : run_(run), normalize_(run.device, run.input_dtype()) {
    require(GetFlag(FLAGS_image_size).value_or(1) > 0 && GetFlag(FLAGS_image_size).value_or(1) <= 16384,
            "--image-size must be from 1 to 16384");
    const remat::NamedTensors weights = run.weights.empty() ? remat::NamedTensors() : remat::load_weights(run.weights);
    const bool from_weights = GetFlag(FLAGS_model).empty() && !run.weights.empty();
    model_name = GetFlag(FLAGS_model).empty() ? "resnet20" : GetFlag(FLAGS_model);
    ResNetConfig config = from_weights ? resnet_config_of(weights) : resnet_config(model_name);
    if (from_weights) model_name = "resnet" + std::to_string(config.depth());
    batch_size = run.batch.value_or(128);
    open_data(GetFlag(FLAGS_data), config);

    model = std::make_shared<ResNet>(config);
    if (!run.weights.empty()) load_all_but_new_head(*model, weights, run.weights, "fc.");
    for (const auto& [name, parameter] : model->named_parameters())
      parameter.requires_grad_(!GetFlag(FLAGS_freeze) || name.starts_with("fc."));
    if (GetFlag(FLAGS_freeze)) settings["--freeze"] = "true";
    if (!run.weights.empty()) warm_up_steps = 5;
    optimizer = std::make_unique<remat::optim::SGD>(
        model->parameters(),
        remat::optim::SGDOptions{
            .lr = run.lr.value_or(run.weights.empty() ? 0.1 : 0.01), .momentum = 0.9, .weight_decay = 5e-4});
  }

  remat::Tensor loss(int64_t step) override {
    const Batch batch = training_batch_(step);
    return remat::cross_entropy(model->forward(batch.images).to(remat::kFloat32), batch.labels);
  }

  double seconds_waited_for_data() const override { return photos_ ? photos_->seconds_waited() : 0; }

  void test() override {
    int64_t correct = 0;
    int64_t seen = 0;
    for (const int64_t first : run_.own_batches(0, test_size_, batch_size)) {
      if (stop_requested()) break;
      const Batch batch = test_batch_(first);
      if (!batch.images.defined()) continue;
      correct += (model->forward(batch.images).argmax(1) == batch.labels).sum().item<int64_t>();
      seen += batch.labels.numel();
    }
    print_accuracy(correct, seen);
  }

 private:
  void open_data(const std::string& data, ResNetConfig& config) {
    const int64_t side = GetFlag(FLAGS_image_size).value_or(config.small_images ? 32 : 224);
    if (data == "synthetic") {
      const Batch batch = synthetic_batch({batch_size, config.in_channels, side, side}, config.classes)
                              .to(run_.device, run_.input_dtype());
      training_batch_ = [batch](int64_t /*step*/) { return batch; };
      settings["--data"] = absl::StrFormat("synthetic, %d px", side);
      return;
    }
    require(data != kFashionMnist || std::filesystem::exists(data), "Fashion-MNIST is not in ", data,
            "; install the package dataset-fashion-mnist, or use --data DIR or --data synthetic");
    const Splits splits = find_splits(data);
    const std::vector<std::string> classes = find_classes(splits.train);
    classes.empty() ? open_idx_files(data, config) : open_class_folders(splits, classes, side, config);
  }

  void open_idx_files(const std::string& folder, ResNetConfig& config) {
    std::shared_ptr<GreyImages> train;
    try {
      train = std::make_shared<GreyImages>(folder, Split::kTrain);
    } catch (const remat::Error& error) {
      throw remat::Error(std::string(error.what()) + "; nor does the folder have class folders of JPEG or PNG files");
    }
    require(!GetFlag(FLAGS_image_size), "--image-size does not go with IDX files");
    const auto order = std::make_shared<ShuffledBatches>(train->size(), batch_size, run_.seed, "training images",
                                                         kFlagNames, run_.share);
    steps_per_epoch = order->steps_per_epoch();
    training_batch_ = [=, this](int64_t step) {
      return train->shifted_batch(order->indices(step), {run_.seed, step, run_.share.rank})
          .to(run_.device, run_.input_dtype());
    };
    if (!run_.by_steps) {
      const auto test = std::make_shared<GreyImages>(folder, Split::kTest);
      test_size_ = test->size();
      test_batch_ = [=, this](int64_t first) {
        return test->test_batch(first, batch_size).to(run_.device, run_.input_dtype());
      };
    }
    config.small_images = true;
    config.in_channels = 1;
    config.classes = std::max<int64_t>(train->classes(), 10);
    settings["--data"] = train->fingerprint();
    digest_data = [train] { return train->digest(); };
  }

  void open_class_folders(const Splits& splits, const std::vector<std::string>& classes, int64_t side,
                          ResNetConfig& config) {
    constexpr size_t kListed = 20;
    require(classes.size() > 1, splits.train.string(), " has only one class folder, ", classes[0]);
    SampleSource source = classified_images(splits.train, classes, side, depth_);
    announce(depth_);
    std::cout << source.names.size() << " images in " << classes.size() << " classes: "
              << absl::StrJoin(classes.begin(),
                               classes.begin() + static_cast<ptrdiff_t>(std::min(kListed, classes.size())), ", ")
              << (classes.size() > kListed ? ", ...\n" : "\n");
    batch_size = run_.batch.value_or(run_.batch_within(std::ssize(source.names), 32));
    photos_.emplace(std::move(source), batch_size, run_.seed, kFlagNames, run_.share);
    steps_per_epoch = photos_->steps_per_epoch();
    training_batch_ = [this](int64_t step) { return normalize_(photos_->training_batch(step)); };
    if (splits.test) {
      const auto test = std::make_shared<ImageLoader>(classified_images(*splits.test, classes, side, depth_),
                                                      batch_size, run_.seed, kFlagNames, run_.share);
      test_size_ = test->size();
      test_batch_ = [=, this](int64_t first) { return normalize_(test->test_batch(first)); };
    }
    config.classes = std::ssize(classes);
    settings["--data"] = absl::StrFormat("%s, %d px", photos_->fingerprint(), side);
    digest_data = photos_->digest();
  }

  Run run_;
  ImageNormalizer normalize_;
  ImageDepth depth_{GetFlag(FLAGS_image_bits), kFlagNames};
  std::optional<ImageLoader> photos_;
  std::function<Batch(int64_t step)> training_batch_;
  std::function<Batch(int64_t first)> test_batch_;
  int64_t test_size_ = 0;
};

}  // namespace
}  // namespace examples

int main(int argc, char** argv) {
  return examples::run_training(
      argc, argv, {"train_resnet [flags]: trains or fine-tunes a ResNet under a memory budget.", __FILE__},
      [](const examples::Run& run) { return std::make_unique<examples::ResNetTask>(run); });
}
