// An op of the user's own. Its results are evicted and recomputed like any other's.
#pragma once

#include <remat/runtime/tensor/tensor.h>

#include <memory>
#include <string>
#include <vector>

namespace remat {

struct TensorType {
  Dims sizes;
  DType dtype = kFloat32;
};

// Contiguous, and aligned to 16 bytes. The pointer is the device's, and holds only for this call.
struct KernelTensor {
  Dims sizes;
  DType dtype;
  int64_t numel;
  void* data;

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

struct KernelCall {
  std::vector<KernelTensor> inputs;
  std::vector<KernelTensor> outputs;
  void* workspace;
  bool on_cuda;
  void* cuda_stream;  // the cudaStream_t to launch on
};

// An immutable value that holds all that decides its result, since run() may be called again at any time.
class CustomOp {
 public:
  virtual ~CustomOp() = default;

  virtual std::string name() const = 0;
  // The shape rule. It throws if the inputs do not suit the op.
  virtual std::vector<TensorType> outputs(const std::vector<TensorType>& inputs) const = 0;
  // Writes every element of the outputs, and no input. The device is locked meanwhile, so it must not use Tensors.
  virtual void run(const KernelCall& call) const = 0;

  // The tensors that gradient() needs.
  virtual std::vector<Tensor> saved(const std::vector<Tensor>& inputs, const std::vector<Tensor>& /*outputs*/) const {
    return inputs;
  }
  // From the first output's gradient, one for each input; undefined where there is none. Other outputs have no
  // gradient.
  virtual std::vector<Tensor> gradient(const Tensor& grad, const std::vector<Tensor>& saved) const;

  // Scratch memory for run(), which counts towards the budget.
  virtual size_t workspace_bytes(const std::vector<TensorType>& /*inputs*/) const { return 0; }
  // False if two runs may differ, as with floating-point atomics. The outputs are then never evicted.
  virtual bool is_deterministic() const { return true; }
};

// Runs the op on its inputs' device, and records its gradient.
std::vector<Tensor> call(const std::shared_ptr<const CustomOp>& op, const std::vector<Tensor>& inputs);

}  // namespace remat
