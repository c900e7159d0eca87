// run_published KIND WEIGHTS FOLDER: loads a "resnet", a "gpt" or a "llama", runs it on FOLDER/input, and writes
// FOLDER/output and FOLDER/saved, for the tests that compare them with PyTorch's.
#include "common.h"
#include "models/gpt.h"
#include "models/llama_folder.h"
#include "models/resnet.h"

ABSL_FLAG(std::string, device, "cpu+remat", "where to compute");

namespace {

// The logits and a continuation of the tokens as plain text, and the loss and the gradients as packed documents.
int run_llama(const std::string& source, const std::string& folder, remat::Device device) {
  examples::Llama model(examples::read_llama_config(source), device, remat::kFloat32);
  examples::load_llama(model, source);
  const remat::NamedTensors input = remat::load_safetensors(folder + "/input").tensors;
  const auto given = [&](const char* name) { return input[name].to(device); };
  remat::TensorFile output;
  output.tensors.insert("logits", model.forward(given("tokens")).detach());
  output.tensors.insert("generated", remat::tensor(model.generate(input["tokens"][0].to_vector<int64_t>(), 8, 0)));
  if (input.contains("targets")) {
    output.tensors
        .insert("loss", model.loss({given("tokens"), given("positions"), given("documents")}, given("targets")))
        .backward();
    for (const auto& [name, parameter] : model.named_parameters()) output.tensors.insert(name, parameter.grad());
    examples::save_llama(model, folder + "/saved", source);
  }
  remat::save_safetensors(output, folder + "/output");
  return 0;
}

int run(const std::vector<std::string>& arguments) {
  const remat::Device device = absl::GetFlag(FLAGS_device);
  if (arguments[0] == "llama") return run_llama(arguments[1], arguments[2], device);
  const bool is_gpt = arguments[0] == "gpt";
  const remat::NamedTensors weights =
      is_gpt ? examples::read_gpt_weights(arguments[1]) : remat::load_weights(arguments[1]);
  const auto gpt = is_gpt ? std::make_shared<examples::Gpt>(examples::gpt_config_of(weights)) : nullptr;
  std::shared_ptr<remat::nn::Module> model = gpt;
  if (!is_gpt) model = std::make_shared<examples::ResNet>(examples::resnet_config_of(weights));
  model->load_state_dict(weights);
  model->to(device);
  model->eval();

  const remat::Tensor input = remat::load_safetensors(arguments[2] + "/input").tensors["input"].to(device);
  remat::TensorFile output;
  output.tensors.insert("logits", model->forward(input).detach());
  if (is_gpt) {
    const int64_t length = input.size(1) - 1;
    output.tensors.insert("loss", gpt->loss(input.narrow(1, 0, length), input.narrow(1, 1, length))).backward();
    for (const auto& [name, parameter] : model->named_parameters()) output.tensors.insert(name, parameter.grad());
  }
  remat::save_safetensors(output, arguments[2] + "/output");
  remat::save(model, arguments[2] + "/saved");
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  return examples::run_program(argc, argv, {"run_published KIND WEIGHTS FOLDER [flags]", __FILE__, 3}, run);
}
