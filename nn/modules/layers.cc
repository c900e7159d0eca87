#include <remat/nn/modules/layers.h>

#include <remat/base/check.h>
#include <remat/nn/modules/first_values.h>

namespace remat::nn {

using internal::require;
using internal::uniform_for_fan_in;

LinearImpl::LinearImpl(int64_t in_features, int64_t out_features, const LinearOptions& options) {
  bind_parameter("weight", weight, uniform_for_fan_in({out_features, in_features}, in_features));
  bind_parameter("bias", bias, options.bias ? uniform_for_fan_in(out_features, in_features) : Tensor());
}

EmbeddingImpl::EmbeddingImpl(int64_t num_embeddings, int64_t embedding_dim, const EmbeddingOptions& options) {
  const Tensor values = internal::standard_normal({num_embeddings, embedding_dim});
  if (const std::optional<int64_t> row = options.padding_idx) {
    require(*row >= -num_embeddings && *row < num_embeddings, "Embedding: padding_idx ", *row, " is not among ",
            num_embeddings, " rows");
    padding_row_ = *row < 0 ? *row + num_embeddings : *row;
    values[padding_row_].zero_();
  }
  bind_parameter("weight", weight, values);
}

ReLU::ReLU() : Functional([](const Tensor& input) { return input.relu(); }, "ReLU") {}

GELU::GELU(const char* approximate)
    : Functional([mode = std::string(approximate)](const Tensor& input) { return gelu(input, mode); }, "GELU") {}

SiLU::SiLU() : Functional([](const Tensor& input) { return silu(input); }, "SiLU") {}

Identity::Identity() : Functional([](const Tensor& input) { return input; }, "Identity") {}

Flatten::Flatten() : Functional([](const Tensor& input) { return input.flatten(1); }, "Flatten") {}

MaxPool2d::MaxPool2d(const Dims& kernel_size, const PoolOptions& options)
    : Functional(
          [=](const Tensor& input) {
            return max_pool2d(input, kernel_size, options.stride, options.padding, 1, options.ceil_mode);
          },
          "MaxPool2d") {}

AvgPool2d::AvgPool2d(const Dims& kernel_size, const PoolOptions& options)
    : Functional(
          [=](const Tensor& input) {
            return avg_pool2d(input, kernel_size, options.stride, options.padding, options.ceil_mode);
          },
          "AvgPool2d") {}

AdaptiveAvgPool2d::AdaptiveAvgPool2d(const Dims& output_size)
    : Functional([=](const Tensor& input) { return adaptive_avg_pool2d(input, output_size); }, "AdaptiveAvgPool2d") {}

Upsample::Upsample(const UpsampleOptions& options)
    : Functional(
          [=](const Tensor& input) {
            const std::optional<double> scale = options.scale_factor;
            const auto scaled = [&](int64_t dim) {
              return static_cast<int64_t>(static_cast<double>(input.size(dim)) * scale.value_or(1));
            };
            const Dims size = scale ? Dims{scaled(-2), scaled(-1)} : options.size;
            return options.mode == "nearest" ? upsample_nearest2d(input, size, scale, scale)
                                             : upsample_bilinear2d(input, size, options.align_corners, scale, scale);
          },
          "Upsample") {
  require(options.mode == "nearest" || options.mode == "bilinear", "Upsample: there is no mode \"", options.mode,
          "\"; choose nearest or bilinear");
  require(options.size.empty() == options.scale_factor.has_value(),
          "Upsample: needs a size or a scale_factor, not both");
}

}  // namespace remat::nn
