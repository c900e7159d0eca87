#pragma once

#include <nlohmann/json.hpp>

#include <string>

namespace remat::internal {

// Parses a file's JSON in time linear in its length. It refuses more than `most_levels` of nesting, and a name that is
// twice in one object. Messages begin with `subject`.
nlohmann::json parse_bounded_json(const std::string& text, size_t most_levels, const char* subject);

}  // namespace remat::internal
