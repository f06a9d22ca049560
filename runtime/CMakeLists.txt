tandem_library(plan WHOLE SOURCES config.cc plan/*.cc LINKS tandem_formats tandem_comm tandem_cpu tandem_cuda_footprint)
tandem_library(runtime WHOLE SOURCES *.cc startup/*.cc execute/*.cc store/*.cc generate/*.cc trace/*.cc EXCEPT config.cc
  LINKS tandem_plan tandem_text tandem_cpu tandem_comm_cuda)
target_compile_definitions(tandem_runtime PRIVATE TANDEM_VERSION="${PROJECT_VERSION}")
