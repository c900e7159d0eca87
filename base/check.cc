#include <remat/base/check.h>

#include <iostream>
#include <sstream>

namespace remat::internal {

std::string joined(std::initializer_list<Printable> parts) {
  std::ostringstream text;
  for (const Printable& part : parts) part.print(text);
  return text.str();
}

void warn(const std::string& message) { std::cerr << "remat: warning: " + message + "\n"; }

void throw_error(std::initializer_list<Printable> message) { throw Error(joined(message)); }

}  // namespace remat::internal
