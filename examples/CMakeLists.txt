# This folder also builds by itself, against an installed remat. To start a program of your own, copy it and run:
#   cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.25)
if(CMAKE_CURRENT_SOURCE_DIR STREQUAL CMAKE_SOURCE_DIR)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "")
  project(remat_examples LANGUAGES CXX)
  find_package(remat REQUIRED COMPONENTS cli distributed loaders)
  find_package(nlohmann_json 3.10 REQUIRED)
endif()

# The models and their made-up data, which the benchmarks and the tests use too.
add_library(example_models STATIC
  data/expressions.cc data/image_data.cc data/shapes.cc flag_values.cc
  models/gpt.cc models/llama.cc models/llama_config.cc models/llama_folder.cc models/resnet.cc models/rope.cc
  models/tree_lstm.cc models/unet.cc)
target_include_directories(example_models PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(example_models PUBLIC remat::loaders remat::remat remat::cli absl::str_format absl::strings
                      $<TARGET_NAME_IF_EXISTS:remat_options> PRIVATE nlohmann_json::nlohmann_json)

add_library(example_training STATIC
  training/checkpoint_checks.cc training/options.cc training/progress_line.cc training/run_files.cc training/sizing.cc
  training/task.cc training/trainer.cc)
target_link_libraries(example_training PUBLIC example_models remat::distributed PRIVATE absl::cleanup)
# Most of their time to compile goes to headers.
set_target_properties(example_models example_training PROPERTIES UNITY_BUILD ON)

foreach(program train_gpt train_llama train_resnet train_tree train_unet)
  add_executable(${program} ${program}.cc)
  target_link_libraries(${program} PRIVATE example_training)
endforeach()
