# Sets REMAT_WITH_CUDA, and if it is on, makes the target remat_cuda_libraries.
set(REMAT_WITH_CUDA OFF)
if(NOT REMAT_CUDA)
  return()
endif()
include(${CMAKE_CURRENT_LIST_DIR}/CudaChoices.cmake)

function(remat_explain_no_cuda level reason)
  if(NOT REMAT_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "REMAT_CUDA is ${REMAT_CUDA}, but ${reason}")
  endif()
  message(${level} "remat: building for the CPU only: ${reason}")
endfunction()

find_package(CUDAToolkit 12.5 QUIET)
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  remat_explain_no_cuda(STATUS "there is no CUDA toolkit of version 12.5 or later")
  return()
endif()

find_path(CUDNN_INCLUDE_DIR cudnn_graph.h HINTS ${CUDNN_ROOT} ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES include)
find_library(CUDNN_LIBRARY NAMES cudnn libcudnn.so.9 HINTS ${CUDNN_ROOT} ${CUDAToolkit_LIBRARY_DIR} PATH_SUFFIXES lib)
if(NOT CUDNN_INCLUDE_DIR OR NOT CUDNN_LIBRARY)
  remat_explain_no_cuda(WARNING "there is no cuDNN 9; install it, or name its folder with -DCUDNN_ROOT")
  return()
endif()

set(nvcc ${CMAKE_CUDA_COMPILER})
if(NOT nvcc)
  set(nvcc ${CUDAToolkit_NVCC_EXECUTABLE})
endif()

set(architectures "")
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE cards ERROR_QUIET)
  execute_process(COMMAND ${nvcc} --list-gpu-code OUTPUT_VARIABLE targets)
  remat_read_cudnn_version(cudnn_version ${CUDNN_INCLUDE_DIR})
  remat_choose_architectures(architectures left_out "${cards}" "${targets}"
                             ${CUDAToolkit_VERSION_MAJOR}.${CUDAToolkit_VERSION_MINOR} "${cudnn_version}")
  if(NOT architectures)
    remat_explain_no_cuda(WARNING "${left_out}")
    return()
  elseif(left_out)
    message(WARNING "remat: not building for every GPU here: ${left_out}")
  endif()
endif()

# enable_language ends the configuration if nvcc does not work, so it is tried first.
if(NOT CMAKE_CUDA_COMPILER AND NOT REMAT_NVCC_WORKS)
  remat_try_nvcc(complaint ${nvcc} ${PROJECT_BINARY_DIR}/CMakeFiles)
  if(complaint)
    remat_explain_no_cuda(WARNING "${complaint}")
    return()
  endif()
  set(REMAT_NVCC_WORKS ON CACHE INTERNAL "")
endif()

# cudnn-frontend is headers only, and NVIDIA ships it as a Python wheel.
macro(remat_find_cudnn_frontend)
  find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h PATH_SUFFIXES include
            HINTS ${PROJECT_SOURCE_DIR}/.deps/cudnn-frontend ${PROJECT_BINARY_DIR}/cudnn-frontend)
endmacro()
remat_find_cudnn_frontend()
if(NOT CUDNN_FRONTEND_INCLUDE_DIR)
  message(STATUS "remat: fetching cudnn-frontend with pip")
  execute_process(COMMAND ${PROJECT_SOURCE_DIR}/scripts/fetch-cudnn-frontend ${PROJECT_BINARY_DIR}/cudnn-frontend)
  remat_find_cudnn_frontend()
endif()
if(NOT CUDNN_FRONTEND_INCLUDE_DIR)
  remat_explain_no_cuda(WARNING "there is no cudnn-frontend; name its headers with -DCUDNN_FRONTEND_INCLUDE_DIR")
  return()
endif()

if(architectures)
  set(CMAKE_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "The GPUs to compile for")
endif()
set(CMAKE_CUDA_COMPILER ${nvcc})
enable_language(CUDA)
set(REMAT_WITH_CUDA ON)
# CMake 3.25.1 and older do not know nvcc's flag for C++20.
if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
set(CMAKE_CUDA_STANDARD 20)

# The runtime is static and the driver is not linked, so that a program starts on a machine with no driver.
# CMake's target for NVRTC would link the driver.
add_library(remat_cuda_libraries INTERFACE)
target_include_directories(remat_cuda_libraries SYSTEM INTERFACE
                           ${CUDAToolkit_INCLUDE_DIRS} ${CUDNN_INCLUDE_DIR} ${CUDNN_FRONTEND_INCLUDE_DIR})
target_compile_definitions(remat_cuda_libraries INTERFACE CUDNN_FRONTEND_SKIP_JSON_LIB)
target_link_libraries(remat_cuda_libraries INTERFACE CUDA::cudart_static CUDA::cublasLt ${CUDA_nvrtc_LIBRARY} ${CUDNN_LIBRARY})
