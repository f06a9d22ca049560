// How the interpreter fails, and the limits that make it fail: a template comes from a downloaded file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

namespace tandem::jinja {

inline constexpr size_t kMaxSourceBytes = size_t{1} << 20;
inline constexpr int kMaxNesting = 200;  // Of a template's syntax, and of lists and dictionaries.
inline constexpr int kMaxEvaluationDepth = 1000;
inline constexpr int64_t kMaxSteps = 20'000'000;
inline constexpr int64_t kMaxMemoryBytes = int64_t{512} << 20;
inline constexpr size_t kMaxOutputCharacters = size_t{16} << 20;

// Any operation of a dynamic language can fail, so inside this folder errors unwind as exceptions.
// Template turns them into a Status; none gets past it.
struct Error {
  std::string message;
  int line = 0;         // 0 until a caller that knows it fills it in.
  bool raised = false;  // The template itself refused its input, through raise_exception.
};

[[noreturn]] void Fail(std::string message, int line = 0);

// While one exists, it meters the time and memory that the interpreter uses on this thread.
class Budget {
 public:
  Budget();
  ~Budget();
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;

  // A step is about the work of evaluating one node of the syntax tree.
  static void Spend(size_t steps = 1);
  // For code that must not throw. If this goes over the limit, the next Spend fails.
  static void Owe(size_t steps) noexcept;

  static void Allocate(size_t bytes);
  static void Release(size_t bytes);

 private:
  int64_t steps_left_ = kMaxSteps;
  int64_t bytes_left_ = kMaxMemoryBytes;
};

// Every container of values allocates through this, so no operation can forget to be metered.
template <typename T>
struct Metered {
  using value_type = T;

  Metered() = default;
  template <typename U>
  Metered(const Metered<U>& /*other*/) {}  // NOLINT(google-explicit-constructor): allocators convert.

  T* allocate(size_t count) {
    Budget::Allocate(count * sizeof(T));
    return std::allocator<T>().allocate(count);
  }
  void deallocate(T* pointer, size_t count) {
    Budget::Release(count * sizeof(T));
    std::allocator<T>().deallocate(pointer, count);
  }

  friend bool operator==(Metered /*a*/, Metered /*b*/) { return true; }
  friend bool operator!=(Metered /*a*/, Metered /*b*/) { return false; }
};

template <typename T, typename... Args>
std::shared_ptr<T> MakeMetered(Args&&... args) {
  return std::allocate_shared<T>(Metered<T>(), std::forward<Args>(args)...);
}

// Counts one level of recursion for as long as it exists.
class Descent {
 public:
  Descent(int& depth, int limit);
  ~Descent() { --depth_; }
  Descent(const Descent&) = delete;
  Descent& operator=(const Descent&) = delete;

 private:
  int& depth_;
};

// Fails if `depth` is over `limit`.
void CheckDepth(int depth, int limit);

}  // namespace tandem::jinja
