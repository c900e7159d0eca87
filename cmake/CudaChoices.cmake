# Whether a toolkit suits this machine. These functions take all their facts as arguments, so that tests can invent them.

# Sets `chosen` to the architectures to compile for, and `reason` to why any card is not among them.
# `cards` is nvidia-smi's list of compute capabilities, `gpu_code` is the text of nvcc --list-gpu-code, and `cuda` and
# `cudnn` are versions.
function(remat_choose_architectures chosen reason cards gpu_code cuda cudnn)
  string(REGEX MATCHALL "[^\r\n]+" capabilities "${cards}")
  list(FILTER capabilities INCLUDE REGEX "^[0-9]+\\.[0-9]$")  # its complaints also have numbers in them
  string(REGEX MATCHALL "[0-9]+" targets "${gpu_code}")
  list(REMOVE_DUPLICATES capabilities)
  if(NOT capabilities)
    set(capabilities 9.0)
  endif()
  set(architectures "")
  set(reasons "")
  foreach(capability ${capabilities})
    string(REPLACE "." "" architecture ${capability})
    set(card "a GPU of compute capability ${capability}")
    if(architecture LESS 70)  # the kernels take their arguments as __grid_constant__
      list(APPEND reasons "${card} is too old, since remat needs 7.0 or later.")
    elseif(architecture LESS 75 AND (NOT architecture IN_LIST targets OR cudnn VERSION_GREATER_EQUAL 9.11))
      list(APPEND reasons "${card} needs CUDA 12 and a cuDNN from 9.0 to 9.10, not CUDA ${cuda} and cuDNN ${cudnn}. \
Name them with -DCUDAToolkit_ROOT and -DCUDNN_ROOT in a new build folder.")
    elseif(NOT architecture IN_LIST targets)
      list(APPEND reasons "${card} needs a later CUDA than ${cuda}. \
Name one with -DCUDAToolkit_ROOT in a new build folder.")
    else()
      list(APPEND architectures ${architecture})
    endif()
  endforeach()
  list(JOIN reasons " Also, " reasons)
  set(${chosen} "${architectures}" PARENT_SCOPE)
  set(${reason} "${reasons}" PARENT_SCOPE)
endfunction()

# NVIDIA's Debian packages call the header cudnn_version_v9.h.
function(remat_read_cudnn_version version include_folder)
  file(GLOB headers "${include_folder}/cudnn_version*.h")
  set(numbers "")
  if(headers)
    list(GET headers 0 header)
    file(STRINGS ${header} numbers REGEX "^#define CUDNN_(MAJOR|MINOR) ")
    list(TRANSFORM numbers REPLACE "[^0-9]" "")
    list(JOIN numbers "." numbers)
  endif()
  set(${version} "${numbers}" PARENT_SCOPE)
endfunction()

# Sets `complaint` if nvcc cannot compile here. Each toolkit refuses compilers, and clashes with glibcs, that came after it.
function(remat_try_nvcc complaint nvcc scratch_folder)
  separate_arguments(flags NATIVE_COMMAND "$ENV{CUDAFLAGS} ${CMAKE_CUDA_FLAGS}")
  if(NOT "$ENV{CUDAHOSTCXX}" STREQUAL "")
    list(APPEND flags -ccbin "$ENV{CUDAHOSTCXX}")
  elseif(CMAKE_CUDA_HOST_COMPILER)
    list(APPEND flags -ccbin ${CMAKE_CUDA_HOST_COMPILER})
  endif()
  file(WRITE ${scratch_folder}/try_nvcc.cu "__global__ void kernel() {}\n")
  execute_process(COMMAND ${nvcc} ${flags} -std=c++20 -c try_nvcc.cu WORKING_DIRECTORY ${scratch_folder}
                  RESULT_VARIABLE failed OUTPUT_VARIABLE output ERROR_VARIABLE output)
  set(${complaint} "" PARENT_SCOPE)
  if(failed)
    set(${complaint} "${nvcc} cannot compile on this system. In a new build folder, name an older compiler with \
-DCMAKE_CUDA_HOST_COMPILER, or a later toolkit with -DCUDAToolkit_ROOT (scripts/fetch-cuda gets one). It said:\n${output}"
        PARENT_SCOPE)
  endif()
endfunction()
