// The few calls of MPI that tandem makes. Only module/ includes MPI's header or links its library, so the
// program starts on a machine that has none.
#pragma once

#include <string>

namespace tandem {

// Used by one thread at a time. An `int` result is MPI's error code, or 0. All ranks are those of
// MPI_COMM_WORLD, and only Start, Finalize and Abort wait for any.
class MpiCalls {
 public:
  using Request = void*;  // Null once Test has seen it complete.

  virtual ~MpiCalls() = default;

  virtual int Start(int& rank, int& size, std::string& host) = 0;
  virtual int Send(const void* data, int bytes, int to, int tag, Request& request) = 0;
  virtual int Probe(int from, int tag, int& bytes) = 0;  // -1 if no such message has come.
  virtual int Receive(void* data, int bytes, int from, int tag, Request& request) = 0;
  virtual int Test(Request& request) = 0;
  virtual void Finalize() = 0;
  virtual void Abort(int exit_status) = 0;  // Has the launcher end every rank.
  virtual std::string Describe(int error) = 0;
};

}  // namespace tandem

// The module's one symbol.
extern "C" tandem::MpiCalls* TandemNewMpiCalls();
