#include "models/text/reply_syntax.h"

#include "absl/algorithm/container.h"

namespace tandem {
namespace {

// The first that suits a template counts, and the last suits all.
const std::vector<ReplySyntax>& ReplySyntaxes() {
  static const auto* const kAll = [] {
    ReplySyntax unknown = HermesSyntax();
    unknown.suits = [](std::string_view) { return true; };
    unknown.layout = nullptr;
    return new std::vector<ReplySyntax>{GemmaSyntax(),   GlimmerSyntax(),  HarmonySyntax(),
                                        QwenSyntax(),    HermesSyntax(),   ThinkingMistralSyntax(),
                                        MistralSyntax(), DeepSeekSyntax(), LlamaSyntax(),
                                        SmolLmSyntax(),  unknown};
  }();
  return *kAll;
}

}  // namespace

const ReplySyntax& ReplySyntaxOf(std::string_view source, int64_t width) {
  const ReplySyntax* syntax = ReplySyntaxes().data();
  while (!syntax->suits(source) || absl::c_linear_search(syntax->untaught_widths, width)) ++syntax;
  return *syntax;
}

bool IsReplyToken(std::string_view token, absl::FunctionRef<bool(std::string_view)> has) {
  return absl::c_any_of(ReplySyntaxes(), [&](const ReplySyntax& syntax) {
    return absl::c_linear_search(syntax.tokens, token) && (!syntax.has_headers() || has(syntax.tokens[0]));
  });
}

}  // namespace tandem
