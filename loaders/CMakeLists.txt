remat_add_layer(loaders
  SOURCES
    batch_workers.cc byte_file.cc colour_reader.cc fingerprint.cc folder_walk.cc image_decoding.cc image_folders.cc
    image_loader.cc image_orientation.cc image_resizing.cc marked_tokens.cc order.cc packed_documents.cc
    segmented_images.cc token_file.cc token_layout.cc worker_pool.cc
  USES nn)

# Each of these is optional, and a file that needs a missing one is refused by name.
set(REMAT_IMAGE_FORMATS "")
foreach(format JPEG PNG)
  find_package(${format} QUIET)
  target_compile_definitions(remat_layer_loaders PRIVATE REMAT_WITH_${format}=$<BOOL:${${format}_FOUND}>)
  if(${format}_FOUND)
    target_link_libraries(remat_layer_loaders PRIVATE ${format}::${format})
    list(APPEND REMAT_IMAGE_FORMATS ${format})
  else()
    message(WARNING "remat: the loaders will not read ${format} files (Debian and Ubuntu: libjpeg-dev, libpng-dev)")
  endif()
endforeach()
set(REMAT_IMAGE_FORMATS ${REMAT_IMAGE_FORMATS} PARENT_SCOPE)

find_library(EXIF_LIBRARY exif)
find_path(EXIF_INCLUDE_DIR libexif/exif-data.h)
if(EXIF_LIBRARY AND EXIF_INCLUDE_DIR)
  target_compile_definitions(remat_layer_loaders PRIVATE REMAT_WITH_EXIF=1)
  target_include_directories(remat_layer_loaders SYSTEM PRIVATE ${EXIF_INCLUDE_DIR})
  target_link_libraries(remat_layer_loaders PRIVATE ${EXIF_LIBRARY})
  set(REMAT_WITH_EXIF ON PARENT_SCOPE)
else()
  target_compile_definitions(remat_layer_loaders PRIVATE REMAT_WITH_EXIF=0)
  message(WARNING "remat: the loaders will not turn photos upright for their masks (Debian and Ubuntu: libexif-dev)")
endif()
