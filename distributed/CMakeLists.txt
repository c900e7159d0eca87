remat_add_layer(distributed
  SOURCES checkpoint.cc collectives.cc data_parallel.cc job.cc launcher.cc pending.cc reducer.cc sharded_state.cc
  USES nn)

# Both are optional. A program that needs a missing one is told so when it starts, or first uses a GPU with others.
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
set(REMAT_WITH_MPI ${MPI_CXX_FOUND})
set(REMAT_WITH_NCCL OFF)
if(REMAT_WITH_MPI)
  target_sources(remat_layer_distributed PRIVATE mpi_collectives.cc mpi_job.cc rank_watch.cc)
  target_link_libraries(remat_layer_distributed PRIVATE MPI::MPI_CXX)
else()
  message(WARNING "remat: programs will not run under mpirun (Debian and Ubuntu: libopenmpi-dev, openmpi-bin)")
endif()

if(REMAT_WITH_MPI AND REMAT_WITH_CUDA)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${NCCL_ROOT} ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES include)
  find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 HINTS ${NCCL_ROOT} ${CUDAToolkit_LIBRARY_DIR} PATH_SUFFIXES lib)
  if(NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
    set(REMAT_WITH_NCCL ON)
    target_sources(remat_layer_distributed PRIVATE nccl_collectives.cc)
    set_source_files_properties(nccl_collectives.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
    target_include_directories(remat_layer_distributed SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
    target_link_libraries(remat_layer_distributed PRIVATE ${NCCL_LIBRARY} remat_cuda_libraries)
  else()
    message(WARNING "remat: ranks will not train on GPUs: there is no NCCL; install it, or name its folder with -DNCCL_ROOT")
  endif()
endif()

foreach(library MPI NCCL)
  target_compile_definitions(remat_layer_distributed PRIVATE REMAT_WITH_${library}=$<BOOL:${REMAT_WITH_${library}}>)
  set(REMAT_WITH_${library} ${REMAT_WITH_${library}} PARENT_SCOPE)
endforeach()
