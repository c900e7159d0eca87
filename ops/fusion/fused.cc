// The op that a chain becomes.
#include <remat/ops/fusion/fused.h>

#include <remat/base/hash.h>
#include <remat/ops/copy/copy_kernel.h>
#include <remat/ops/fusion/formula.h>
#include <remat/ops/gpu_libraries.h>
#include <remat/runtime/tensor/context.h>

#include <absl/container/node_hash_map.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <deque>
#include <mutex>

namespace remat::internal {
namespace {

// "sigmoid+mul": each kind of op once, in order, as many as a table has room for. An op's name outlives every engine.
const char* name_for(const Chain& chain) {
  constexpr size_t kMostNames = 8;
  using Names = absl::InlinedVector<std::string_view, kMostNames>;
  static std::mutex mutex;
  static auto* const joined = new absl::node_hash_map<Names, std::string>;
  Names names;
  for (const Chain::Pass& pass : chain.passes) {
    for (const Chain::Step& step : pass.steps) {
      if (step.op != nullptr && std::ranges::count(names, step.op->name()) == 0) names.emplace_back(step.op->name());
    }
  }
  if (names.size() > kMostNames) {
    names.resize(kMostNames);
    names.back() = "more";
  }
  const std::lock_guard lock(mutex);
  std::string& name = (*joined)[names];
  if (name.empty()) name = absl::StrJoin(names, "+", absl::StreamFormatter());
  return name.c_str();
}

// Runs each step by its own kernel, in memory outside the budget. Only tests make a CPU fuse: this lets them check all
// but the generated code on a machine with no GPU.
void run_step_by_step(const Launch& launch, const Chain::Pass& pass) {
  struct Buffer {
    Spec spec;
    std::vector<std::byte> bytes;
  };
  std::deque<Buffer> buffers;
  const auto make_like = [&](const Spec& spec) {
    Buffer& buffer = buffers.emplace_back(Buffer{dense_like(spec, spec.dtype), std::vector<std::byte>(spec.bytes())});
    return Operand{&buffer.spec, buffer.bytes.data()};
  };
  std::vector<Operand> results;
  for (const Chain::Step& step : pass.steps) {
    if (step.op == nullptr) {
      results.push_back(launch.inputs[static_cast<size_t>(step.operands[0])]);
      continue;
    }
    std::vector<Operand> inputs;
    for (const int source : step.operands)
      inputs.push_back(source == Chain::kLeftOut ? Operand() : results[static_cast<size_t>(source)]);
    const Operand result = results.emplace_back(make_like(step.spec));
    if (step.op->depends_on_place()) copy_elements(launch, result, std::exchange(inputs[0], result));
    step.op->run({inputs, {&result, 1}, {}, nullptr, launch.preparation, launch.backend, false});
  }
  for (const Chain::Store& store : pass.stores) {
    std::byte* first =
        launch.outputs[store.output].data + static_cast<size_t>(store.spec.offset) * element_size(store.spec.dtype);
    copy_elements(launch, {&store.spec, first}, results[static_cast<size_t>(store.step)]);
  }
}

// What it has settled is a GPU's kernels, or else the chain itself.
class Fused final : public Op {
 public:
  Fused(const Chain& chain, Preparation preparation)
      : name_(name_for(chain)), outputs_(chain.outputs), preparation_(std::move(preparation)) {
    for (const Chain::Pass& pass : chain.passes) variant_ = mix(mix(variant_, pass.steps.size()), pass.stores.size());
  }

  const char* name() const override { return name_; }
  Specs outputs(std::span<const Spec> /*inputs*/) const override { return outputs_; }
  uint64_t variant() const override { return variant_; }
  Preparation prepare(const Problem& /*problem*/) const override { return preparation_; }

  void run(const Launch& launch) const override {
    if constexpr (kWithCuda) {
      if (launch.on_cuda) return run_cuda_chain(launch);
    }
    for (const Chain::Pass& pass : static_cast<const Chain*>(preparation_.settled.get())->passes)
      run_step_by_step(launch, pass);
  }

 private:
  const char* name_;
  Specs outputs_;
  Preparation preparation_;
  uint64_t variant_ = 0;
};

}  // namespace

OpPtr fuse(const Chain& chain, Context& context) {
  return std::make_shared<Fused>(chain, context.device().is_cuda()
                                            ? gpu_libraries(context).chain(chain, context.device().index())
                                            : Preparation{0, std::make_shared<Chain>(chain)});
}

}  // namespace remat::internal
