#include "tools/serve/page.h"

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "tools/serve/digest.h"

namespace tandem {

std::string_view ChatPageHtml();
std::string_view ChatPageStyle();
std::string_view ChatPageScript();

HttpResponse ChatPage() {
  const std::string style(ChatPageStyle());
  const std::string script(ChatPageScript());
  // The browser runs nothing but this script, and contacts nothing but this server.
  const std::string policy = absl::StrCat(
      "default-src 'none'; script-src 'sha256-", absl::Base64Escape(Sha256(script)), "'; style-src 'sha256-",
      absl::Base64Escape(Sha256(style)),
      "'; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'");
  return {200,
          "text/html; charset=utf-8",
          absl::StrReplaceAll(std::string(ChatPageHtml()), {{"@STYLE@", style}, {"@SCRIPT@", script}}),
          {{"Content-Security-Policy", policy}}};
}

}  // namespace tandem
