# What `cmake --install` puts where. The component "program" runs models; "engine" is for find_package(tandem).
# No installed file names the prefix, so the tree can be moved.
option(TANDEM_BUNDLE_NVIDIA "Install the toolkit's cuBLAS, and the NCCL of TANDEM_NCCL_DIR, with the program" OFF)
set(TANDEM_BUNDLE_PREFIX "" CACHE PATH "A conda prefix whose libraries are installed with the program")

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME program)
set(private lib/tandem)

install(TARGETS tandem DESTINATION bin)
install(FILES packaging/tandem.service DESTINATION lib/systemd/system)
install(FILES packaging/completion.bash DESTINATION share/bash-completion/completions RENAME tandem)
install(FILES README.md CHANGELOG.md DESTINATION share/doc/tandem)
install(FILES third_party/README.md DESTINATION share/doc/tandem/third_party)
install(DIRECTORY docs DESTINATION share/doc/tandem)

set(search_path $ORIGIN/../${private})
if(TANDEM_HAS_CUDA AND TANDEM_BUNDLE_NVIDIA)
  set(major ${CUDAToolkit_VERSION_MAJOR})
  set(libraries ${CUDAToolkit_LIBRARY_DIR}/libcublas.so.${major} ${CUDAToolkit_LIBRARY_DIR}/libcublasLt.so.${major})
  if(TANDEM_NCCL_DIR)
    list(APPEND libraries ${TANDEM_NCCL_DIR}/libnccl.so.2)
  endif()
  foreach(library ${libraries})
    get_filename_component(name ${library} NAME)
    get_filename_component(file ${library} REALPATH)
    install(FILES ${file} DESTINATION ${private} RENAME ${name})
  endforeach()
else()
  list(APPEND search_path ${TANDEM_NVIDIA_DIRS})
endif()
# To change the path at installation, CMake would pad it with empty entries, which mean the current folder.
set_target_properties(tandem PROPERTIES
  INSTALL_RPATH "${search_path}" INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)

if(TANDEM_BUNDLE_PREFIX)
  find_program(PATCHELF patchelf REQUIRED)
  configure_file(packaging/bundle.cmake.in bundle.cmake @ONLY)
  install(SCRIPT ${PROJECT_BINARY_DIR}/bundle.cmake)
  return()  # The engine's archives are of no use without that prefix's headers.
endif()

if(TARGET tandem_mpi)  # Not in the portable tarball, which must need no library outside it.
  set_target_properties(tandem_mpi PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)
  install(TARGETS tandem_mpi DESTINATION ${private})
endif()

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME engine)
set(exported ${TANDEM_ENGINE_LIBRARIES})
if(TANDEM_HAS_CUDA)
  list(APPEND exported cudart)
  install(FILES $<TARGET_FILE:CUDA::cudart_static> DESTINATION ${private})
endif()
foreach(name ${exported})
  set_target_properties(tandem_${name} PROPERTIES EXPORT_NAME ${name})
  install(TARGETS tandem_${name} EXPORT tandem DESTINATION ${private})
endforeach()
install(EXPORT tandem NAMESPACE tandem:: FILE tandemTargets.cmake DESTINATION lib/cmake/tandem)

# The public headers of models/text, the others that the docs name, and those that they include.
set(pending byte_bpe chat_prompt chat_request chat_template merger reply_parser reply_stops reply_tags reply_tools
  request_json sentence_piece special_tokens text_file tokenizer utf8 vocabulary word_splitter)
list(TRANSFORM pending REPLACE ".+" "models/text/\\0.h")
list(APPEND pending runtime/chat.h runtime/engine.h runtime/scheduler.h models/checkpoint.h kernels/base/status.h
  kernels/base/option.h kernels/base/watchdog.h comm/link_child.h comm/nccl_output.h models/formats/temporary_name.h)
set(headers "")
while(pending)
  list(POP_FRONT pending header)
  if(header IN_LIST headers)
    continue()
  endif()
  list(APPEND headers ${header})
  get_filename_component(folder ${header} DIRECTORY)
  install(FILES ${header} DESTINATION include/tandem/${folder})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
  file(STRINGS ${header} included REGEX "^#include \"(comm|kernels|models|runtime)/")
  list(TRANSFORM included REPLACE "^#include \"([^\"]+)\".*" "\\1")
  list(APPEND pending ${included})
endwhile()

include(CMakePackageConfigHelpers)
configure_package_config_file(packaging/tandemConfig.cmake.in tandemConfig.cmake
  INSTALL_DESTINATION lib/cmake/tandem NO_SET_AND_CHECK_MACRO NO_CHECK_REQUIRED_COMPONENTS_MACRO)
write_basic_package_version_file(tandemConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/tandemConfig.cmake ${PROJECT_BINARY_DIR}/tandemConfigVersion.cmake
  DESTINATION lib/cmake/tandem)
