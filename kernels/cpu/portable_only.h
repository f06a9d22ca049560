#pragma once

namespace tandem {

// While one lives, BestInstructionSet is kPortable on its thread. Dies made meanwhile can judge the
// vector builds of the kernels.
class PortableOnly {
 public:
  PortableOnly() { ++Count(); }
  ~PortableOnly() { --Count(); }
  PortableOnly(const PortableOnly&) = delete;
  PortableOnly& operator=(const PortableOnly&) = delete;

  static bool InForce() { return Count() > 0; }

 private:
  static int& Count() {
    thread_local int count = 0;
    return count;
  }
};

}  // namespace tandem
