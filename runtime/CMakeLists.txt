tandem_library(plan SOURCES plan/*.cc LINKS tandem_spec)
tandem_library(runtime SOURCES *.cc LINKS tandem_plan tandem_cpu tandem_comm_cuda)
