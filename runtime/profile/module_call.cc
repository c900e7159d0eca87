#include <remat/runtime/profile/module_call.h>

#include <remat/runtime/context.h>
#include <remat/runtime/tensor_impl.h>

namespace remat::internal {

bool CallShapes::are_wanted() { return Profiler::any_is_running(); }

void CallShapes::add(const Tensor& tensor, std::vector<std::string>& shapes) {
  constexpr size_t kMostShapes = 8;
  if (!tensor.defined()) return;
  device_ = tensor.device();
  if (shapes.size() <= kMostShapes) shapes.push_back(shapes.size() < kMostShapes ? shape_text(spec_of(tensor)) : "...");
}

void CallShapes::report(Origin origin) {
  CallShapes call = std::exchange(*this, {});
  if (!call.device_ || origin.module == kNoModule) return;
  const std::shared_ptr<Context> context = Context::of(*call.device_);
  const std::lock_guard lock(context->mutex());
  if (Profiler* profiler = context->profiler())
    profiler->note_call(origin, std::move(call.inputs_), std::move(call.outputs_));
}

}  // namespace remat::internal
