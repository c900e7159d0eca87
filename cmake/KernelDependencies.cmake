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
