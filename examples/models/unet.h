// U-Net (Ronneberger et al., 2015), with padding and batch norm: four halvings, and transposed convolutions back up.
#pragma once

#include <remat/remat.h>

namespace examples {

class UNet : public remat::nn::Module {
 public:
  // An image's sides must be multiples of this.
  static constexpr int64_t kSideUnit = 16;

  // `width` is the first level's channels; each further level doubles them.
  UNet(int64_t classes, int64_t width);
  remat::Tensor forward(const remat::Tensor& images) override;

 private:
  std::vector<remat::nn::Sequential> down_;
  std::vector<remat::nn::ConvTranspose2d> enlarge_;
  std::vector<remat::nn::Sequential> up_;
  remat::nn::Conv2d head_{nullptr};
};

}  // namespace examples
