#pragma once

#include <remat/runtime/tensor/tensor.h>

namespace remat::data {

struct Batch {
  Tensor images;
  Tensor labels;

  // The images travel as `dtype`.
  Batch to(Device device, DType dtype) const { return {images.to(device, dtype), labels.to(device)}; }
};

}  // namespace remat::data
