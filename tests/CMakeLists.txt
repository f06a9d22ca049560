find_package(GTest REQUIRED)

# An object, since the linker would leave it in an archive: nothing calls it.
add_library(as_the_program OBJECT as_the_program.cc)
target_link_libraries(as_the_program PUBLIC tandem_base)

# A GoogleTest program `NAME_test` from source patterns relative to this folder.
function(tandem_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LINKS" ${ARGN})
  file(GLOB sources CONFIGURE_DEPENDS ${ARG_SOURCES})
  if(NOT sources)
    return()
  endif()
  add_executable(${name}_test ${sources})
  target_link_libraries(${name}_test PRIVATE ${ARG_LINKS} as_the_program GTest::gmock GTest::gtest_main)
  target_compile_options(${name}_test PRIVATE -O0)  # Test bodies take longer to optimise than to run.
  tandem_unite(${name}_test)
  add_test(NAME ${name} COMMAND ${name}_test)
endfunction()

# Writes `copy` into the build folder: the project's `file` with texts replaced, in pairs of old and new.
function(write_variant file copy)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${file})
  file(READ ${PROJECT_SOURCE_DIR}/${file} source)
  while(ARGN)
    list(POP_FRONT ARGN old new)
    if(NOT source MATCHES "${old}")
      message(FATAL_ERROR "${file} no longer has '${old}', which its variant ${copy} replaces")
    endif()
    string(REPLACE "${old}" "${new}" source "${source}")
  endwhile()
  file(CONFIGURE OUTPUT ${copy} CONTENT "@source@" @ONLY)
endfunction()

# Gives `target` a CreateNAMETransports: such a variant of the CPU dies' transport.
function(add_thread_transport target name)
  write_variant(comm/threads/thread_transport.cc ${name}.cc ${ARGN} CreateThread Create${name} "size_t Thread" "size_t ${name}")
  target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name}.cc)
endfunction()
set(narrow_counts int32_t int8_t kFirstCount "kFirstCount % 256")

tandem_library(test_support SOURCES support/*.cc LINKS tandem_convert tandem_runtime)

if(TANDEM_TSAN)
  include(threads/threads.cmake)
  return()
endif()

tandem_test(quant SOURCES kernels/base/*.cc kernels/quant/*.cc LINKS tandem_quant)
set_source_files_properties(kernels/base/signal_test.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)  # For its #undef.
tandem_test(gpu_formats SOURCES kernels/cuda/*.cc LINKS tandem_quant tandem_cpu)
target_include_directories(gpu_formats_test BEFORE PRIVATE kernels/cuda/host)
target_compile_options(gpu_formats_test PRIVATE -Wno-unknown-pragmas)
tandem_test(ops SOURCES kernels/*.cc LINKS tandem_cpu tandem_quant tandem_comm_cuda)
set_source_files_properties(kernels/naive_ops.cc kernels/op_test.cc PROPERTIES COMPILE_OPTIONS -O2)
tandem_library(test_link SOURCES comm/linked_dies.cc comm/script.cc LINKS tandem_cpu tandem_comm_cuda)
tandem_test(comm SOURCES comm/*_test.cc LINKS tandem_test_link)
add_thread_transport(comm_test OneSlot "kSlots = 2" "kSlots = 1")
add_thread_transport(comm_test Narrow ${narrow_counts})
tandem_test(formats SOURCES models/*.cc models/formats/*.cc LINKS tandem_formats tandem_quant)
tandem_test(text SOURCES models/text/*.cc LINKS tandem_text)
tandem_test(runtime SOURCES runtime/*.cc
  LINKS tandem_runtime tandem_sensors tandem_convert tandem_test_support)
add_library(fake_nvml MODULE runtime/fake/nvml.cc)
add_dependencies(runtime_test fake_nvml)
set_source_files_properties(runtime/timeline_test.cc PROPERTIES
  COMPILE_DEFINITIONS TANDEM_FAKE_NVML="$<TARGET_FILE:fake_nvml>")
tandem_test(tools SOURCES tools/*.cc LINKS tandem_commands tandem_test_support)
tandem_test(doctor SOURCES tools/doctor/*.cc LINKS tandem_doctor)
add_dependencies(doctor_test fake_nvml)
target_compile_definitions(doctor_test PRIVATE TANDEM_FAKE_NVML="$<TARGET_FILE:fake_nvml>")
foreach(part report probe serve)
  tandem_test(${part} SOURCES tools/${part}/*.cc LINKS tandem_commands tandem_test_support)
endforeach()
if(TANDEM_HAS_CUDA)
  add_subdirectory(cuda)
endif()
