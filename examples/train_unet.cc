// Trains a U-Net to label each pixel, under a memory budget.
#include <absl/strings/str_format.h>

#include <algorithm>
#include <iostream>

#include "data/image_data.h"
#include "data/shapes.h"
#include "models/unet.h"
#include "training/trainer.h"

ABSL_FLAG(std::string, model, "",
          "unet, or unet-small with an eighth of the channels (default: unet on a GPU, unet-small on the CPU)");
ABSL_FLAG(std::string, data, "synthetic",
          "a folder that holds the folders images and masks, or \"synthetic\" for drawn shapes");
ABSL_FLAG(int64_t, classes, 2, "in the masks of a folder; with 2, any level above 0 is the object");
ABSL_FLAG(std::optional<int64_t>, image_size, std::nullopt, "a multiple of 16 (default: 256 on a GPU, 64 on the CPU)");
ABSL_FLAG(int64_t, image_bits, 0, examples::kImageBitsHelp);

namespace examples {
namespace {

using absl::GetFlag;

bool has_labels(const Batch& on_host) {
  if (remat::is_dry_run()) return true;
  // The first pixel nearly always answers.
  if (on_host.labels[0][0][0].item<int64_t>() != kUnlabelled) return true;
  const std::vector<int64_t> labels = on_host.labels.to_vector<int64_t>();
  return std::any_of(labels.begin(), labels.end(), [](int64_t label) { return label != kUnlabelled; });
}

class UNetTask final : public Task {
 public:
  explicit UNetTask(const Run& run) : run_(run), normalize_(run.device, run.input_dtype()) {
    const bool on_gpu = run.device.is_cuda();
    model_name = !GetFlag(FLAGS_model).empty() ? GetFlag(FLAGS_model) : on_gpu ? "unet" : "unet-small";
    require(model_name == "unet" || model_name == "unet-small", "there is no model \"", model_name,
            "\"; choose unet or unet-small");
    const int64_t side = GetFlag(FLAGS_image_size).value_or(on_gpu ? 256 : 64);
    require(side > 0 && side <= 16384 && side % UNet::kSideUnit == 0,
            "--image-size must be a multiple of 16, up to 16384");
    batch_size = run.batch.value_or(on_gpu ? 32 : 8);
    open_data(run, side);
    steps_per_epoch = train_->steps_per_epoch();
    settings["--data"] = absl::StrFormat("%s, %d px, %d classes", train_->fingerprint(), side, classes_);
    digest_data = train_->digest();

    model = std::make_shared<UNet>(classes_, model_name == "unet" ? 64 : 8);
    if (!run.weights.empty()) load_all_but_new_head(*model, remat::load_weights(run.weights), run.weights, "head.");
    optimizer = std::make_unique<remat::optim::AdamW>(model->parameters(), run.lr.value_or(2e-3));
    warm_up_steps = 10;
  }

  remat::Tensor loss(int64_t step) override {
    const Batch on_host = train_->training_batch(step);
    // The mean over no pixels is NaN, which would pass for divergence. Their sum is 0.
    const auto reduction = has_labels(on_host) ? remat::Reduction::Mean : remat::Reduction::Sum;
    const Batch batch = normalize_(on_host);
    return remat::cross_entropy(model->forward(batch.images), batch.labels,
                                {.ignore_index = kUnlabelled, .reduction = reduction});
  }

  double seconds_waited_for_data() const override { return train_->seconds_waited(); }

  void test() override {
    if (!test_) return;
    std::vector<double> overlaps(static_cast<size_t>(classes_));
    std::vector<double> unions(overlaps.size());
    for (const int64_t first : run_.own_batches(0, test_->size(), batch_size)) {
      if (stop_requested()) break;
      const Batch bytes = test_->test_batch(first);
      if (!bytes.images.defined()) continue;
      const std::vector<size_t> found = model->forward(normalize_(bytes).images).argmax(1).to_vector<size_t>();
      const std::vector<size_t> wanted = bytes.labels.to_vector<size_t>();
      for (size_t pixel = 0; pixel < found.size(); ++pixel) {
        if (wanted[pixel] == kUnlabelled) continue;
        ++unions[wanted[pixel]];
        ++(found[pixel] == wanted[pixel] ? overlaps : unions)[found[pixel]];
      }
    }
    overlaps = totals_of_test(overlaps).value_or(std::vector<double>());
    unions = totals_of_test(unions).value_or(std::vector<double>());
    double total = 0;
    double present = 0;
    for (size_t label = 0; label < unions.size(); ++label) {
      total += overlaps[label] / std::max(unions[label], 1.0);
      present += std::min(unions[label], 1.0);
    }
    if (present > 0) std::cout << absl::StrFormat("test mean IoU %.2f%%\n", 100 * total / present);
  }

 private:
  void open_data(const Run& run, int64_t side) {
    if (GetFlag(FLAGS_data) == "synthetic") {
      classes_ = kShapeClasses;
      train_.emplace(drawn_shapes(128 * batch_size * run.share.ranks, side, run.seed), batch_size, run.seed, kFlagNames,
                     run.share);
      test_.emplace(drawn_shapes(64, side, ~run.seed), batch_size, run.seed, kFlagNames, run.share);
      return;
    }
    classes_ = GetFlag(FLAGS_classes);
    const Splits splits = find_splits(GetFlag(FLAGS_data));
    SampleSource source = segmented_images(splits.train, classes_, side, depth_, kFlagNames);
    announce(depth_);
    if (!run.batch) batch_size = run.batch_within(std::ssize(source.names), batch_size);
    train_.emplace(std::move(source), batch_size, run.seed, kFlagNames, run.share);
    if (splits.test)
      test_.emplace(segmented_images(*splits.test, classes_, side, depth_, kFlagNames), batch_size, run.seed,
                    kFlagNames, run.share);
  }

  Run run_;
  ImageNormalizer normalize_;
  ImageDepth depth_{GetFlag(FLAGS_image_bits), kFlagNames};
  int64_t classes_ = 0;
  std::optional<ImageLoader> train_;
  std::optional<ImageLoader> test_;
};

}  // namespace
}  // namespace examples

int main(int argc, char** argv) {
  return examples::run_training(
      argc, argv, {"train_unet [flags]: trains a U-Net to segment images under a memory budget.", __FILE__},
      [](const examples::Run& run) { return std::make_unique<examples::UNetTask>(run); });
}
