#pragma once

#include <nlohmann/json.hpp>

namespace remat::internal {

// Bytes of names that are not UTF-8 become U+FFFD.
inline std::string json_text(const nlohmann::ordered_json& json, int indent = -1) {
  return json.dump(indent, ' ', false, nlohmann::ordered_json::error_handler_t::replace);
}

}  // namespace remat::internal
