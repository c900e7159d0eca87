#include "models/unet.h"

namespace examples {
namespace {

constexpr int kHalvings = 4;

remat::nn::Sequential two_convolutions(int64_t in, int64_t out) {
  remat::nn::Sequential block;
  for (const int64_t channels : {in, out}) {
    block->push_back(remat::nn::Conv2d(channels, out, 3, {.padding = 1, .bias = false}));
    block->push_back(remat::nn::BatchNorm2d(out));
    block->push_back(remat::nn::ReLU());
  }
  return block;
}

}  // namespace

UNet::UNet(int64_t classes, int64_t width) {
  for (int level = 0; level <= kHalvings; ++level) {
    down_.emplace_back(register_module("down" + std::to_string(level),
                                       two_convolutions(level == 0 ? 3 : width << (level - 1), width << level)));
  }
  for (int level = kHalvings - 1; level >= 0; --level) {
    const int64_t channels = width << level;
    enlarge_.emplace_back(register_module("enlarge" + std::to_string(level),
                                          remat::nn::ConvTranspose2d(2 * channels, channels, 2, {.stride = 2})));
    up_.emplace_back(register_module("up" + std::to_string(level), two_convolutions(2 * channels, channels)));
  }
  head_ = register_module("head", remat::nn::Conv2d(width, classes, 1));
}

remat::Tensor UNet::forward(const remat::Tensor& images) {
  std::vector<remat::Tensor> skips;
  remat::Tensor x = down_[0](images);
  for (size_t level = 1; level < down_.size(); ++level) {
    skips.push_back(x);
    x = down_[level](remat::max_pool2d(x, 2));
  }
  for (size_t i = 0; i < up_.size(); ++i) {
    x = remat::cat({skips.back(), enlarge_[i](x)}, 1);
    skips.pop_back();
    x = up_[i](x);
  }
  return head_(x);
}

}  // namespace examples
