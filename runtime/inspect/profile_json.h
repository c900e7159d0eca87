#pragma once

#include <remat/base/json_text.h>
#include <remat/runtime/inspect/profile.h>

namespace remat::internal {

nlohmann::ordered_json json_of(const Profile& profile);

}  // namespace remat::internal
