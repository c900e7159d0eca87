#pragma once

#include <remat/base/error.h>

#include <initializer_list>
#include <ostream>
#include <string>

namespace remat::internal {

// A reference to anything that prints. It keeps the streams out of the thousands of places that check something.
class Printable {
 public:
  template <class T>
  Printable(const T& value)
      : value_(&value), print_([](std::ostream& out, const void* erased) { out << *static_cast<const T*>(erased); }) {}
  Printable(const char* text)
      : value_(text), print_([](std::ostream& out, const void* erased) { out << static_cast<const char*>(erased); }) {}

  void print(std::ostream& out) const { print_(out, value_); }

 private:
  const void* value_;
  void (*print_)(std::ostream&, const void*);
};

std::string joined(std::initializer_list<Printable> parts);
[[noreturn, gnu::cold]] void throw_error(std::initializer_list<Printable> message);

// Prints one line to the standard error.
void warn(const std::string& message);

template <class... Parts>
std::string concat(const Parts&... parts) {
  return joined({parts...});
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... message) {
  throw_error({message...});
}

template <class... Parts>
void require(bool holds, const Parts&... message) {
  if (!holds) throw_error({message...});
}

}  // namespace remat::internal
