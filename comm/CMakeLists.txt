tandem_library(comm SOURCES *.cc threads/*.cc mpi/*.cc LINKS tandem_base ${CMAKE_DL_LIBS})
if(TANDEM_HAS_CUDA)
  tandem_library(comm_cuda WHOLE SOURCES cuda/*.cc LINKS tandem_comm tandem_cuda)
  target_link_libraries(tandem_comm_cuda PRIVATE tandem_cudart)
else()
  tandem_library(comm_cuda SOURCES no_cuda/*.cc LINKS tandem_comm)
endif()

if(TANDEM_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)  # Only its C interface is used.
  # The portable toolchain can link a module against the system's MPI, but no program, whose C library is older.
  set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
  find_package(MPI COMPONENTS CXX)
endif()
if(MPI_CXX_FOUND)
  add_library(tandem_mpi MODULE mpi/module/module.cc)
  target_link_libraries(tandem_mpi PRIVATE MPI::MPI_CXX)
  set_target_properties(tandem_mpi PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endif()
