tandem_library(convert SOURCES convert/*.cc LINKS tandem_formats tandem_quant)
add_subdirectory(report)
add_subdirectory(ab)
add_subdirectory(probe)
add_subdirectory(doctor)
add_subdirectory(serve)
tandem_library(commands SOURCES commands/*.cc
  LINKS tandem_runtime tandem_text tandem_convert tandem_report tandem_ab tandem_probe tandem_doctor tandem_serve
        CLI11::CLI11)
target_compile_definitions(tandem_commands PUBLIC TANDEM_VERSION="${PROJECT_VERSION}")

add_executable(tandem main.cc)
target_link_libraries(tandem PRIVATE tandem_commands)
set_target_properties(tandem PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
