// Flags of type std::optional, for an Abseil from before 20220623, such as Ubuntu 22.04's. CMake includes this ahead of
// each program's source, since Abseil's templates see only the overloads that are declared before them.
#pragma once

#include <absl/strings/string_view.h>

#include <optional>
#include <string>

namespace absl {
ABSL_NAMESPACE_BEGIN
namespace flags_internal {

template <class T>
bool AbslParseFlag(string_view text, std::optional<T>* flag, std::string* error);
template <class T>
std::string AbslUnparseFlag(const std::optional<T>& flag);

}  // namespace flags_internal
ABSL_NAMESPACE_END
}  // namespace absl

#include <absl/flags/marshalling.h>

// An empty text stands for no value, as in later releases.
template <class T>
bool absl::flags_internal::AbslParseFlag(string_view text, std::optional<T>* flag, std::string* error) {
  flag->reset();
  return text.empty() || ParseFlag(text, &flag->emplace(), error);
}

template <class T>
std::string absl::flags_internal::AbslUnparseFlag(const std::optional<T>& flag) {
  return flag ? UnparseFlag(*flag) : "";
}
