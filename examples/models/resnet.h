// ResNets (He et al., 2015), with torchvision's layout and parameter names.
#pragma once

#include <remat/remat.h>

#include <memory>
#include <string>
#include <vector>

namespace examples {

struct ResNetConfig {
  std::vector<int> blocks;  // in each stage
  int64_t width;            // of the first stage; each later one doubles it
  bool bottleneck;
  bool small_images;  // a 3x3 stem with no pooling, for images of about 32 pixels
  int64_t in_channels = 3;
  int64_t classes = 1000;

  int depth() const;
};

// resnet18, resnet50 and resnet152 come set up for ImageNet; resnet20 and resnet1202 for CIFAR-10.
ResNetConfig resnet_config(const std::string& name);
ResNetConfig resnet_config_of(const remat::NamedTensors& weights);

class ResNet : public remat::nn::Module {
 public:
  explicit ResNet(const ResNetConfig& config);
  remat::Tensor forward(const remat::Tensor& images) override;

 private:
  bool small_images_;
  remat::nn::Conv2d conv1_;
  remat::nn::BatchNorm2d bn1_;
  std::vector<remat::nn::Sequential> layers_;
  remat::nn::Linear fc_{nullptr};
};

}  // namespace examples
