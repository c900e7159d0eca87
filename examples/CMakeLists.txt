add_library(remat_command_line STATIC command_line.cc flag_values.cc output_paths.cc)
target_include_directories(remat_command_line PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(remat_command_line PUBLIC remat::remat remat_options
                      absl::flags absl::flags_parse absl::flags_reflection absl::str_format absl::strings)

add_library(remat_example_support STATIC
  data/byte_file.cc data/expressions.cc data/fingerprint.cc data/image_data.cc data/order.cc
  models/gpt.cc models/resnet.cc models/tree_lstm.cc models/unet.cc)
target_link_libraries(remat_example_support PUBLIC remat_command_line PRIVATE ZLIB::ZLIB)

add_library(remat_images STATIC
  data/colour_reader.cc data/folder_walk.cc data/image_decoding.cc data/image_folders.cc data/image_loader.cc
  data/image_orientation.cc data/image_resizing.cc data/segmented_images.cc data/shapes.cc)
target_link_libraries(remat_images PUBLIC remat_example_support PRIVATE absl::cleanup Threads::Threads)
foreach(format JPEG PNG)
  find_package(${format} QUIET)
  target_compile_definitions(remat_images PRIVATE REMAT_WITH_${format}=$<BOOL:${${format}_FOUND}>)
  if(${format}_FOUND)
    target_link_libraries(remat_images PRIVATE ${format}::${format})
  else()
    message(WARNING "remat: the examples will not read ${format} files (Debian and Ubuntu: libjpeg-dev, libpng-dev)")
  endif()
endforeach()
find_library(EXIF_LIBRARY exif)
find_path(EXIF_INCLUDE_DIR libexif/exif-data.h)
if(EXIF_LIBRARY AND EXIF_INCLUDE_DIR)
  target_compile_definitions(remat_images PRIVATE REMAT_WITH_EXIF=1)
  target_include_directories(remat_images SYSTEM PRIVATE ${EXIF_INCLUDE_DIR})
  target_link_libraries(remat_images PRIVATE ${EXIF_LIBRARY})
else()
  target_compile_definitions(remat_images PRIVATE REMAT_WITH_EXIF=0)
  message(WARNING "remat: train_unet will not turn photos upright (Debian and Ubuntu: libexif-dev)")
endif()

add_library(remat_training STATIC
  data/token_file.cc data/token_layout.cc training/checkpoint_checks.cc training/options.cc training/progress_line.cc
  training/run_files.cc training/sizing.cc training/trainer.cc)
target_link_libraries(remat_training PUBLIC remat_images PRIVATE absl::cleanup)

foreach(program train_gpt train_resnet train_tree train_unet)
  add_executable(${program} ${program}.cc)
  target_link_libraries(${program} PRIVATE remat_training)
endforeach()
