remat_add_layer(device
  SOURCES backend.cc bytes.cc cpu_backend.cc device.cc
  CUDA_SOURCES
    cuda/address_range.cc cuda/cuda_backend.cc cuda/launch_batch.cc cuda/launch_queue.cc cuda/memory_kernels.cu
    cuda/staging.cc cuda/status.cc cuda/stopwatch.cu
  USES allocator
  LIBRARIES absl::cleanup absl::flat_hash_map absl::str_format absl::strings)
