# The .deb and the .tar.gz. tools/package.sh runs CPack.
if(NOT TANDEM_HAS_CUDA)
  set(flavour cpu)
elseif(CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)37")
  set(flavour k80)
else()
  set(flavour cuda${CUDAToolkit_VERSION_MAJOR})
endif()

set(CPACK_GENERATOR DEB TGZ)
if(TANDEM_BUNDLE_PREFIX)
  set(CPACK_GENERATOR TGZ)
  string(APPEND flavour -portable)
endif()
set(CPACK_PACKAGE_FILE_NAME tandem-${PROJECT_VERSION}-${flavour}-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR}/packages)
set(CPACK_PACKAGE_CONTACT "The tandem maintainers")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Runs one language model across the dies of a Tesla K80")
set(CPACK_PACKAGE_DESCRIPTION "It also runs on other NVIDIA GPUs and on the CPU, and has an HTTP server.")
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
  OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)

# The package depends on no driver: apt might replace the one that is there.
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_PROJECT_CONFIG_FILE ${CMAKE_CURRENT_LIST_DIR}/optional_mpi.cmake)
set(CPACK_DEBIAN_PACKAGE_DEPENDS ca-certificates)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "bash-completion, libabsl-dev, libcurl4-openssl-dev, libpcre2-dev, \
libspdlog-dev, libssl-dev, libutf8proc-dev, nlohmann-json3-dev, openmpi-bin, pkg-config")
include(CPack)
