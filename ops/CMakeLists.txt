remat_add_layer(ops
  SOURCES
    common.cc
    convolution/convolution.cc
    convolution/convolution_cpu.cc
    convolution/engine_choice.cc
    convolution/plan_file.cc
    copy/cat.cc
    copy/copy.cc
    matmul/gemm_cpu.cc
    matmul/matmul.cc
    views/views.cc
  PORTABLE_SOURCES
    batch_norm/batch_norm.cc
    convolution/fold.cc
    copy/copy_kernel.cc
    creation/creation.cc
    elementwise/binary.cc
    elementwise/compare.cc
    elementwise/unary.cc
    optimizer/update.cc
    pooling/pooling.cc
    random/random.cc
    reduction/reduction.cc
    softmax/losses.cc
    softmax/softmax.cc
  CUDA_SOURCES
    convolution/convolution_cuda.cc
    convolution/cudnn_graph.cc
    matmul/gemm_cuda.cc
  USES runtime
  LIBRARIES ${OPENBLAS_LIBRARY})
target_include_directories(remat_ops SYSTEM PRIVATE ${OPENBLAS_INCLUDE_DIR})
