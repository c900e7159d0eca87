// Writes what check_against_pytorch.py compares: every op case, and training steps of whole ResNets.
#include <remat/base/check.h>

#include "common.h"
#include "support/models.h"
#include "support/op_cases.h"

ABSL_FLAG(std::string, device, "cpu+remat", "where to compute");

namespace remat::testing {
namespace {

using internal::concat;

void put(TensorFile& file, const std::string& name, const Tensor& tensor) {
  if (tensor.defined()) file.tensors.insert(name, tensor.detach().cpu().clone());
}

void put_all(TensorFile& file, const std::string& prefix, const NamedTensors& tensors) {
  for (const auto& [name, tensor] : tensors) put(file, prefix + name, tensor);
}

TensorFile dump_ops(Device device) {
  TensorFile file;
  for (const OpCase& op_case : op_cases()) {
    if (op_case.pytorch == nullptr) continue;
    file.metadata[op_case.name] = op_case.pytorch;
    const Tensors inputs = make_inputs(op_case, kFloat32);
    const OpRun run = run_case(op_case, inputs, device, [&] { evict_all(device); });
    put(file, concat(op_case.name, "/output"), run.output);
    put(file, concat(op_case.name, "/output_grad"), run.output_grad);
    for (size_t i = 0; i < inputs.size(); ++i) {
      put(file, concat(op_case.name, "/input", i), inputs[i]);
      put(file, concat(op_case.name, "/grad", i), run.input_grads[i]);
    }
  }
  return file;
}

TensorFile dump_optimizers(Device device) {
  TensorFile file;
  const Tensor start = randn({5, 7});
  const Tensor grads = randn({4, 5, 7});
  put(file, "start", start);
  put(file, "grads", grads);
  const auto add = [&](const std::string& pytorch, auto make) {
    const Tensor weight = start.clone().to(device).requires_grad_();
    auto optimizer = make(Tensors{weight});
    for (int64_t step = 0; step < grads.size(0); ++step) {
      weight.mutable_grad() = grads[step].to(device);
      optimizer.step();
    }
    put(file, pytorch, weight);
  };
  add("SGD(x, 0.1, momentum=0.9, dampening=0.3, weight_decay=0.2)", [](const Tensors& x) {
    return optim::SGD(x, {.lr = 0.1, .momentum = 0.9, .dampening = 0.3, .weight_decay = 0.2});
  });
  add("SGD(x, 0.1, momentum=0.9, nesterov=True)",
      [](const Tensors& x) { return optim::SGD(x, {.lr = 0.1, .momentum = 0.9, .nesterov = true}); });
  add("Adam(x, 0.1, weight_decay=0.2)",
      [](const Tensors& x) { return optim::Adam(x, {.lr = 0.1, .weight_decay = 0.2}); });
  add("AdamW(x, 0.1, betas=(0.8, 0.9))", [](const Tensors& x) {
    return optim::AdamW(x, {.lr = 0.1, .betas = {0.8, 0.9}});
  });
  return file;
}

TensorFile dump_training_step(const std::string& model, bool bf16, Device device) {
  TensorFile file;
  manual_seed(0);
  Training training(examples::resnet_config(model), device);
  const examples::Batch batch = examples::synthetic_batch({8, 3, 64, 64}, 1000);
  put(file, "images", batch.images);
  put(file, "labels", batch.labels);
  put_all(file, "before/", training.model.state_dict());
  const AutocastGuard autocast(bf16);
  const Tensor logits = training.model.forward(batch.images.to(device));
  const Tensor loss = cross_entropy(logits, batch.labels.to(device));
  evict_all(device);
  loss.backward();
  training.sgd.step();
  put(file, "logits", logits.to(kFloat32));
  put(file, "loss", loss);
  put_all(file, "after/", training.model.state_dict());
  return file;
}

int dump(const std::vector<std::string>& arguments) {
  const std::filesystem::path folder = arguments[0];
  const Device device = absl::GetFlag(FLAGS_device);
  save_safetensors(dump_ops(device), folder / "ops");
  save_safetensors(dump_optimizers(device), folder / "optimizers");
  for (const char* model : {"resnet18", "resnet50"}) {
    save_safetensors(dump_training_step(model, false, device), folder / concat(model, "-fp32"));
  }
  save_safetensors(dump_training_step("resnet18", true, device), folder / "resnet18-bf16");
  return 0;
}

}  // namespace
}  // namespace remat::testing

int main(int argc, char** argv) {
  return examples::run_program(argc, argv,
                               {"dump_cases FOLDER [flags]: writes results to compare with PyTorch.", __FILE__, 1},
                               remat::testing::dump);
}
