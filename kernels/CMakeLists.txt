tandem_library(base SOURCES base/*.cc
  LINKS absl::status absl::statusor absl::strings absl::str_format absl::span absl::time
        absl::flat_hash_map absl::flat_hash_set absl::cleanup spdlog::spdlog Threads::Threads)
tandem_library(quant SOURCES quant/*.cc LINKS tandem_base)
add_subdirectory(cpu)
if(TANDEM_HAS_CUDA)
  tandem_library(cuda SOURCES cuda/*.cc cuda/*.cu LINKS tandem_base)
  target_link_libraries(tandem_cuda PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
endif()
