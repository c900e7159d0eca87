# A project of its own, built against the installed package:
#   cmake -S examples/custom_op -B build-op -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build-op
cmake_minimum_required(VERSION 3.25)
project(custom_op LANGUAGES CXX)

find_package(remat REQUIRED)
add_executable(softplus softplus.cc)
target_link_libraries(softplus PRIVATE remat::remat)

# Where remat has CUDA, nvcc compiles the same file, and so adds its GPU kernel.
if(remat_WITH_CUDA)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  set(CMAKE_CUDA_ARCHITECTURES ${remat_CUDA_ARCHITECTURES} CACHE STRING "")
  enable_language(CUDA)
  set_source_files_properties(softplus.cc PROPERTIES LANGUAGE CUDA)
  set_target_properties(softplus PROPERTIES CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
endif()
