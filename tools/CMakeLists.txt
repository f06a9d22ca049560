tandem_library(convert SOURCES convert/*.cc LINKS tandem_formats tandem_quant)
tandem_library(sensors COLD SOURCES measure/sensors/*.cc LINKS tandem_base ${CMAKE_DL_LIBS})
foreach(part report ab probe doctor)
  add_subdirectory(measure/${part})
endforeach()
add_subdirectory(serve)
tandem_library(commands COLD SOURCES cli/*.cc EXCEPT cli/main.cc HOT cli/score_card.cc
  LINKS tandem_runtime tandem_text tandem_convert tandem_report tandem_ab tandem_probe tandem_doctor tandem_serve
    PkgConfig::LIBEDIT)
target_compile_definitions(tandem_commands PUBLIC TANDEM_VERSION="${PROJECT_VERSION}")
tandem_library(main COLD APART SOURCES cli/main.cc LINKS tandem_commands CLI11::CLI11)

# Of a template's copies the linker keeps the first, so the optimised objects come before any COLD archive.
add_executable(tandem)
foreach(name text formats runtime plan serve convert)
  target_sources(tandem PRIVATE $<TARGET_OBJECTS:tandem_${name}>)
endforeach()
target_link_libraries(tandem PRIVATE tandem_main)
set_target_properties(tandem PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
if(TARGET tandem_mpi)
  add_dependencies(tandem tandem_mpi)
endif()
