// The whole public interface. What it does not include is internal, and may change in any release.
#pragma once

#include <remat/device/bytes.h>
#include <remat/device/device.h>
#include <remat/device/error.h>
#include <remat/nn/clip.h>
#include <remat/nn/conv_layers.h>
#include <remat/nn/data.h>
#include <remat/nn/layers.h>
#include <remat/nn/module.h>
#include <remat/nn/norm_layers.h>
#include <remat/nn/optim.h>
#include <remat/nn/schedules.h>
#include <remat/nn/sequential.h>
#include <remat/nn/serialize.h>
#include <remat/ops/custom_op.h>
#include <remat/ops/functions.h>
#include <remat/ops/layer_functions.h>
#include <remat/runtime/device_info.h>
#include <remat/runtime/forecast.h>
#include <remat/runtime/memory.h>
#include <remat/runtime/modes.h>
#include <remat/runtime/phase.h>
#include <remat/runtime/profile.h>
#include <remat/runtime/stats.h>
#include <remat/runtime/tensor.h>
