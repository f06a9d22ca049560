#include "models/formats/hub/settings.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <initializer_list>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "kernels/base/status.h"
#include "models/formats/messages.h"
#include "models/text/text_file.h"

namespace tandem {
namespace {

// The first of these variables that is set and not empty.
std::string Variable(std::initializer_list<const char*> names, const std::string& fallback = "") {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return fallback;
}

// As Variable; `below` is appended to `base` for the fallback, and a leading ~ is the home folder.
std::string PathVariable(std::initializer_list<const char*> names, const std::string& base,
                         const char* below) {
  const std::string path = Variable(names, base.empty() ? "" : base + below);
  return path == "~" || absl::StartsWith(path, "~/") ? Variable({"HOME"}, "~") + path.substr(1) : path;
}

// A libcurl that comes with the program may have been built for another system's path.
std::string SystemCertificates() {
  for (const char* path : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}) {
    if (access(path, R_OK) == 0) return path;
  }
  return "";
}

absl::StatusOr<std::string> FindToken(const std::string& home) {
  std::string token = Variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  const std::string path = PathVariable({"HF_TOKEN_PATH"}, home, "/token");
  if (token.empty() && access(path.c_str(), R_OK) == 0) {
    ASSIGN_OR_RETURN(token, ReadTextFile(path, /*max_bytes=*/1 << 16));
  }
  absl::StripAsciiWhitespace(&token);
  if (!std::all_of(token.begin(), token.end(), absl::ascii_isgraph)) {
    return absl::FailedPreconditionError("the token in HF_TOKEN or " + path +
                                         " is not one word of ASCII; copy it again");
  }
  return token;
}

}  // namespace

absl::StatusOr<HubSettings> HubSettings::FromEnvironment() {
  HubSettings settings;
  const std::string user_cache = PathVariable({"XDG_CACHE_HOME"}, Variable({"HOME"}), "/.cache");
  const std::string home = PathVariable({"HF_HOME"}, user_cache, "/huggingface");
  settings.cache = PathVariable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home, "/hub");
  if (settings.cache.empty())
    return absl::FailedPreconditionError("there is no folder for downloads; set HF_HOME");
  ASSIGN_OR_RETURN(settings.token, FindToken(home));

  settings.endpoint = Variable({"HF_ENDPOINT"}, "https://huggingface.co");
  settings.endpoint.erase(settings.endpoint.find_last_not_of('/') + 1);
  if (!absl::StartsWithIgnoreCase(settings.endpoint, "https://") &&
      !absl::StartsWithIgnoreCase(settings.endpoint, "http://")) {
    return absl::FailedPreconditionError("HF_ENDPOINT is " + Quoted(settings.endpoint) +
                                         "; it must start with https:// or http://");
  }
  settings.ca_file =
      Variable({"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"}, SystemCertificates());
  settings.ca_folder = Variable({"SSL_CERT_DIR"});

  const std::string offline = absl::AsciiStrToLower(Variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}));
  settings.offline = offline == "1" || offline == "on" || offline == "yes" || offline == "true";
  if (const std::string text = Variable({"HF_HUB_DOWNLOAD_TIMEOUT"}); !text.empty()) {
    double seconds = 0;
    if (!absl::SimpleAtod(text, &seconds) || !(seconds > 0)) {
      return absl::FailedPreconditionError("HF_HUB_DOWNLOAD_TIMEOUT is " + Quoted(text) +
                                           "; it must be a number of seconds");
    }
    settings.stall_s = static_cast<int>(std::ceil(std::min(seconds, 3600.0)));
  }
  return settings;
}

}  // namespace tandem
