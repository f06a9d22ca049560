#include "tools/measure/ab/judgement.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tools/measure/ab/clocks.h"
#include "tools/measure/ab/rounds.h"
#include "tools/measure/ab/streaming.h"
#include "tools/measure/report/escape.h"
#include "tools/measure/report/provenance.h"
#include "tools/measure/report/statistics.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;

std::vector<double> RoundSamples(const ArmResult& result) {
  std::vector<double> samples;
  for (const Turn& turn : result.turns) samples.push_back(turn.typical_ms());
  return samples;
}

Ratio Compare(const ArmResult& arm, const ArmResult& baseline) {
  return CompareRounds(RoundSamples(arm), RoundSamples(baseline));
}

bool Agrees(const ArmResult& result) {
  return result.divergences.empty() || Percentile(result.divergences, 50) < kAgreementBound;
}

const char* ToString(Verdict verdict) {
  return verdict == Verdict::kFaster ? "faster" : verdict == Verdict::kSlower ? "slower" : "no_difference";
}

Json DescribeArm(const ArmResult& result, const ArmResult& baseline) {
  Json arm = {
      {"name", result.arm.name}, {"flags", result.arm.flags}, {"config", DescribeConfig(result.info.config)}};
  for (const DieUsage& usage : result.info.dies) arm["dies"].push_back(DescribeDie(usage));
  if (!result.info.route.empty()) arm["route"] = result.info.route;

  std::vector<double> token_ms;
  for (const Turn& turn : result.turns)
    token_ms.insert(token_ms.end(), turn.token_ms.begin(), turn.token_ms.end());
  WriteLatency(token_ms, "median_ms", arm);
  const Ratio ratio = Compare(result, baseline);
  arm["ratio"] = ratio.value;
  arm["ratio_ci95"] = {ratio.low, ratio.high};
  arm["verdict"] = &result == &baseline ? "baseline" : ToString(ratio.verdict());
  arm["outputs_agree"] = Agrees(result);
  if (!result.divergences.empty()) {
    arm["median_kl"] = Percentile(result.divergences, 50);
    arm["max_kl"] = Percentile(result.divergences, 100);
  }
  result.breakdown.WriteTo(arm);
  for (const Turn& turn : result.turns) {
    arm["rounds"].push_back({{"median_ms", Percentile(turn.token_ms, 50)},
                             {"start_ms", RoundPart(turn.start_ms)},
                             {"ms", RoundPart(turn.ms)}});
    WriteSensors(turn.sensors, arm["rounds"].back());
    if (!turn.reply) continue;
    arm["rounds"].back()["mean_ms"] = turn.typical_ms();
    arm["drafted"] = arm.value("drafted", int64_t{0}) + turn.reply->drafted_tokens;
    arm["accepted"] = arm.value("accepted", int64_t{0}) + turn.reply->accepted_tokens;
  }
  return arm;
}

std::string InWords(const std::vector<std::string>& names) {
  std::string text;
  for (size_t i = 0; i < names.size(); ++i)
    absl::StrAppend(&text, i == 0 ? "" : i + 1 < names.size() ? ", " : " and ", names[i]);
  return text;
}

std::string DescribeMachines(const std::vector<ArmResult>& arms) {
  std::vector<std::string> selections;
  for (const ArmResult& result : arms) {
    const std::string dies = ToString(result.info.config.dies);
    if (std::find(selections.begin(), selections.end(), dies) == selections.end()) selections.push_back(dies);
  }
  return absl::StrCat("on ", InWords(selections), "; the first die is ", arms[0].info.dies[0].die.name);
}

// The quickest arm that agrees and is shown to beat the first; else the first.
const ArmResult& Recommended(const std::vector<ArmResult>& arms) {
  const ArmResult* best = &arms[0];
  for (const ArmResult& result : arms) {
    const Ratio ratio = Compare(result, arms[0]);
    if (Agrees(result) && ratio.verdict() == Verdict::kFaster && ratio.value < Compare(*best, arms[0]).value)
      best = &result;
  }
  return *best;
}

// An arm that agrees, and is not shown to be slower than the best.
bool IsLevel(const ArmResult& result, const ArmResult& best) {
  return &result != &best && Agrees(result) && Compare(result, best).verdict() != Verdict::kSlower;
}

// Enough to tell the best from each arm that is level with it. Empty if none is, or that takes too many.
std::optional<int> RoundsForAll(const std::vector<ArmResult>& arms, const ArmResult& best) {
  std::optional<int> most;
  for (const ArmResult& result : arms) {
    if (!IsLevel(result, best)) continue;
    const std::optional<int> rounds =
        RoundsToSettle(Compare(result, best), static_cast<int>(best.turns.size()));
    if (!rounds) return std::nullopt;
    most = std::max(most, rounds);
  }
  return most;
}

std::string HowToSettle(std::optional<int> rounds) {
  if (!rounds) {
    return absl::StrCat(" The times scatter so much that even ", kMostRounds,
                        " rounds would not settle it; stop other programs, and pin the clocks.");
  }
  return absl::StrFormat(" About %d rounds would settle it (--rounds %d), unless they are within %g%%.",
                         *rounds, *rounds, 100 * kLeastDifference);
}

