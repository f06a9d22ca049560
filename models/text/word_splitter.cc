#include "models/text/word_splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <limits>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "kernels/base/status.h"
#include "models/quoted.h"
#include "models/text/utf8.h"

namespace tandem {
namespace {

constexpr const char* kQwen2 = R"(<C>|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^<S>\p{L}\p{N}]+[\r\n]*|<W>)";
constexpr const char* kQwen35 =
    R"(<C>|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^<S>\p{L}\p{M}\p{N}]+[\r\n]*|<W>)";
constexpr const char* kLlama3 = R"(<C>|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^<S>\p{L}\p{N}]+[\r\n]*|<W>)";
constexpr const char* kTekken =
    R"([^\r\n\p{L}\p{N}]?<U>*<L>+|[^\r\n\p{L}\p{N}]?<U>+<L>*|\p{N}| ?[^<S>\p{L}\p{N}]+[\r\n/]*|<W>)";
constexpr const char* kGpt4o =
    R"([^\r\n\p{L}\p{N}]?<U>*<L>+(?:<C>)?|[^\r\n\p{L}\p{N}]?<U>+<L>*(?:<C>)?|\p{N}{1,3}|)"
    R"( ?[^<S>\p{L}\p{N}]+[\r\n/]*|<W>)";
constexpr const char* kGpt2 =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^<S>\p{L}\p{N}]+|[<S>]+(?![^<S>]))";

struct Family {
  const char* name;
  std::array<const char*, 2> patterns;
  bool is_tiktoken;
  bool expects_bos = is_tiktoken;
};

constexpr Family kFamilies[] = {
    {"qwen2", {kQwen2}, false},        {"deepseek-r1-qwen", {kQwen2}, false},
    {"qwen35", {kQwen35}, false},      {"smollm", {R"(\p{N})", kGpt2}, false},
    {"llama-bpe", {kLlama3}, true},    {"llama3", {kLlama3}, true},
    {"llama-v3", {kLlama3}, true},     {"gpt-2", {kGpt2}, false},
    {"tekken", {kTekken}, true},       {"gpt-4o", {kGpt4o}, true, false},
    {"llama4", {kGpt4o}, true, false},
};

// <C> is a contraction, <U> and <L> letters that may pass for upper and lower case, <W> a run of white space,
// and <S> the white space characters. PCRE2's own \s will not do for those: it includes U+180E, which
// Unicode's White_Space does not.
std::string Expand(const char* pattern) {
  const std::string expanded =
      absl::StrReplaceAll(pattern, {{"<C>", "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"},
                                    {"<U>", R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])"},
                                    {"<L>", R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])"},
                                    {"<W>", R"([<S>]*[\r\n]+|[<S>]+(?![^<S>])|[<S>]+)"}});
  return absl::StrReplaceAll(expanded, {{"<S>", R"(\t-\r\x{85}\p{Z})"}});
}

absl::Status Failure(int code) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(code, message.data(), message.size());
  return absl::InternalError(absl::StrCat("PCRE2 cannot split the text into words: ",
                                          reinterpret_cast<const char*>(message.data())));
}

// Scratch space for matching on one thread.
class Matcher {
 public:
  Matcher() {
    // The patterns backtrack over one run of white space or of capitals at most, so long input needs no
    // guard.
    if (context_) pcre2_set_match_limit(context_.get(), std::numeric_limits<uint32_t>::max());
  }

  // Appends the matches in `text`, which is valid UTF-8, and the stretches between them.
  absl::Status Cut(const pcre2_code* pattern, std::string_view text, std::vector<std::string_view>& pieces) {
    size_t at = 0;
    while (at < text.size()) {
      // Unless told not to, PCRE2 validates the rest of the text on every call, which is quadratic.
      const int result = pcre2_match(pattern, reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), at,
                                     PCRE2_NO_UTF_CHECK, match_.get(), context_.get());
      if (result == PCRE2_ERROR_NOMATCH) break;
      if (result < 0) return Failure(result);
      const PCRE2_SIZE* span = pcre2_get_ovector_pointer(match_.get());
      if (span[0] > at) pieces.push_back(text.substr(at, span[0] - at));
      pieces.push_back(text.substr(span[0], span[1] - span[0]));
      at = span[1];
    }
    if (at < text.size()) pieces.push_back(text.substr(at));
    return absl::OkStatus();
  }

 private:
  std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match_{pcre2_match_data_create(1, nullptr),
                                                                        pcre2_match_data_free};
  std::unique_ptr<pcre2_match_context, void (*)(pcre2_match_context*)> context_{
      pcre2_match_context_create(nullptr), pcre2_match_context_free};
};

}  // namespace

absl::StatusOr<WordSplitter> WordSplitter::Create(std::string_view name) {
  std::string known;
  for (const Family& family : kFamilies) {
    absl::StrAppend(&known, known.empty() ? "" : ", ", family.name);
    if (name != family.name) continue;
    WordSplitter splitter;
    splitter.is_tiktoken_ = family.is_tiktoken;
    splitter.expects_bos_ = family.expects_bos;
    for (const char* pattern : family.patterns) {
      if (pattern == nullptr) break;
      const std::string source = Expand(pattern);
      int error = 0;
      PCRE2_SIZE offset = 0;
      pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                                       PCRE2_UTF | PCRE2_UCP, &error, &offset, nullptr);
      if (code == nullptr) return Failure(error);
      splitter.patterns_.emplace_back(code, pcre2_code_free);
      pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);  // Where this fails, PCRE2 interprets the pattern.
    }
    return splitter;
  }
  return absl::UnimplementedError(absl::StrCat("the model's pre-tokenizer (tokenizer.ggml.pre) is ",
                                               Quoted(name), ", which tandem does not know; use a model ",
                                               "with one of: ", known));
}

absl::StatusOr<std::vector<std::string_view>> WordSplitter::Split(std::string_view text) const {
  Matcher matcher;
  std::vector<std::string_view> words;
  std::vector<std::string_view> pieces;
  std::vector<std::string_view> finer;
  while (!text.empty()) {
    const size_t valid_bytes = ValidUtf8Bytes(text);
    if (valid_bytes == 0) {
      words.push_back(text.substr(0, FirstCharacter(text).bytes));
      text.remove_prefix(words.back().size());
      continue;
    }
    pieces.assign(1, text.substr(0, valid_bytes));
    for (const auto& pattern : patterns_) {
      finer.clear();
      for (const std::string_view piece : pieces) RETURN_IF_ERROR(matcher.Cut(pattern.get(), piece, finer));
      pieces.swap(finer);
    }
    words.insert(words.end(), pieces.begin(), pieces.end());
    text.remove_prefix(valid_bytes);
  }
  return words;
}

}  // namespace tandem
