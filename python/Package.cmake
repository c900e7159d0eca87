# Builds remat._C: the engine and the PyTorch front end. It needs neither nvcc nor cuDNN.
set(REMAT_WITH_CUDA OFF)  # of the native back end
# Most of the time goes to headers, so each layer is compiled as one file.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
string(REPLACE -O3 -O2 CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
# For the optimizer's work on the host. Without it, that runs on one thread.
find_package(OpenMP QUIET COMPONENTS CXX)
include(cmake/Options.cmake)
include(cmake/Layers.cmake)
foreach(folder base allocator device runtime python)
  add_subdirectory(${folder})
endforeach()
