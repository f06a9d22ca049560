// The program is linked with --wrap=dlopen and exports its symbols, so it can stand in for the libraries
// that it opens at run time.
#include <string_view>

extern "C" {

void* __real_dlopen(const char* file, int flags);

void* __wrap_dlopen(const char* file, int flags) {
  const std::string_view name = file != nullptr ? file : "";
  if (name.rfind("libcublas.so", 0) == 0 || name.rfind("libnccl.so", 0) == 0) {
    return __real_dlopen(nullptr, flags);
  }
  // A real driver on this computer must stay out of the test.
  return __real_dlopen(name.rfind("libcuda.so", 0) == 0 ? "/the fake has no driver API" : file, flags);
}

}  // extern "C"
