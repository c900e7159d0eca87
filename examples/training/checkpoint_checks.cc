#include "training/checkpoint_checks.h"

#include <algorithm>
#include <cmath>
#include <iostream>

#include "common.h"

namespace examples {
namespace {

constexpr const char* kContentsSetting = "data contents";
constexpr const char* kDatesSetting = "data dates";

// On the host, as a save reads it, so that the check fits any budget that the save does. A large matrix goes in pieces.
bool is_finite(const remat::Tensor& tensor) {
  constexpr int64_t kPiece = 1 << 22;
  if (!tensor.is_floating_point()) return true;
  if (tensor.numel() > kPiece && tensor.size(0) > 1) return std::ranges::all_of(tensor.detach().chunk(2), is_finite);
  const std::vector<float> values = tensor.to_vector<float>();
  return std::all_of(values.begin(), values.end(), [](float value) { return std::isfinite(value); });
}

}  // namespace

std::optional<std::string> first_not_finite(const remat::nn::Module& model, const remat::optim::Optimizer& optimizer,
                                            Frozen frozen) {
  const remat::NamedTensors buffers = model.named_buffers();
  for (const auto& [name, tensor] : model.state_dict()) {
    if (frozen == Frozen::kSkipped && !tensor.requires_grad() && !buffers.contains(name)) continue;
    if (!is_finite(tensor)) return name;
  }
  for (const auto& [name, tensor] : optimizer.state_dict()) {
    if (!is_finite(tensor)) return "the optimizer's " + name;
  }
  return std::nullopt;
}

remat::Metadata settings_of(const DataDigest& digest) {
  return {{kContentsSetting, digest.contents}, {kDatesSetting, digest.dates}};
}

void require_same_data(const std::string& checkpoint, const DataDigest& digest) {
  remat::Metadata metadata = remat::load_metadata(checkpoint);
  const auto saved = [&](const char* setting) { return metadata[std::string("setting.") + setting]; };
  if (saved(kContentsSetting).empty()) {
    std::cerr << "warning: " << checkpoint << " has no checksum of its data, so an edit since then may go unnoticed\n";
    return;
  }
  require(saved(kContentsSetting) == digest.contents, "cannot resume from ", checkpoint,
          ": the data, or the way it is read, has changed. It was ", saved(kContentsSetting), ", and is ",
          digest.contents, ". To go on with the new data, give the file as --weights, with another --checkpoint");
  if (saved(kDatesSetting) != digest.dates) {
    std::cerr << "warning: the data was written or copied since " << checkpoint
              << " was saved. It is too large to compare in full; the parts that were compared are the same\n";
  }
}

}  // namespace examples