std::string Conclusion(const std::vector<ArmResult>& arms, const ArmResult& best) {
  std::vector<std::string> level;
  size_t rivals = 0;
  for (const ArmResult& result : arms) {
    if (&result == &best || !Agrees(result)) continue;
    ++rivals;
    if (IsLevel(result, best)) level.push_back(result.arm.name);
  }
  const std::string& name = best.arm.name;
  std::string text;
  if (rivals == 0) {
    text = absl::StrCat(arms.size() == 1 ? "Only " : "No arm agrees with ", name,
                        arms.size() == 1 ? " ran" : "", ", so there is nothing to compare.");
  } else if (&best != &arms[0]) {
    const Ratio ratio = Compare(best, arms[0]);
    text = absl::StrFormat("%s takes %.1f%% less time per token than %s (95%% interval: %.1f%% to %.1f%%).",
                           name, 100 * (1 - ratio.value), arms[0].arm.name, 100 * (1 - ratio.high),
                           100 * (1 - ratio.low));
  } else {
    text = level.empty() ? name + " is the fastest." : "No arm is shown to be faster than " + name + ".";
  }
  if (!level.empty())
    absl::StrAppend(&text, " These rounds cannot tell it from ", InWords(level), ".",
                    HowToSettle(RoundsForAll(arms, best)));
  return text + (best.arm.flags.empty() ? " It needs no flags." : " Use:");
}

std::vector<std::string> Warnings(const Experiment& experiment, const Findings& findings) {
  const std::string& first = findings.arms[0].arm.name;
  std::vector<std::string> warnings;
  if (first != experiment.arms[0].name) {
    warnings.push_back(
        absl::StrCat(experiment.arms[0].name, " did not run, so the others are compared with ", first, "."));
  }
  for (const ArmResult& result : findings.arms) {
    if (Agrees(result)) continue;
    warnings.push_back(
        absl::StrFormat("The outputs of %s differ from those of %s (median KL %.2g, bound %g), so one of the "
                        "two computes wrongly. "
                        "An arm with scheme=single,math=exact, given first, tells which.",
                        result.arm.name, first, Percentile(result.divergences, 50), kAgreementBound));
  }
  for (const ArmResult& result : findings.arms) {
    if (result.arm.config.host_experts || result.info.config.host_experts.value_or(0) == 0) continue;
    warnings.push_back(absl::StrCat(result.arm.name, " fits only with the experts of ",
                                    *result.info.config.host_experts,
                                    " layers in host memory, and was measured so."));
  }
  for (const ArmResult& result : findings.arms) {
    const auto is_plain = [](const Turn& turn) { return turn.reply && turn.reply->drafted_tokens == 0; };
    if (!result.info.config.drafts() || !std::all_of(result.turns.begin(), result.turns.end(), is_plain))
      continue;
    warnings.push_back(result.arm.name +
                       " made no drafts for this reply, so its times do not show what they can gain. Try a "
                       "prompt like those that you use, and a larger -n.");
  }
  if (const std::optional<std::string> clocks = ClockWarning(findings.arms)) warnings.push_back(*clocks);
  return warnings;
}

}  // namespace

void WriteJudgement(const Experiment& experiment, const Findings& findings, Json& report) {
  const ArmResult& best = Recommended(findings.arms);
  report["hardware"]["summary"] = DescribeMachines(findings.arms);
  report["prompt_tokens"] = experiment.prompt.size();
  report["tokens"] = experiment.tokens;
  report["rounds"] = experiment.rounds;
  report["one_at_a_time"] = findings.one_at_a_time;
  report["kl_bound"] = kAgreementBound;
  report["order"] = findings.order;
  for (const ArmResult& result : findings.arms)
    report["arms"].push_back(DescribeArm(result, findings.arms[0]));
  ExplainStreaming(findings.arms, report["arms"]);
  report["skipped"] = Json::array();
  for (const SkippedArm& arm : findings.skipped) {
    report["skipped"].push_back({{"name", arm.name}, {"reason", arm.reason}, {"failed", arm.failed}});
  }
  report["warnings"] = Warnings(experiment, findings);
  report["recommended"] = best.arm.name;
  if (const std::optional<int> rounds = RoundsForAll(findings.arms, best))
    report["rounds_to_settle"] = *rounds;
  report["conclusion"] = Conclusion(findings.arms, best);
  report["flags"] = best.arm.flags;
}

absl::Status CheckSound(const Findings& findings) {
  for (const ArmResult& result : findings.arms) {
    if (Agrees(result)) continue;
    return absl::DataLossError(absl::StrCat("the outputs of arm ", Printable(result.arm.name),
                                            " differ from those of ", Printable(findings.arms[0].arm.name),
                                            "; do not use it"));
  }
  for (const SkippedArm& arm : findings.skipped) {
    if (arm.failed)
      return absl::InternalError(
          absl::StrCat("arm ", Printable(arm.name), " failed: ", Printable(arm.reason)));
  }
  return absl::OkStatus();
}

}  // namespace tandem
