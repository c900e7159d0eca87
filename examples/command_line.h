// What every program's main() does. Flags are declared with ABSL_FLAG.
#pragma once

#include <absl/flags/flag.h>
#include <remat/device/check.h>

#include <functional>
#include <string>
#include <vector>

namespace examples {

using remat::internal::require;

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

}  // namespace examples
