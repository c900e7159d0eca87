add_library(remat_command_line STATIC command_line.cc)
target_include_directories(remat_command_line PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(remat_command_line PUBLIC remat::remat remat_options
                      absl::flags absl::flags_parse absl::flags_reflection absl::str_format absl::strings)

add_library(remat_example_support STATIC models/resnet.cc training/image_data.cc training/progress_line.cc)
target_link_libraries(remat_example_support PUBLIC remat_command_line)

add_executable(train_resnet train_resnet.cc)
target_link_libraries(train_resnet PRIVATE remat_example_support)
