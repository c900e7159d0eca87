# Builds remat._C, which is the engine and the PyTorch front end, and the tools for traces. It needs neither nvcc nor cuDNN.
set(REMAT_WITH_CUDA OFF)  # of the native back end
set(REMAT_INSTALL OFF)  # of the C++ libraries
string(REPLACE -O3 -O2 CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
# pip's folder has a new name in each build. In __FILE__ it would get into the package, and defeat a compiler's cache.
add_compile_options(-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
if(NOT CMAKE_AR)  # conda's compiler comes with no plain ar
  set(CMAKE_AR ${CMAKE_CXX_COMPILER_AR})
  set(CMAKE_RANLIB ${CMAKE_CXX_COMPILER_RANLIB})
endif()
include(python/Libraries.cmake)
include(cmake/Dependencies.cmake)
# Most of the time goes to headers, so each layer is compiled as one file.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
# For the optimizer's work on the host. Without it, that runs on one thread.
find_package(OpenMP QUIET COMPONENTS CXX)
include(cmake/Options.cmake)
include(cmake/Layers.cmake)
include(cmake/Libraries.cmake)
foreach(folder base allocator device runtime python)
  add_subdirectory(${folder})
endforeach()
if(SKBUILD_SCRIPTS_DIR)  # under pip
  add_subdirectory(cli)
  add_subdirectory(tools)
  install(TARGETS remat-replay remat-report DESTINATION ${SKBUILD_SCRIPTS_DIR})
endif()
