// What keeps a checkpoint trustworthy, beyond the library's own comparison of settings.
#pragma once

#include <remat/remat.h>

#include "common.h"

namespace examples {

enum class Frozen : uint8_t { kChecked, kSkipped };

// The name of a weight, a buffer or a part of the optimizer's state that holds NaN or infinity. It waits for the
// device.
std::optional<std::string> first_not_finite(const remat::nn::Module& model, const remat::optim::Optimizer& optimizer,
                                            Frozen frozen);

// The settings under which a checkpoint keeps the digest of its data.
remat::Metadata settings_of(const DataDigest& digest);
// Throws if the checkpoint was saved on other data. Warns if it cannot tell, as with one that has no digest.
void require_same_data(const std::string& checkpoint, const DataDigest& digest);

}  // namespace examples
