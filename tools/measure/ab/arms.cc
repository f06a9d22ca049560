#include "tools/measure/ab/arms.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "kernels/base/status.h"
#include "models/formats/messages.h"

namespace tandem {
namespace {

constexpr size_t kMostArms = 256;
constexpr double kSmallRemoteShare = 0.25;

std::string ShellWord(const std::string& word) {
  const bool plain = std::all_of(word.begin(), word.end(), [](char c) {
    return absl::ascii_isalnum(c) || std::string_view("_-+.,:/").find(c) != std::string_view::npos;
  });
  return plain ? word : "'" + absl::StrReplaceAll(word, {{"'", "'\\''"}}) + "'";
}

std::string FlagsOf(const RunConfig& config) {
  const std::vector<OptionValue> defaults = OptionValues(RunConfig());
  std::vector<std::string> flags;
  for (const OptionValue& option : OptionValues(config)) {
    const auto same = [&](const OptionValue& other) {
      return other.name == option.name && other.value == option.value;
    };
    if (std::none_of(defaults.begin(), defaults.end(), same))
      flags.push_back("--" + option.name + " " + ShellWord(option.value));
  }
  return absl::StrJoin(flags, " ");
}

absl::StatusOr<std::vector<OptionValue>> SplitSettings(const std::string& text) {
  std::vector<OptionValue> settings;
  for (const absl::string_view piece : absl::StrSplit(text, ',')) {
    const size_t equals = piece.find('=');
    if (equals == absl::string_view::npos && settings.empty()) {
      settings.push_back({"scheme", std::string{absl::StripAsciiWhitespace(piece)}});
      if (RunConfig trial; SetOption(trial, "scheme", settings[0].value).ok()) continue;
      return absl::InvalidArgumentError(
          "name a scheme (tp, stream, layer or single), or give KEY=VALUE, as in scheme=tp,comm=peer");
    }
    if (equals == absl::string_view::npos) {
      absl::StrAppend(&settings.back().value, ",", absl::StripAsciiWhitespace(piece));
      continue;
    }
    const std::string key(absl::StripAsciiWhitespace(piece.substr(0, equals)));
    if (std::any_of(settings.begin(), settings.end(),
                    [&](const OptionValue& other) { return other.name == key; })) {
      return absl::InvalidArgumentError(Quoted(key) + " is given twice; give each value an --arm of its own");
    }
    settings.push_back({key, std::string{absl::StripAsciiWhitespace(piece.substr(equals + 1))}});
  }
  return settings;
}

absl::Status Apply(const std::string& text, RunConfig& config) {
  ASSIGN_OR_RETURN(const std::vector<OptionValue> settings, SplitSettings(text));
  std::vector<std::string> keys;
  for (const EngineOption& option : EngineOptions()) keys.emplace_back(option.name);
  for (const OptionValue& setting : settings) {
    if (setting.name == "chat-template") {
      spdlog::warn("chat-template has no effect on an arm: all decode the same tokens");
    } else if (std::find(keys.begin(), keys.end(), setting.name) == keys.end()) {
      return absl::InvalidArgumentError(
          absl::StrCat(Quoted(setting.name), " is no engine flag; the keys are ", absl::StrJoin(keys, ", ")));
    } else {
      RETURN_IF_ERROR(SetOption(config, setting.name, setting.value));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Arm>> OnePerScheme(RunConfig config) {
  if (config.scheme != Scheme::kAuto) {
    return absl::InvalidArgumentError(
        "without --arm, ab compares all schemes; leave --scheme out, or name the arms, as in --arm comm=peer "
        "--arm comm=host");
  }
  std::vector<Arm> arms;
  for (const Scheme scheme : {Scheme::kTp, Scheme::kStream, Scheme::kLayer, Scheme::kSingle}) {
    config.scheme = scheme;
    arms.push_back({std::string(ToString(scheme)), config, FlagsOf(config)});
  }
  return arms;
}

}  // namespace

absl::StatusOr<std::vector<Arm>> ParseArms(const std::vector<std::string>& texts, const RunConfig& base) {
  if (texts.empty()) return OnePerScheme(base);
  if (texts.size() > kMostArms) {
    return absl::InvalidArgumentError(
        absl::StrCat("there are more than ", kMostArms, " arms; compare them in groups"));
  }
  std::vector<Arm> arms;
  for (auto text = texts.begin(); text != texts.end(); ++text) {
    RunConfig config = base;
    if (const absl::Status status = Apply(*text, config); !status.ok()) {
      return absl::InvalidArgumentError(absl::StrCat("--arm ", Quoted(*text), ": ", status.message()));
    }
    if (config.draft == Draft::kOff && config.draft_tokens == base.draft_tokens)
      config.draft_tokens = 0;  // It is meant for the other arms.
    const auto earlier = std::count(texts.begin(), text, *text);
    arms.push_back({earlier == 0 ? *text : absl::StrCat(*text, " #", earlier + 1), config, FlagsOf(config)});
  }
  return arms;
}

std::optional<Arm> ArmThatStreamsAll(const Arm& arm, const EngineInfo& info) {
  if (info.config.scheme != Scheme::kStream || arm.config.stream_share ||
      info.remote_share() >= kSmallRemoteShare)
    return std::nullopt;
  RunConfig config = arm.config;
  config.stream_share = std::max(1.0, std::round(1000 * info.config.stream_share.value_or(0))) / 1000;
  return Arm{"stream-all", config, FlagsOf(config)};
}

}  // namespace tandem
