# Installs the tools and what find_package(remat) reads, beside the libraries and their headers. CPack packs it all.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

if(TARGET remat-report)
  install(TARGETS remat-replay remat-report OPTIONAL)
endif()
install(PROGRAMS tools/make_tokens.py tools/pth_to_safetensors.py TYPE BIN)
install(DIRECTORY tools/remat_tokens TYPE BIN PATTERN __pycache__ EXCLUDE)
install(FILES LICENSE TYPE DOC)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/remat)
configure_package_config_file(cmake/remat-config.cmake.in ${PROJECT_BINARY_DIR}/package/remat-config.cmake
                              INSTALL_DESTINATION ${package_folder} PATH_VARS CMAKE_INSTALL_INCLUDEDIR CMAKE_INSTALL_LIBDIR)
write_basic_package_version_file(${PROJECT_BINARY_DIR}/package/remat-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${package_folder})

if(PROJECT_IS_TOP_LEVEL)
  set(back_end cpu)
  if(REMAT_WITH_CUDA)
    set(back_end cuda${CUDAToolkit_VERSION_MAJOR})
  endif()
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME remat-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR}-${back_end})
  set(CPACK_SOURCE_GENERATOR "")
  include(CPack)
endif()
