#pragma once

#include <string>

namespace tandem {

// A fresh name for a file in `folder`. Whatever has the name is removed along with this object, and also
// when SIGINT, SIGTERM or SIGHUP ends the process. Handlers that the program has set are left alone.
class TemporaryName {
 public:
  explicit TemporaryName(const std::string& folder);
  TemporaryName(const TemporaryName&) = delete;
  TemporaryName& operator=(const TemporaryName&) = delete;
  ~TemporaryName();

  const char* path() const { return path_.c_str(); }

  // For a process that is about to end without unwinding. Safe in a signal handler.
  static void RemoveAll();

 private:
  std::string path_;
  int slot_ = -1;
};

}  // namespace tandem
