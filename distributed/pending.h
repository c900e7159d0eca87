// Collectives as this folder uses them, with any build and any number of ranks.
#pragma once

#include <remat/distributed/transport.h>
#include <remat/runtime/tensor/executor.h>

namespace remat::internal {

// False for a program that was started alone, and in a dry run. Every collective then leaves its data as it is.
bool is_communicating();

// A collective that runs beside the device's work. The engine has lent it the tensor's block, which stays where it is.
// Nothing else may use the tensor's storage until finish().
class Pending {
 public:
  // The tensor is dense.
  Pending(Collective collective, Tensor tensor);
  Pending(const Pending&) = delete;
  Pending& operator=(const Pending&) = delete;
  ~Pending();

  // All later work waits for the collective.
  void finish() const;
  const Tensor& tensor() const { return tensor_; }

 private:
  Tensor tensor_;
};

// Small tensors travel together.
void broadcast_all(TensorList tensors, int from_rank);
std::string broadcast_text(std::string text, int from_rank);
// All ranks call it. If any has a complaint, all throw that of the lowest such rank.
void require_of_all(const std::optional<std::string>& complaint);

}  // namespace remat::internal
