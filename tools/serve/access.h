// Who may use the server: the API key, and the checks that keep other web sites from using it through a
// visitor's browser.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "tools/serve/http.h"

namespace tandem {

class Access {
 public:
  // An error says what form the value must have, and never repeats a key.
  absl::Status SetKey(std::string_view key);
  absl::Status AllowOrigin(std::string_view origin);
  absl::Status AllowHost(std::string_view name);

  bool has_key() const { return !key_digest_.empty(); }

  // PermissionDenied for a foreign Origin and, if the server is on `loopback`, for a foreign Host, which is
  // how a site that has pointed its own name at 127.0.0.1 shows.
  absl::Status CheckSite(const HttpHead& head, bool loopback) const;

  // Unauthenticated unless `head` has the key, or none is needed.
  absl::Status CheckKey(const HttpHead& head) const;

  // What lets a page from an allowed origin read the answer, or go on after its preflight.
  HttpHeaders CorsHeaders(const HttpHead& head) const;

 private:
  bool AllowsOrigin(std::string_view origin) const;

  std::string key_digest_;
  std::vector<std::string> origins_;
  std::vector<std::string> hosts_;
};

}  // namespace tandem
