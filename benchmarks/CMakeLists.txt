add_executable(bench_resnet_step resnet_step.cc)
target_link_libraries(bench_resnet_step PRIVATE remat_example_support nlohmann_json::nlohmann_json)

find_package(benchmark CONFIG QUIET)
if(benchmark_FOUND)
  add_executable(bench_bookkeeping bookkeeping.cc)
  target_link_libraries(bench_bookkeeping PRIVATE remat::remat remat_options benchmark::benchmark)
endif()
