#include "models/text/text_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "models/text/utf8.h"

namespace tandem {
namespace {

struct Encoding {
  const char* name;
  std::string_view mark;
  size_t unit_bytes;
  bool big_endian;
};

// UTF-32LE's mark starts with UTF-16LE's, so it comes first.
constexpr Encoding kUtf32Le = {"UTF-32", {"\xFF\xFE\0\0", 4}, 4, false};
constexpr Encoding kUtf32Be = {"UTF-32", {"\0\0\xFE\xFF", 4}, 4, true};
constexpr Encoding kUtf16Le = {"UTF-16", "\xFF\xFE", 2, false};
constexpr Encoding kUtf16Be = {"UTF-16", "\xFE\xFF", 2, true};
constexpr Encoding kUtf8 = {"UTF-8", "\xEF\xBB\xBF", 1, false};

// Removes the byte-order mark. Without one, UTF-16 shows by the high halves of its characters: zeros for
// Latin letters and spaces, and control codes that no text holds for most other alphabets.
Encoding TakeEncoding(std::string_view& bytes) {
  for (const Encoding& encoding : {kUtf32Le, kUtf32Be, kUtf16Le, kUtf16Be, kUtf8}) {
    if (bytes.substr(0, encoding.mark.size()) != encoding.mark) continue;
    bytes.remove_prefix(encoding.mark.size());
    return encoding;
  }
  size_t signs[2] = {0, 0};
  for (size_t i = 0; i < bytes.size(); ++i) {
    const auto byte = static_cast<unsigned char>(bytes[i]);
    signs[i % 2] += byte == 0 ? 4 : (byte < '\a' || (byte > '\r' && byte < 0x1A) ? 1 : 0);
  }
  const size_t most = std::max(signs[0], signs[1]);
  if (bytes.size() % 2 != 0 || most * 4 <= bytes.size()) return kUtf8;
  return most == signs[1] ? kUtf16Le : kUtf16Be;
}

char32_t FirstUnit(std::string_view bytes, const Encoding& encoding) {
  char32_t unit = 0;
  for (size_t i = 0; i < encoding.unit_bytes; ++i) {
    unit =
        unit << 8 | static_cast<unsigned char>(bytes[encoding.big_endian ? i : encoding.unit_bytes - 1 - i]);
  }
  return unit;
}

// Removes the first character. Gives 0, which no text holds, if there is none.
char32_t TakeCharacter(std::string_view& bytes, const Encoding& encoding) {
  if (encoding.unit_bytes == 1) {
    const Utf8Character character = FirstCharacter(bytes);
    bytes.remove_prefix(character.bytes);
    return character.code;
  }
  if (bytes.size() < encoding.unit_bytes) return 0;
  const char32_t unit = FirstUnit(bytes, encoding);
  bytes.remove_prefix(encoding.unit_bytes);
  if (IsScalarValue(unit)) return unit;
  if (encoding.unit_bytes != 2 || unit >= 0xDC00 || bytes.size() < 2) return 0;
  const char32_t low = FirstUnit(bytes, encoding);
  bytes.remove_prefix(2);
  return low >= 0xDC00 && low <= 0xDFFF ? 0x10000 + ((unit - 0xD800) << 10) + (low - 0xDC00) : 0;
}

absl::Status CannotRead(const std::string& path, int error) {
  return {error == ENOENT ? absl::StatusCode::kNotFound : absl::StatusCode::kFailedPrecondition,
          absl::StrCat("cannot read '", path, "': ", std::generic_category().message(error),
                       "; give the path of a readable file")};
}

}  // namespace

absl::StatusOr<std::string> ReadFileBytes(const std::string& path, size_t max_bytes) {
  const int file = path == "-" ? dup(STDIN_FILENO) : open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return CannotRead(path, errno);
  const absl::Cleanup closer = [file] { close(file); };
  std::string bytes;
  std::array<char, 65536> block;
  while (bytes.size() <= max_bytes) {
    const ssize_t count = read(file, block.data(), block.size());
    if (count == 0) return bytes;
    if (count < 0 && errno != EINTR) return CannotRead(path, errno);
    if (count > 0) bytes.append(block.data(), count);
  }
  return absl::InvalidArgumentError(
      absl::StrCat("'", path, "' is larger than the limit of ", max_bytes, " bytes; give a shorter text"));
}

absl::StatusOr<std::string> ReadTextFile(const std::string& path, size_t max_bytes) {
  ASSIGN_OR_RETURN(const std::string bytes, ReadFileBytes(path, max_bytes));
  absl::StatusOr<std::string> text = NormalizeText(bytes);
  if (!text.ok()) return absl::InvalidArgumentError(absl::StrCat("'", path, "': ", text.status().message()));
  return text;
}

absl::StatusOr<std::string> NormalizeText(std::string_view bytes) {
  const Encoding encoding = TakeEncoding(bytes);
  std::string text;
  text.reserve(bytes.size());
  char32_t previous = 0;
  while (!bytes.empty()) {
    const char32_t code = TakeCharacter(bytes, encoding);
    if (code == 0) {
      return absl::InvalidArgumentError(absl::StrCat("line ", 1 + std::count(text.begin(), text.end(), '\n'),
                                                     " is not ", encoding.name, " text; save it as UTF-8"));
    }
    if (code != '\n' || previous != '\r') AppendUtf8(code == '\r' ? U'\n' : code, text);
    previous = code;
  }
  return text;
}

}  // namespace tandem
