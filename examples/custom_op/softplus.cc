// A user's own op in one file: its shape rule, its kernel for each device, and its gradient.
//
// softplus [DEVICE] runs a chain of them in a quarter of the memory that it needs, and compares with a plain device.
#include <remat/remat.h>

#include <cmath>
#include <iostream>

#ifdef __CUDACC__
#define ON_BOTH_DEVICES __host__ __device__
#else
#define ON_BOTH_DEVICES
#endif

namespace {

using remat::Tensor;

ON_BOTH_DEVICES float softplus_of(float x, float beta) { return beta * x > 20 ? x : log1pf(expf(beta * x)) / beta; }

#ifdef __CUDACC__
__global__ void softplus_kernel(const float* in, float* out, int64_t count, float beta) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < count) out[i] = softplus_of(in[i], beta);
}
#endif

class Softplus final : public remat::CustomOp {
 public:
  explicit Softplus(float beta) : beta_(beta) {}
  std::string name() const override { return "softplus"; }

  std::vector<remat::TensorType> outputs(const std::vector<remat::TensorType>& inputs) const override {
    if (inputs[0].dtype != remat::kFloat32) throw remat::Error("softplus: needs float32");
    return {inputs[0]};
  }

  void run(const remat::KernelCall& call) const override {
    const auto* in = call.inputs[0].as<float>();
    auto* out = call.outputs[0].as<float>();
    const int64_t count = call.outputs[0].numel;
    if (!call.on_cuda) {
      for (int64_t i = 0; i < count; ++i) out[i] = softplus_of(in[i], beta_);
      return;
    }
#ifdef __CUDACC__
    softplus_kernel<<<(count + 255) / 256, 256, 0, static_cast<cudaStream_t>(call.cuda_stream)>>>(in, out, count,
                                                                                                  beta_);
#else
    throw remat::Error("softplus: this file was not compiled by nvcc");
#endif
  }

  std::vector<Tensor> gradient(const Tensor& grad, const std::vector<Tensor>& saved) const override {
    return {grad * (saved[0] * beta_).sigmoid()};
  }

 private:
  float beta_;
};

Tensor softplus(const Tensor& input, float beta = 1) {
  return remat::call(std::make_shared<Softplus>(beta), {input})[0];
}

Tensor gradient_of_chain(const Tensor& start, remat::Device device) {
  const Tensor x = start.to(device).detach().requires_grad_();
  Tensor y = x;
  for (int link = 0; link < 64; ++link) y = softplus(y, 4);
  y.sum().backward();
  return x.grad().cpu();
}

}  // namespace

int main(int argc, char** argv) try {
  const remat::Device device = argc > 1 ? argv[1] : remat::cuda::is_available() ? "cuda+remat" : "cpu+remat";
  const Tensor start = remat::randn({256, 256});
  remat::set_budget(device, 16 * start.nbytes());
  const bool same = remat::equal(gradient_of_chain(start, device),
                                 gradient_of_chain(start, remat::Device(device.type(), device.index())));
  std::cout << remat::stats(device)
            << (same ? "The gradient has the same bits as with no budget.\n" : "The gradients differ.\n");
  return same ? 0 : 1;
} catch (const remat::Error& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
