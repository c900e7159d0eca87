// Reading, replaying and reporting on traces. It links with remat::engine, which has no tensors and needs no GPU.
#pragma once

#include <remat/base/bytes.h>
#include <remat/base/error.h>
#include <remat/runtime/inspect/profile.h>
#include <remat/runtime/trace/trace_file.h>
