#pragma once

#include <remat/runtime/tensor/tensor.h>

#include <string>

namespace remat::data {

// An IDX file of unsigned bytes, gzipped or not, as a uint8 tensor on the CPU. It may hold up to 2 GiB.
Tensor read_idx(const std::string& path);

struct LabelledImages {
  Tensor images;  // uint8 [N, 1, H, W]
  Tensor labels;  // int64 [N]
};

enum class Split : uint8_t { kTrain, kTest };

// Reads a folder laid out like MNIST's or Fashion-MNIST's: train-images-idx3-ubyte and so on, with or without ".gz".
LabelledImages read_mnist(const std::string& folder, Split split);

}  // namespace remat::data
