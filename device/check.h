#pragma once

#include <remat/device/error.h>

#include <sstream>
#include <string>

namespace remat::internal {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... message) {
  throw Error(concat(message...));
}

template <class... Parts>
void require(bool holds, const Parts&... message) {
  if (!holds) fail(message...);
}

}  // namespace remat::internal
