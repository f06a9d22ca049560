tandem_library(plan SOURCES config.cc plan/*.cc LINKS tandem_spec tandem_comm tandem_cuda_footprint)
tandem_library(runtime SOURCES *.cc EXCEPT config.cc LINKS tandem_plan tandem_cpu tandem_comm_cuda ${CMAKE_DL_LIBS})
set_source_files_properties(tuning.cc PROPERTIES COMPILE_DEFINITIONS TANDEM_VERSION="${PROJECT_VERSION}")
