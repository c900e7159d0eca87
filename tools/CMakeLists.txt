add_executable(remat-replay replay.cc)
target_link_libraries(remat-replay PRIVATE remat_command_line)
