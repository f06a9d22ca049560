#include "models/formats/near_miss.h"

#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "models/formats/messages.h"
#include "models/text/text_file.h"

namespace tandem {

absl::Status CheckNotAStandIn(const MappedFile& file) {
  const std::string& path = file.path();
  if (file.bytes().empty()) return Damaged(path, "is empty");
  std::string start(file.bytes().substr(0, 256));
  if (start.size() >= 8 && start.find_first_not_of('\0') == std::string::npos) {
    return Damaged(path, "starts with zeros: its download was preallocated and did not finish");
  }
  if (absl::StartsWith(start, "PK\3\4") || absl::StartsWith(start, "\x1f\x8b\x08")) {
    return absl::FailedPreconditionError(
        path + " is an archive or a PyTorch checkpoint; unpack it, or get the model as GGUF or safetensors");
  }
  if (absl::StartsWith(start, "\xEF\xBB\xBF")) start.erase(0, 3);
  absl::StripLeadingAsciiWhitespace(&start);
  if (absl::StartsWith(start, "version https://git-lfs")) {
    return absl::FailedPreconditionError(
        path + " is a Git LFS pointer, not the file itself; run 'git lfs pull', or use hf:OWNER/NAME");
  }
  for (const char* opening : {"<!doctype", "<html", "<head", "<?xml", "<!--"}) {
    if (absl::StartsWithIgnoreCase(start, opening)) {
      return absl::FailedPreconditionError(
          path +
          " is an HTML page, not a model; download from the file's /resolve/ address, or use hf:OWNER/NAME");
    }
  }
  return absl::OkStatus();
}

absl::Status ExplainNotGguf(const MappedFile& file) {
  constexpr size_t kLongestRefusal = 1024;
  constexpr size_t kBrace = 8;  // A safetensors header follows its length.
  const std::string_view bytes = file.bytes();
  const auto is = [&](const std::string& what) {
    return absl::FailedPreconditionError(absl::StrCat(file.path(), " is ", what));
  };
  const std::string remedy = "; give a GGUF file, a Hugging Face model's whole folder, or hf:OWNER/NAME";
  const absl::StatusOr<std::string> text = NormalizeText(bytes.substr(0, kLongestRefusal));
  if (bytes.size() > kBrace && bytes[kBrace - 1] == '\0' && bytes[kBrace] == '{')
    return is("a safetensors file, which holds weights alone; give the folder that also has config.json");
  if (!text.ok()) return is("not a GGUF file" + remedy);
  if (absl::StrContains(*text, "\"schemaVersion\"")) {
    return is("an Ollama manifest; give the largest blob that it lists, as blobs/sha256-DIGEST");
  }
  return is(absl::StrCat("not a GGUF file but text, ", Quoted(*text), remedy));
}

}  // namespace tandem
