// What a program checks, before any work, of the files that it will write.
#pragma once

#include <string>
#include <vector>

namespace remat::cli {

// An empty path stands for none.
struct NamedPath {
  std::string name;  // as a message calls it: "--stats", or "the trace"
  std::string path;
};
using NamedPaths = std::vector<NamedPath>;

// Throws if an output could not be written, or is the same file as another.
void require_writable(const NamedPaths& outputs);
// Throws if an output is one of the `kept` files, under any spelling or through any link, or will be once it is
// written. Devices and pipes, such as /dev/null, hold nothing to lose.
void require_apart(const NamedPaths& outputs, const NamedPath& kept);
void require_apart(const NamedPaths& outputs, const std::string& name, const std::vector<std::string>& kept);

}  // namespace remat::cli
