find_package(GTest REQUIRED)

# A GoogleTest program `NAME_test` from source patterns relative to this folder.
function(tandem_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LINKS" ${ARGN})
  file(GLOB sources CONFIGURE_DEPENDS ${ARG_SOURCES})
  if(NOT sources)
    return()
  endif()
  add_executable(${name}_test ${sources})
  target_link_libraries(${name}_test PRIVATE ${ARG_LINKS} GTest::gmock GTest::gtest_main)
  target_compile_options(${name}_test PRIVATE -O0)  # Test bodies take longer to optimise than to run.
  add_test(NAME ${name} COMMAND ${name}_test)
endfunction()

tandem_library(test_support SOURCES support/*.cc LINKS tandem_formats tandem_quant)

tandem_test(quant SOURCES kernels/base/*.cc kernels/quant/*.cc LINKS tandem_quant)
tandem_test(ops SOURCES kernels/*.cc LINKS tandem_cpu tandem_quant tandem_comm_cuda)
set_source_files_properties(kernels/naive_ops.cc kernels/op_test.cc PROPERTIES COMPILE_OPTIONS -O2)
tandem_test(comm SOURCES comm/*.cc LINKS tandem_cpu tandem_comm_cuda)
set_source_files_properties(comm/script.cc PROPERTIES COMPILE_OPTIONS -O2)
tandem_test(formats SOURCES models/*.cc models/formats/*.cc LINKS tandem_formats tandem_quant)
tandem_test(text SOURCES models/text/*.cc LINKS tandem_text)
tandem_test(runtime SOURCES runtime/*.cc models/arch/*.cc LINKS tandem_runtime tandem_convert tandem_test_support)
tandem_test(tools SOURCES tools/*.cc LINKS tandem_commands tandem_test_support)
if(TANDEM_HAS_CUDA)
  add_subdirectory(cuda)
endif()
