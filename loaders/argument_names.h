#pragma once

namespace remat::data {

// What the loaders' messages call their arguments. A program with a command line names its flags here.
struct ArgumentNames {
  const char* batch_size = "batch_size";
  const char* bits = "bits";
  const char* classes = "classes";
  const char* format = "format";
};

}  // namespace remat::data
