remat_add_layer(device
  SOURCES backend.cc bytes.cc cpu_backend.cc device.cc
  CUDA_SOURCES cuda/address_range.cc cuda/cuda_backend.cc cuda/memory_kernels.cu cuda/staging.cc cuda/status.cc
  USES allocator
  LIBRARIES absl::str_format absl::strings)
