# Release 0.1.0 installed these headers, and a program may include any of them. Each now stands for <remat/remat.h>.
foreach(header
    device/bytes device/error
    nn/clip nn/conv_layers nn/data nn/layers nn/module nn/norm_layers nn/optim nn/ordered_dict nn/schedules
    nn/sequential nn/serialize nn/tensor_slot
    runtime/device_info runtime/dims runtime/dtype runtime/forecast runtime/memory runtime/modes runtime/origin
    runtime/phase runtime/profile runtime/profile/module_call runtime/stats runtime/tensor)
  remat_publish(${header}.h api/remat.h)
endforeach()
