#pragma once

#include <remat/runtime/profile.h>

#include <nlohmann/json.hpp>

namespace remat::internal {

nlohmann::ordered_json json_of(const Profile& profile);
// Bytes of names that are not UTF-8 become U+FFFD.
std::string json_text(const nlohmann::ordered_json& json, int indent = -1);

}  // namespace remat::internal
