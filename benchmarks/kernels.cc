// Prints each memory-bound op's bandwidth as a share of a plain copy's. The bytes are the least that its passes move.
#include <remat/remat.h>
#include <remat/runtime/tensor/context.h>

#include <absl/strings/str_format.h>

#include <chrono>
#include <iostream>

#include "common.h"
#include "flag_values.h"

ABSL_FLAG(std::string, device, "cuda", "cuda or cpu");
ABSL_FLAG(std::string, dtype, "", "bf16, fp16 or fp32 (default: bf16, unless the GPU lacks it)");
ABSL_FLAG(int64_t, batch, 256, "scales all tensors; they should be far larger than the cache");

namespace {

using absl::GetFlag;
using remat::Tensor;
using Tensors = std::vector<Tensor>;
using remat::internal::concat;

constexpr int kRuns = 8;
constexpr size_t kCopiedPerSample = size_t{4} << 20U;

double bytes_of(const Tensor& tensor) { return static_cast<double>(tensor.nbytes()); }

std::string describe(const Tensor& tensor) { return concat(tensor.sizes(), ' ', tensor.dtype()); }

class BandwidthTable {
 public:
  BandwidthTable(remat::Device device, remat::DType dtype)
      : device_(device), dtype_(dtype), copy_bytes_per_ns_(time_copy()) {
    std::cout
        << absl::StrFormat("A copy moves %.0f GB/s, counting bytes read and written.\n\n", copy_bytes_per_ns_)
        << "| op | on | MB moved | time (us) | share of the copy's bandwidth |\n| --- | --- | ---: | ---: | ---: |\n";
  }

  // For each op that `work` runs and that is named, the bytes that it moves.
  void add(const std::string& operands, const std::vector<std::pair<std::string, double>>& ops,
           const std::function<Tensor()>& work) const {
    remat::reset_stats(device_);
    for (int run = 0; run < kRuns; ++run) launch({work()});
    remat::synchronize(device_);
    const remat::Stats stats = remat::stats(device_);
    for (const auto& [name, bytes] : ops) {
      for (const remat::OpStats& op : stats.ops) {
        if (op.name != name) continue;
        print(concat('`', name, '`'), operands, bytes,
              static_cast<double>(op.compute_ns) / static_cast<double>(op.runs));
      }
    }
  }

  // Forward and backward by the clock, fused and op by op. The least bytes read the inputs and write the outputs, and
  // then read the inputs and the outputs' gradients and write the inputs' gradients.
  void add_chain(const std::string& name, const Tensors& inputs,
                 const std::function<Tensors(const Tensors&)>& function) const {
    double bytes = 0;
    Tensors grads;
    for (const Tensor& input : inputs) bytes += 3 * bytes_of(input);
    for (const Tensor& output : function(inputs))
      bytes += 2 * bytes_of(grads.emplace_back(random(output.sizes(), output.dtype())));
    for (const bool fuses : {false, true}) {
      remat::set_fusion(device_, fuses);
      const double ns = best_time([&] {
        Tensors leaves;
        for (const Tensor& input : inputs) leaves.push_back(input.detach().requires_grad_());
        const Tensors outputs = function(leaves);
        launch(outputs);
        remat::autograd::backward(outputs, grads);
      });
      print(name + (fuses ? "" : ", op by op"), describe(inputs[0]), bytes, ns);
    }
  }

  Tensor random(const remat::Dims& sizes, std::optional<remat::DType> dtype = std::nullopt) const {
    const Tensor values = remat::randn(sizes, {.dtype = dtype.value_or(dtype_), .device = device_});
    return sizes.size() == 4 ? values.contiguous(remat::MemoryFormat::ChannelsLast) : values;
  }

 private:
  double time_copy() const {
    const size_t bytes = static_cast<size_t>(GetFlag(FLAGS_batch)) * kCopiedPerSample;
    const std::shared_ptr<remat::internal::Context> context = remat::internal::Context::of(device_);
    remat::internal::Backend& backend = context->backend();  // no other thread uses it
    backend.commit(0, 2 * bytes);
    backend.fill(backend.base(), 1, 2 * bytes);
    return 2 * static_cast<double>(bytes) /
           best_time([&] { backend.move(backend.base() + bytes, backend.base(), bytes); });
  }

  double best_time(const std::function<void()>& work) const {
    std::chrono::duration<double, std::nano> best = std::chrono::hours(1);
    for (int round = 0; round < 3; ++round) {
      remat::synchronize(device_);
      const auto start = std::chrono::steady_clock::now();
      for (int run = 0; run < kRuns; ++run) work();
      remat::synchronize(device_);
      best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
    }
    return best.count() / kRuns;
  }

  // A result that nothing reads would never be computed.
  static void launch(const Tensors& results) {
    for (const Tensor& result : results) {
      if (result.defined()) remat::is_resident(result);
    }
  }

