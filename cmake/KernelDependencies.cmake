# What the native tensors need beyond the engine.
find_package(ZLIB QUIET)
remat_require(ZLIB_FOUND zlib zlib1g-dev)
find_library(OPENBLAS_LIBRARY openblas)
find_path(OPENBLAS_INCLUDE_DIR openblas_config.h PATH_SUFFIXES openblas)
remat_require(OPENBLAS_LIBRARY OpenBLAS libopenblas-dev)
remat_require(OPENBLAS_INCLUDE_DIR "OpenBLAS's headers" libopenblas-dev)

# Without OpenMP the CPU kernels run on one thread, and give the same bits. ThreadSanitizer cannot see into it.
if(NOT REMAT_SANITIZE MATCHES "thread|fuzzer")
  find_package(OpenMP QUIET COMPONENTS CXX)
endif()

# It must run on OpenMP, through which each call is held to one thread.
set(REMAT_WITH_ONEDNN OFF)
if(REMAT_ONEDNN AND OpenMP_CXX_FOUND)
  find_library(ONEDNN_LIBRARY dnnl)
  find_path(ONEDNN_INCLUDE_DIR oneapi/dnnl/dnnl_config.h)
  if(ONEDNN_LIBRARY AND ONEDNN_INCLUDE_DIR)
    file(STRINGS ${ONEDNN_INCLUDE_DIR}/oneapi/dnnl/dnnl_config.h runs_on_openmp REGEX "define DNNL_CPU_RUNTIME DNNL_RUNTIME_OMP")
  endif()
  if(runs_on_openmp)
    set(REMAT_WITH_ONEDNN ON)
  else()
    message(STATUS "remat: convolutions on the CPU will be slower without oneDNN for OpenMP (Debian and Ubuntu: libdnnl-dev)")
  endif()
endif()
