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
using remat::internal::concat;

constexpr int kRuns = 8;
constexpr size_t kCopiedPerSample = size_t{4} << 20U;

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
           const std::function<void()>& work) const {
    remat::reset_stats(device_);
    for (int run = 0; run < kRuns; ++run) work();
    remat::synchronize(device_);
    const remat::Stats stats = remat::stats(device_);
    for (const auto& [name, bytes] : ops) {
      for (const remat::OpStats& op : stats.ops) {
        if (op.name != name) continue;
        const double ns = static_cast<double>(op.compute_ns) / static_cast<double>(op.runs);
        std::cout << absl::StrFormat("| `%s` | %s | %.0f | %.0f | %.0f%% |\n", name, operands, bytes / 1e6, ns / 1e3,
                                     100 * bytes / ns / copy_bytes_per_ns_);
      }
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
    const auto lock = context->lock();
    remat::internal::Backend& backend = context->backend();
    backend.commit(0, 2 * bytes);
    backend.fill(backend.base(), 1, 2 * bytes);
    std::chrono::duration<double, std::nano> best = std::chrono::hours(1);
    for (int round = 0; round < 3; ++round) {
      backend.synchronize();
      const auto start = std::chrono::steady_clock::now();
      for (int run = 0; run < kRuns; ++run) backend.move(backend.base() + bytes, backend.base(), bytes);
      backend.synchronize();
      best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
    }
    return 2 * kRuns * static_cast<double>(bytes) / best.count();
  }

  remat::Device device_;
  remat::DType dtype_;
  double copy_bytes_per_ns_;
};

double bytes_of(const Tensor& tensor) { return static_cast<double>(tensor.nbytes()); }

std::string describe(const Tensor& tensor) { return concat(tensor.sizes(), ' ', tensor.dtype()); }

// Runs forward and backward without keeping or adding up the input's gradient.
void differentiate(const Tensor& input, const Tensor& grad, const std::function<Tensor(const Tensor&)>& function) {
  function(input.detach().requires_grad_()).backward(grad);
}

void add_batch_norm(const BandwidthTable& table, const remat::Dims& sizes) {
  const Tensor x = table.random(sizes);
  const Tensor other = table.random(sizes);
  const Tensor weight = table.random(sizes[1], remat::kFloat32);
  const double size = bytes_of(x);
  const double mask = static_cast<double>(x.numel()) / 8;
  table.add(describe(x),
            {{"batch_norm_statistics", size}, {"batch_norm_relu", 2 * size}, {"batch_norm_backward", 5 * size}}, [&] {
              differentiate(x, other, [&](const Tensor& in) {
                return remat::batch_norm_add_relu(in, {}, weight, weight, {}, {}, true);
              });
            });
  table.add(describe(x) + " and a residual",
            {{"batch_norm_add_relu", 3 * size + mask}, {"batch_norm_backward", 6 * size + 2 * mask}}, [&] {
              differentiate(x, other, [&](const Tensor& in) {
                return remat::batch_norm_add_relu(in, other, weight, weight, {}, {}, true);
              });
            });
}

void add_pooling(const BandwidthTable& table, int64_t batch) {
  const Tensor x = table.random({batch, 64, 112, 112});
  const Tensor grad = table.random({batch, 64, 56, 56});
  const double moved = bytes_of(x) + 1.5 * bytes_of(grad);
  table.add(describe(x), {{"max_pool2d", moved}, {"max_pool2d_backward", moved}},
            [&] { differentiate(x, grad, [](const Tensor& in) { return remat::max_pool2d(in, 3, 2, 1); }); });
  const Tensor features = table.random({4 * batch, 2048, 7, 7});
  const Tensor pooled = table.random({4 * batch, 2048, 1, 1});
  const double pooling = bytes_of(features) + bytes_of(pooled);
  table.add(describe(features), {{"avg_pool2d", pooling}, {"avg_pool2d_backward", pooling}}, [&] {
    differentiate(features, pooled, [](const Tensor& in) { return remat::adaptive_avg_pool2d(in, 1); });
  });
}

