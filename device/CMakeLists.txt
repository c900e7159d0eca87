remat_add_layer(device
  SOURCES backend.cc card.cc cpu_backend.cc cpu_link.cc device.cc dry_backend.cc hardware.cc host_pages.cc marks.cc
  CUDA_SOURCES
    cuda/address_range.cc cuda/arena_memory.cc cuda/cuda_backend.cc cuda/cuda_link.cc cuda/driver.cc
    cuda/gpu_hardware.cc cuda/launch_batch.cc cuda/launch_queue.cc cuda/library_status.cc cuda/memory_kernels.cu cuda/nvtx.cc
    cuda/plain_allocation.cc cuda/staging.cc cuda/status.cc cuda/stopwatch.cu cuda/timers.cc
  USES allocator base)
