#include "tools/serve/access.h"

#include <arpa/inet.h>
#include <openssl/crypto.h>

#include <algorithm>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "models/formats/messages.h"
#include "tools/serve/digest.h"

namespace tandem {
namespace {

std::string Lower(std::string_view text) { return absl::AsciiStrToLower(std::string(text)); }

// Of "NAME:PORT" or "[::1]:PORT".
std::string HostName(std::string_view authority) {
  const size_t bracket = authority.rfind(']');
  return Lower(authority.substr(0, authority.find(':', bracket == std::string_view::npos ? 0 : bracket)));
}

// Of "SCHEME://AUTHORITY"; empty for anything else, such as the origin "null".
std::string Authority(std::string_view origin) {
  const size_t mark = origin.find("://");
  return mark == std::string_view::npos ? "" : Lower(origin.substr(mark + 3));
}

bool IsAuthority(std::string_view text) {
  return !text.empty() && absl::c_all_of(text, [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains(".-_:[]", c);
  });
}

bool IsLoopback(const std::string& name) {
  in_addr address = {};
  if (inet_pton(AF_INET, name.c_str(), &address) == 1) return ntohl(address.s_addr) >> 24 == 127;
  return name == "localhost" || name == "[::1]";
}

}  // namespace

absl::Status Access::SetKey(std::string_view key) {
  if (key.empty() || key.front() == ' ' || key.back() == ' ' || !absl::c_all_of(key, absl::ascii_isprint)) {
    return absl::InvalidArgumentError(
        "a key must be printable ASCII, not empty, and have no space at an end");
  }
  key_digest_ = Sha256(key);
  return absl::OkStatus();
}

absl::Status Access::AllowOrigin(std::string_view origin) {
  std::string text = Lower(origin);
  if (absl::EndsWith(text, "/")) text.pop_back();
  if (text != "*" && !IsAuthority(Authority(text))) {
    return absl::InvalidArgumentError("expected * or an origin such as http://localhost:3000, not " +
                                      Quoted(origin));
  }
  // Browsers leave out a scheme's own port.
  if (absl::StartsWith(text, "http:") && absl::EndsWith(text, ":80")) text.erase(text.rfind(':'));
  if (absl::StartsWith(text, "https:") && absl::EndsWith(text, ":443")) text.erase(text.rfind(':'));
  origins_.push_back(text);
  return absl::OkStatus();
}

absl::Status Access::AllowHost(std::string_view name) {
  if (!IsAuthority(name) || HostName(name).empty()) {
    return absl::InvalidArgumentError("expected a host name such as llm.example.org, not " + Quoted(name));
  }
  hosts_.push_back(HostName(name));
  return absl::OkStatus();
}

bool Access::AllowsOrigin(std::string_view origin) const {
  return absl::c_linear_search(origins_, "*") || absl::c_linear_search(origins_, Lower(origin));
}

absl::Status Access::CheckSite(const HttpHead& head, bool loopback) const {
  const std::optional<std::string_view> host = head.Header("host");
  if (loopback && host && !IsLoopback(HostName(*host)) && !absl::c_linear_search(hosts_, HostName(*host))) {
    return absl::PermissionDeniedError(
        "the Host " + Quoted(*host) + " is not this machine; if it is your proxy, name it with --allow-host");
  }
  const std::optional<std::string_view> origin = head.Header("origin");
  if (!origin || AllowsOrigin(*origin)) return absl::OkStatus();
  const std::string site = Authority(*origin);
  if (!site.empty() && (site == Lower(host.value_or("")) || absl::c_linear_search(hosts_, HostName(site)))) {
    return absl::OkStatus();
  }
  return absl::PermissionDeniedError("pages from the Origin " + Quoted(*origin) +
                                     " may not use this server; allow them with --cors");
}

absl::Status Access::CheckKey(const HttpHead& head) const {
  if (!has_key()) return absl::OkStatus();
  // Digests have one length, so the time taken tells nothing of the key.
  const auto matches = [this](std::string_view key) {
    return CRYPTO_memcmp(Sha256(key).data(), key_digest_.data(), key_digest_.size()) == 0;
  };
  const std::string given(head.Header("authorization").value_or(""));
  const bool bearer = absl::StartsWithIgnoreCase(given, "bearer ");
  if ((bearer && matches(std::string(absl::StripAsciiWhitespace(given.substr(7))))) ||
      matches(head.Header("x-api-key").value_or(""))) {
    return absl::OkStatus();
  }
  return absl::UnauthenticatedError(
      "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'");
}

HttpHeaders Access::CorsHeaders(const HttpHead& head) const {
  const std::optional<std::string_view> origin = head.Header("origin");
  if (!origin || !AllowsOrigin(*origin)) return {};
  HttpHeaders headers = {{"Access-Control-Allow-Origin", std::string(*origin)},
                         {"Access-Control-Expose-Headers", "Retry-After"},
                         {"Vary", "Origin"}};
  if (head.method == "OPTIONS") {
    headers.emplace_back("Access-Control-Allow-Methods", "GET, POST");
    headers.emplace_back(
        "Access-Control-Allow-Headers",
        head.Header("access-control-request-headers").value_or("authorization, content-type"));
    headers.emplace_back("Access-Control-Max-Age", "600");
  }
  return headers;
}

}  // namespace tandem
