// libtandem_mpi.so, which the program loads when a launcher has started several of it.
#include <mpi.h>

#include <string>

#include "comm/mpi/mpi_calls.h"

namespace tandem {
namespace {

class SystemMpi final : public MpiCalls {
 public:
  int Start(int& rank, int& size, std::string& host) override {
    int level = 0;
    if (const int error = MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level)) return error;
    if (level < MPI_THREAD_SERIALIZED) return kNoThreads;
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    char name[MPI_MAX_PROCESSOR_NAME] = {};
    int length = 0;
    const int error = MPI_Get_processor_name(name, &length);
    host.assign(name, length);
    return error;
  }

  int Send(const void* data, int bytes, int to, int tag, Request& request) override {
    return MPI_Isend(data, bytes, MPI_BYTE, to, tag, MPI_COMM_WORLD, NewRequest(request));
  }

  int Probe(int from, int tag, int& bytes) override {
    int found = 0;
    MPI_Status status;
    bytes = -1;
    const int error = MPI_Iprobe(from, tag, MPI_COMM_WORLD, &found, &status);
    return error != 0 || found == 0 ? error : MPI_Get_count(&status, MPI_BYTE, &bytes);
  }

  int Receive(void* data, int bytes, int from, int tag, Request& request) override {
    return MPI_Irecv(data, bytes, MPI_BYTE, from, tag, MPI_COMM_WORLD, NewRequest(request));
  }

  int Test(Request& request) override {
    auto* handle = static_cast<MPI_Request*>(request);
    int done = 0;
    const int error = MPI_Test(handle, &done, MPI_STATUS_IGNORE);
    if (done != 0) {
      delete handle;
      request = nullptr;
    }
    return error;
  }

  void Finalize() override { MPI_Finalize(); }
  void Abort(int exit_status) override { MPI_Abort(MPI_COMM_WORLD, exit_status); }

  std::string Describe(int error) override {
    if (error == kNoThreads) return "this MPI does not support MPI_THREAD_SERIALIZED";
    char text[MPI_MAX_ERROR_STRING] = {};
    int length = 0;
    MPI_Error_string(error, text, &length);
    return text;
  }

 private:
  static constexpr int kNoThreads = -1;  // MPI's own codes are positive.

  static MPI_Request* NewRequest(Request& request) {
    auto* handle = new MPI_Request(MPI_REQUEST_NULL);
    request = handle;
    return handle;
  }
};

}  // namespace
}  // namespace tandem

tandem::MpiCalls* TandemNewMpiCalls() { return new tandem::SystemMpi(); }