  void print(const std::string& what, const std::string& operands, double bytes, double ns) const {
    std::cout << absl::StrFormat("| %s | %s | %.0f | %.0f | %.0f%% |\n", what, operands, bytes / 1e6, ns / 1e3,
                                 100 * bytes / ns / copy_bytes_per_ns_);
  }

  remat::Device device_;
  remat::DType dtype_;
  double copy_bytes_per_ns_;
};

// Runs forward and backward without keeping or adding up the input's gradient.
Tensor differentiate(const Tensor& input, const Tensor& grad, const std::function<Tensor(const Tensor&)>& function) {
  Tensor output = function(input.detach().requires_grad_());
  remat::is_resident(output);
  output.backward(grad);
  return output;
}

void add_batch_norm(const BandwidthTable& table, const remat::Dims& sizes) {
  const Tensor x = table.random(sizes);
  const Tensor other = table.random(sizes);
  const Tensor weight = table.random(sizes[1], remat::kFloat32);
  const double size = bytes_of(x);
  const double mask = static_cast<double>(x.numel()) / 8;
  table.add(describe(x),
            {{"batch_norm_statistics", size}, {"batch_norm_relu", 2 * size}, {"batch_norm_backward", 5 * size}}, [&] {
              return differentiate(x, other, [&](const Tensor& in) {
                return remat::batch_norm_add_relu(in, {}, weight, weight, {}, {}, true);
              });
            });
  table.add(describe(x) + " and a residual",
            {{"batch_norm_add_relu", 3 * size + mask}, {"batch_norm_backward", 6 * size + 2 * mask}}, [&] {
              return differentiate(x, other, [&](const Tensor& in) {
                return remat::batch_norm_add_relu(in, other.detach().requires_grad_(), weight, weight, {}, {}, true);
              });
            });
}

void add_pooling(const BandwidthTable& table, int64_t batch) {
  const Tensor x = table.random({batch, 64, 112, 112});
  const Tensor grad = table.random({batch, 64, 56, 56});
  const double moved = bytes_of(x) + 1.5 * bytes_of(grad);
  table.add(describe(x), {{"max_pool2d", moved}, {"max_pool2d_backward", moved}},
            [&] { return differentiate(x, grad, [](const Tensor& in) { return remat::max_pool2d(in, 3, 2, 1); }); });
  const Tensor features = table.random({4 * batch, 2048, 7, 7});
  const Tensor pooled = table.random({4 * batch, 2048, 1, 1});
  const double pooling = bytes_of(features) + bytes_of(pooled);
  table.add(describe(features), {{"avg_pool2d", pooling}, {"avg_pool2d_backward", pooling}}, [&] {
    return differentiate(features, pooled, [](const Tensor& in) { return remat::adaptive_avg_pool2d(in, 1); });
  });
}

void add_rows(const BandwidthTable& table, int64_t batch) {
  const Tensor x = table.random({512 * batch, 1024});
  const Tensor other = table.random(x.sizes());
  const Tensor row = table.random(1024);
  const Tensor labels = remat::randint(1024, x.size(0), {.device = x.device()});
  const double size = bytes_of(x);
  const std::string operand = describe(x);
  table.add(operand, {{"add", 3 * size}}, [&] { return x + other; });
  table.add(operand + " and a row", {{"add", 2 * size}}, [&] { return x + row; });
  table.add(operand + " to float32", {{"cast", 3 * size}}, [&] { return x.to(remat::kFloat32); });
  table.add(operand, {{"relu", 2 * size}, {"relu_backward", 3 * size}},
            [&] { return differentiate(x, other, [](const Tensor& in) { return in.relu(); }); });
  table.add(operand, {{"dropout", 2 * size}}, [&] { return remat::dropout(x, 0.1, true); });
  table.add(operand + " over rows", {{"sum", size}}, [&] { return x.sum(0); });
  table.add(operand + " over columns", {{"sum", size}}, [&] { return x.sum(1); });
  table.add(operand, {{"softmax", 2 * size}, {"softmax_backward", 3 * size}},
            [&] { return differentiate(x, other, [](const Tensor& in) { return in.softmax(1); }); });
  table.add(operand, {{"cross_entropy", size}, {"cross_entropy_backward", 2 * size}},
            [&] { return differentiate(x, {}, [&](const Tensor& in) { return remat::cross_entropy(in, labels); }); });
}

void add_transformer_ops(const BandwidthTable& table, int64_t batch) {
  const Tensor x = table.random({256 * batch, 768}, remat::kFloat32);
  const Tensor narrow = table.random(x.sizes());
  const Tensor weight = table.random(768, remat::kFloat32).requires_grad_();
  const double size = bytes_of(x);
  const double both = size + bytes_of(narrow);
  table.add(concat(describe(x), " to ", narrow.dtype()), {{"layer_norm", both}, {"layer_norm_backward", both + size}},
            [&] {
              return differentiate(x, narrow, [&](const Tensor& in) {
                return remat::layer_norm(in, 768, weight, weight, 1e-5, narrow.dtype());
              });
            });
  table.add(concat(describe(x), " and ", narrow.dtype()), {{"cast+add", both + size}}, [&] { return x + narrow; });
  const Tensor wide = table.random({64 * batch, 3072});
  const Tensor wide_grad = table.random(wide.sizes());
  table.add(describe(wide), {{"gelu_tanh", 2 * bytes_of(wide)}, {"gelu_tanh_backward", 3 * bytes_of(wide)}},
            [&] { return differentiate(wide, wide_grad, [](const Tensor& in) { return remat::gelu(in, "tanh"); }); });
  const Tensor rows = remat::randint(x.size(0), x.size(0), {.device = x.device()});
  table.add(describe(x), {{"embedding", 2 * size}}, [&] { return remat::embedding(x, rows); });
  for (const int64_t keys : {int64_t{1}, int64_t{256}}) {
    const Tensor repeated = remat::randint(keys, x.size(0), {.device = x.device()});
    table.add(concat(describe(x), " into ", keys, " rows"), {{"index_add", size}}, [&] {
      return differentiate(x.narrow(0, 0, keys), x, [&](const Tensor& in) { return remat::embedding(in, repeated); });
    });
  }
}

void add_unet_ops(const BandwidthTable& table, int64_t batch) {
  const Tensor x = table.random({batch, 64, 128, 128});
  const Tensor grad = table.random(x.sizes());
  const Tensor small = table.random({batch, 64, 64, 64});
  const double size = bytes_of(x);
  table.add(describe(x), {{"group_norm", 3 * size}, {"group_norm_backward", 5 * size}},
            [&] { return differentiate(x, grad, [](const Tensor& in) { return remat::group_norm(in, 8); }); });
  table.add(describe(small), {{"upsample2d", 1.25 * size}, {"upsample2d_backward", 1.25 * size}}, [&] {
    return differentiate(small, grad, [](const Tensor& in) { return remat::upsample_bilinear2d(in, 128); });
  });
  table.add(describe(x) + " twice", {{"cat", 4 * size}}, [&] { return remat::cat({x, grad}, 1); });
}

void add_optimizers(const BandwidthTable& table, int64_t batch) {
  const Tensor weight = table.random({256 * batch, 1024}, remat::kFloat32).requires_grad_();
  weight.mutable_grad() = table.random(weight.sizes(), remat::kFloat32);
  remat::optim::SGD sgd({weight}, {.lr = 0.1, .momentum = 0.9});
  table.add(describe(weight), {{"sgd", 5 * bytes_of(weight)}}, [&] {
    sgd.step();
    return Tensor();
  });
  remat::optim::AdamW adam({weight});
  table.add(describe(weight), {{"adam", 7 * bytes_of(weight)}}, [&] {
    adam.step();
    return Tensor();
  });
}

// As a user would write them.
void add_chains(const BandwidthTable& table, int64_t batch, std::optional<remat::DType> dtype) {
  const auto matrix = [&](int64_t columns) { return table.random({128 * batch, columns}, dtype); };
  table.add_chain("SwiGLU", {matrix(4096), matrix(4096)},
                  [](const Tensors& x) { return Tensors{x[0] * x[0].sigmoid() * x[1]}; });
  table.add_chain("LSTM cell", {matrix(8192), matrix(2048)}, [](const Tensors& x) {
    const Tensors gates = x[0].chunk(4, 1);
    const Tensor cell = gates[1].sigmoid() * x[1] + gates[0].sigmoid() * gates[2].tanh();
    return Tensors{gates[3].sigmoid() * cell.tanh(), cell};
  });
  table.add_chain("GELU", {matrix(4096)}, [](const Tensors& in) {
    const Tensor& x = in[0];
    return Tensors{0.5 * x * (1 + (0.7978845608 * (x + 0.044715 * x * x * x)).tanh())};
  });
}

int benchmark(const std::vector<std::string>& /*arguments*/) {
  const remat::Device device = GetFlag(FLAGS_device);
  const int64_t batch = GetFlag(FLAGS_batch);
  // The plain copy goes around the arena, so nothing else would notice that it does not fit.
  const auto most = static_cast<int64_t>(remat::stats(device).budget_bytes / (2 * kCopiedPerSample));
  examples::require(batch >= 1 && batch <= most, "--batch must be from 1 to ", most, " on ", device);
  const BandwidthTable table(device, examples::dtype_of(examples::precision_of(GetFlag(FLAGS_dtype), device, "bf16")));
  add_batch_norm(table, {batch, 256, 56, 56});
  add_batch_norm(table, {batch, 64, 56, 56});
  add_batch_norm(table, {batch, 1024, 14, 14});
  add_pooling(table, batch);
  add_rows(table, batch);
  add_transformer_ops(table, batch);
  add_unet_ops(table, batch);
  add_optimizers(table, batch);
  add_chains(table, batch, std::nullopt);
  add_chains(table, batch, remat::kFloat32);
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  return examples::run_program(argc, argv, {"bench_kernels [flags]: times the memory-bound ops.", __FILE__}, benchmark);
}
