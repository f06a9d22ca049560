tandem_library(base SOURCES base/*.cc
  LINKS absl::status absl::statusor absl::strings absl::str_format absl::span absl::time
        absl::flat_hash_map absl::flat_hash_set absl::cleanup spdlog::spdlog Threads::Threads)
tandem_library(quant APART SOURCES quant/*.cc LINKS tandem_base)
add_subdirectory(cpu)
# What a GPU needs in memory and time is plain arithmetic, so every build can plan for one.
tandem_library(cuda_footprint SOURCES cuda/scratch.cc cuda/workload.cc LINKS tandem_base)
if(TANDEM_HAS_CUDA)
  tandem_library(cuda WHOLE SOURCES cuda/cuda_backend.cc cuda/*.cu cuda/*/*.cc cuda/*/*.cu
    LINKS tandem_cuda_footprint)
  target_link_libraries(tandem_cuda PRIVATE tandem_cudart ${CMAKE_DL_LIBS})
  # The kernels of each must round alike, so the compiler may not choose where to fuse a multiply and an add.
  set_source_files_properties(cuda/matvec/matvec.cu cuda/delta/delta.cu
    PROPERTIES COMPILE_OPTIONS -fmad=false)
  string(REPLACE ";" "," architectures "${CMAKE_CUDA_ARCHITECTURES}")
  set_source_files_properties(cuda/cuda_backend.cc PROPERTIES
    COMPILE_DEFINITIONS TANDEM_CUDA_ARCHITECTURES="${architectures}")
endif()
