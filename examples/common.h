// The examples use remat's command-line helpers and its loaders without their namespaces.
#pragma once

#include <remat/cli.h>
#include <remat/loaders.h>
#include <remat/remat.h>

namespace examples {

using namespace remat::cli;
using namespace remat::data;

inline constexpr ArgumentNames kFlagNames{
    .batch_size = "--batch", .bits = "--image-bits", .classes = "--classes", .format = "--format"};

}  // namespace examples