void add_rows(const BandwidthTable& table, int64_t batch) {
  const Tensor x = table.random({512 * batch, 1024});
  const Tensor other = table.random(x.sizes());
  const Tensor row = table.random(1024);
  const Tensor labels = remat::randint(1024, x.size(0), {.device = x.device()});
  const double size = bytes_of(x);
  const std::string operand = describe(x);
  table.add(operand, {{"add", 3 * size}}, [&] { x + other; });
  table.add(operand + " and a row", {{"add", 2 * size}}, [&] { x + row; });
  table.add(operand + " to float32", {{"cast", 3 * size}}, [&] { x.to(remat::kFloat32); });
  table.add(operand, {{"relu", 2 * size}, {"relu_backward", 3 * size}},
            [&] { differentiate(x, other, [](const Tensor& in) { return in.relu(); }); });
  table.add(operand, {{"dropout", 2 * size}}, [&] { remat::dropout(x, 0.1, true); });
  table.add(operand + " over rows", {{"sum", size}}, [&] { x.sum(0); });
  table.add(operand + " over columns", {{"sum", size}}, [&] { x.sum(1); });
  table.add(operand, {{"softmax", 2 * size}, {"softmax_backward", 3 * size}},
            [&] { differentiate(x, other, [](const Tensor& in) { return in.softmax(1); }); });
  table.add(operand, {{"cross_entropy", size}, {"cross_entropy_backward", 2 * size}},
            [&] { differentiate(x, {}, [&](const Tensor& in) { return remat::cross_entropy(in, labels); }); });
}

void add_transformer_ops(const BandwidthTable& table, int64_t batch) {
  const Tensor x = table.random({256 * batch, 768}, remat::kFloat32);
  const Tensor narrow = table.random(x.sizes());
  const Tensor weight = table.random(768, remat::kFloat32).requires_grad_();
  const double size = bytes_of(x);
  const double both = size + bytes_of(narrow);
  table.add(concat(describe(x), " to ", narrow.dtype()),
            {{"layer_norm", both}, {"layer_norm_input_grad", both + size}, {"layer_norm_weight_grad", both}}, [&] {
              differentiate(x, narrow, [&](const Tensor& in) {
                return remat::layer_norm(in, 768, weight, weight, 1e-5, narrow.dtype());
              });
            });
  table.add(concat(describe(x), " and ", narrow.dtype()), {{"add", both + size}}, [&] { x + narrow; });
  const Tensor wide = table.random({64 * batch, 3072});
  table.add(describe(wide), {{"gelu_tanh", 2 * bytes_of(wide)}, {"gelu_tanh_backward", 3 * bytes_of(wide)}},
            [&] { differentiate(wide, wide * 1, [](const Tensor& in) { return remat::gelu(in, "tanh"); }); });
  const Tensor rows = remat::randint(x.size(0), x.size(0), {.device = x.device()});
  table.add(describe(x), {{"embedding", 2 * size}}, [&] { remat::embedding(x, rows); });
}

void add_unet_ops(const BandwidthTable& table, int64_t batch) {
  const Tensor x = table.random({batch, 64, 128, 128});
  const Tensor grad = table.random(x.sizes());
  const Tensor small = table.random({batch, 64, 64, 64});
  const double size = bytes_of(x);
  table.add(describe(x), {{"group_norm", 3 * size}, {"group_norm_backward", 5 * size}},
            [&] { differentiate(x, grad, [](const Tensor& in) { return remat::group_norm(in, 8); }); });
  table.add(describe(small), {{"upsample2d", 1.25 * size}, {"upsample2d_backward", 1.25 * size}},
            [&] { differentiate(small, grad, [](const Tensor& in) { return remat::upsample_bilinear2d(in, 128); }); });
  table.add(describe(x) + " twice", {{"cat", 4 * size}}, [&] { remat::cat({x, grad}, 1); });
}

void add_optimizers(const BandwidthTable& table, int64_t batch) {
  const Tensor weight = table.random({256 * batch, 1024}, remat::kFloat32).requires_grad_();
  weight.mutable_grad() = table.random(weight.sizes(), remat::kFloat32);
  remat::optim::SGD sgd({weight}, {.lr = 0.1, .momentum = 0.9});
  table.add(describe(weight), {{"sgd", 5 * bytes_of(weight)}}, [&] { sgd.step(); });
  remat::optim::AdamW adam({weight});
  table.add(describe(weight), {{"adam", 7 * bytes_of(weight)}}, [&] { adam.step(); });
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
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  return examples::run_program(argc, argv, {"bench_kernels [flags]: times the memory-bound ops.", __FILE__}, benchmark);
}
