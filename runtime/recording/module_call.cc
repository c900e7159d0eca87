#include <remat/runtime/recording/module_call.h>

#include <remat/runtime/recording/recordings.h>
#include <remat/runtime/tensor/tensor_impl.h>

namespace remat::internal {

bool CallShapes::are_wanted() { return any_profile_is_running(); }

void CallShapes::add(const Tensor& tensor, std::vector<std::string>& shapes) {
  constexpr size_t kMostShapes = 8;
  if (!tensor.defined()) return;
  device_ = tensor.device();
  if (shapes.size() <= kMostShapes) shapes.push_back(shapes.size() < kMostShapes ? shape_text(spec_of(tensor)) : "...");
}

void CallShapes::report(Origin origin) {
  CallShapes call = std::exchange(*this, {});
  if (!call.device_ || origin.module == kNoModule) return;
  with_recordings(*call.device_, [&](Recordings& recordings) {
    if (recordings.profiler) recordings.profiler->note_call(origin, std::move(call.inputs_), std::move(call.outputs_));
  });
}

}  // namespace remat::internal
