# The fake defines every symbol of the CUDA runtime that the program uses, so the linker takes nothing from
# the real one. "Multiple definition" errors from libcudart_static mean that a new call needs adding to fake/.
file(GLOB sources CONFIGURE_DEPENDS fake/*.cc)
add_library(fake_cuda OBJECT ${sources})
target_include_directories(fake_cuda SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS} ${TANDEM_CUBLAS_INCLUDE_DIR})
target_compile_options(fake_cuda PRIVATE -O0)
target_link_libraries(fake_cuda PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(fake_cuda INTERFACE LINKER:--wrap=dlopen LINKER:--export-dynamic)

add_library(specimens OBJECT specimens.cu)
tandem_test(fake_cuda SOURCES fake_test.cc LINKS fake_cuda specimens)

# Whatever the kernels were compiled for, the backend is told that they suit the fake's Kepler and Pascal cards.
tandem_test(two_devices
  SOURCES die_choice_test.cc ranks_test.cc two_devices_test.cc tuner_test.cc
    ${PROJECT_SOURCE_DIR}/kernels/cuda/cuda_backend.cc
  LINKS fake_cuda tandem_runtime tandem_convert tandem_test_support)
target_compile_definitions(two_devices_test PRIVATE TANDEM_CUDA_ARCHITECTURES="35-real,60-real")

tandem_test(fake_probe SOURCES probe_test.cc ${PROJECT_SOURCE_DIR}/kernels/cuda/cuda_backend.cc
  LINKS fake_cuda tandem_probe)
target_compile_definitions(fake_probe_test PRIVATE TANDEM_CUDA_ARCHITECTURES="35-real,60-real")

# This one has code for the Pascal cards only.
tandem_test(fake_doctor SOURCES doctor_test.cc ${PROJECT_SOURCE_DIR}/kernels/cuda/cuda_backend.cc
  LINKS fake_cuda tandem_doctor)
target_compile_definitions(fake_doctor_test PRIVATE TANDEM_CUDA_ARCHITECTURES="60-real")

# The copy defines all that the product's exchange.cu does, so the linker leaves that out.
write_variant(kernels/cuda/exchange/mailbox.cuh narrow_mailbox.cuh
  "word >> 32 == tag" "(word >> 32) % 256 == tag % 256")
write_variant(kernels/cuda/exchange/exchange.cu narrow_exchange.cu "<int32_t>" "<int8_t>"
  kernels/cuda/exchange/mailbox narrow_mailbox)
add_library(narrow_exchange OBJECT ${CMAKE_CURRENT_BINARY_DIR}/narrow_exchange.cu)
tandem_test(narrow SOURCES narrow_test.cc LINKS narrow_exchange tandem_test_link)

add_library(stall STATIC stall.cc stall.cu)
target_link_libraries(stall PUBLIC tandem_cuda PRIVATE CUDA::cudart_static)
target_compile_definitions(stall INTERFACE TANDEM_TEST_CUDA)
target_link_libraries(runtime_test PRIVATE stall)

# Preloaded under NCCL's own name, it is what the program finds when it loads NCCL.
add_library(nccl_apart MODULE nccl_apart.cc)
target_link_libraries(nccl_apart PRIVATE ${CMAKE_DL_LIBS})
target_link_options(nccl_apart PRIVATE LINKER:-soname,libnccl.so.2)
