#pragma once

#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <string_view>
#include <utility>

namespace tandem {

// Returns errno, or 0.
inline int WriteAll(int fd, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(fd, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(written);
    } else if (errno == EAGAIN) {  // A non-blocking pipe whose reader is behind.
      pollfd stream{fd, POLLOUT, 0};
      poll(&stream, 1, -1);
    } else if (errno != EINTR) {
      return errno;
    }
  }
  return 0;
}

// Owns a file descriptor. Failures are errno values, and 0 is success.
class Descriptor {
 public:
  explicit Descriptor(int fd = -1) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor() { Close(); }

  bool valid() const { return fd_ >= 0; }
  int get() const { return fd_; }

  int WriteAll(std::string_view bytes) const { return tandem::WriteAll(fd_, bytes); }
  int Close() { return valid() && close(std::exchange(fd_, -1)) != 0 ? errno : 0; }

 private:
  int fd_;
};

}  // namespace tandem
