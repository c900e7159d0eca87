// Trains a TreeLSTM to evaluate expressions, under a memory budget. Each step has another tree, so no step repeats.
#include <absl/strings/str_format.h>

#include "data/expressions.h"
#include "training/trainer.h"

ABSL_FLAG(int64_t, leaves, 64, "the most digits in an expression; each step draws from 2 to this");
ABSL_FLAG(int64_t, width, 256, "of each node's state");

namespace examples {
namespace {

using absl::GetFlag;

class TreeTask final : public Task {
 public:
  explicit TreeTask(const Run& run) : run_(run) {
    require(leaves_ >= 2 && leaves_ <= 100'000, "--leaves must be from 2 to 100000");
    require(GetFlag(FLAGS_width) > 0 && GetFlag(FLAGS_width) <= 1'000'000, "--width must be from 1 to 1000000");
    model_name = absl::StrFormat("a TreeLSTM of width %d", GetFlag(FLAGS_width));
    model = lstm_ = std::make_shared<TreeLstm>(Expressions::kDigits, Expressions::kOperators, GetFlag(FLAGS_width));
    if (!run.weights.empty()) load_all_but_new_head(*model, remat::load_weights(run.weights), run.weights);
    optimizer = std::make_unique<remat::optim::Adam>(model->parameters(), run.lr.value_or(3e-3));
    largest_gradient_norm = 1;
    steps_per_decay = 500;
    batch_size = run.batch.value_or(run.device.is_cuda() ? 256 : 32);
    endless_steps = 200;
    unit = "trees";
    settings["--leaves"] = std::to_string(leaves_);
  }

  remat::Tensor loss(int64_t step) override {
    const auto [logits, values] = evaluate(step);
    return remat::cross_entropy(logits, values);
  }

  void test() override {
    constexpr int64_t kTrees = 16;
    int64_t correct = 0;
    for (int64_t unseen = -kTrees; unseen < 0; ++unseen) {
      if (stop_requested()) break;
      const auto [logits, values] = evaluate(unseen);
      correct += (logits.argmax(1) == values).sum().item<int64_t>();
    }
    print_accuracy(correct, kTrees * batch_size);
  }

 private:
  // The logits and the right answers.
  std::pair<remat::Tensor, remat::Tensor> evaluate(int64_t step) const {
    StepRandom random(run_.seed, step, run_.share.rank);
    // A dry run sizes the largest tree.
    const int64_t leaves = remat::is_dry_run() ? leaves_ : 2 + random.below(leaves_ - 1);
    const Expressions batch = random_expressions(leaves, batch_size, random);
    return {lstm_->evaluate(batch.tree, batch.digits.to(run_.device)), batch.values.to(run_.device)};
  }

  Run run_;
  const int64_t leaves_ = GetFlag(FLAGS_leaves);
  std::shared_ptr<TreeLstm> lstm_;
};

}  // namespace
}  // namespace examples

int main(int argc, char** argv) {
  return examples::run_training(argc, argv,
                                {"train_tree [flags]: trains a TreeLSTM, whose shape differs at every step.", __FILE__},
                                [](const examples::Run& run) { return std::make_unique<examples::TreeTask>(run); });
}
