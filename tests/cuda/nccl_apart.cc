// Lets an NCCL older than 2.30, such as the K80's, carry exchanges between two dies of one GPU:
//
//   TANDEM_TEST_NCCL=/path/libnccl.so.2.22.3 LD_PRELOAD=libnccl_apart.so tandem ... --dies split:0 --comm
//   nccl
//
// NCCL refuses two ranks on one GPU of one host. Here each rank is given a host name of its own, so that they
// talk through sockets on loopback. That tests NCCL's kernels, its graphs and tandem's calls, and no link.
#include <dlfcn.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

namespace {

struct UniqueId {
  char bytes[128];
};

template <typename Result = int, typename... Arguments>
Result CallNccl(const char* name, Arguments... arguments) {
  static void* const library = dlopen(std::getenv("TANDEM_TEST_NCCL"), RTLD_NOW | RTLD_LOCAL);
  void* function = library != nullptr ? dlsym(library, name) : nullptr;
  if (function == nullptr) {
    std::fprintf(stderr, "TANDEM_TEST_NCCL must name an NCCL that has %s\n", name);
    std::abort();
  }
  return reinterpret_cast<Result (*)(Arguments...)>(function)(arguments...);
}

}  // namespace

// Each rank starts on a thread of its own.
char* GetVariable(const char* name) asm("getenv");
char* GetVariable(const char* name) {
  static const auto original = reinterpret_cast<char* (*)(const char*)>(dlsym(RTLD_NEXT, "getenv"));
  if (std::strcmp(name, "NCCL_HOSTID") != 0) return original(name);
  thread_local std::string host = "rank-" + std::to_string(syscall(SYS_gettid));
  return host.data();
}

extern "C" {

// tandem asks 2.30 of an NCCL for one GPU.
int ncclGetVersion(int* version) {
  const int result = CallNccl(__func__, version);
  std::fprintf(stderr, "NCCL %d stands in for 2.30\n", *version);
  *version = 23000;
  return result;
}

// On the first GPU, which a new thread has current.
int ncclCommInitAll(void** comms, int count, const int* /*devices*/) {
  UniqueId id = {};
  if (const int result = CallNccl("ncclGetUniqueId", &id); result != 0) return result;
  CallNccl("ncclGroupStart");
  for (int rank = 0; rank < count; ++rank) CallNccl("ncclCommInitRank", &comms[rank], count, id, rank);
  return CallNccl("ncclGroupEnd");
}

int ncclGetUniqueId(UniqueId* id) { return CallNccl(__func__, id); }
int ncclCommInitRank(void** comm, int count, UniqueId id, int rank) {
  return CallNccl(__func__, comm, count, id, rank);
}
const char* ncclGetErrorString(int result) { return CallNccl<const char*>(__func__, result); }
int ncclCommGetAsyncError(void* comm, int* result) { return CallNccl(__func__, comm, result); }
int ncclCommAbort(void* comm) { return CallNccl(__func__, comm); }
int ncclGroupStart() { return CallNccl(__func__); }
int ncclGroupEnd() { return CallNccl(__func__); }

int ncclAllReduce(const void* from, void* to, size_t count, int type, int op, void* comm, void* stream) {
  return CallNccl(__func__, from, to, count, type, op, comm, stream);
}

int ncclSend(const void* from, size_t count, int type, int peer, void* comm, void* stream) {
  return CallNccl(__func__, from, count, type, peer, comm, stream);
}

int ncclRecv(void* to, size_t count, int type, int peer, void* comm, void* stream) {
  return CallNccl(__func__, to, count, type, peer, comm, stream);
}

}  // extern "C"
