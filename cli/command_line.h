// What every program's main() does. Flags are declared with Abseil's ABSL_FLAG.
#pragma once

#include <absl/flags/flag.h>
#include <remat/base/check.h>

#include <functional>
#include <string>
#include <vector>

namespace remat::cli {

// concat(parts...) prints its arguments into one string. fail(parts...) throws that as an Error, and
// require(holds, parts...) does so unless `holds`.
using internal::concat;
using internal::fail;
using internal::require;

struct Usage {
  const char* synopsis;
  const char* source_file;  // the one whose flags --help lists
  size_t positional_arguments = 0;
  const char* shared_source_file = "";  // a second one
};

// Parses the flags, then calls `body` with the other arguments. An exception becomes a message and exit code 1.
// Flags may be spelled with hyphens or underscores.
int run_program(int argc, char** argv, const Usage& usage,
                const std::function<int(const std::vector<std::string>&)>& body);

// The value of a flag that only some programs have; empty in the others.
std::string flag_if_any(const char* name);

// Atomic, like the library's own writes.
void write_file(const std::string& path, const std::string& text);

}  // namespace remat::cli
