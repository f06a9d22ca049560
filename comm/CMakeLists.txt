tandem_library(comm SOURCES *.cc LINKS tandem_base)
if(TANDEM_HAS_CUDA)
  tandem_library(comm_cuda SOURCES cuda/*.cc LINKS tandem_comm tandem_cuda)
endif()
