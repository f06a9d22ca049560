#include "tools/measure/report/recorder.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "tools/measure/report/statistics.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kMostDetails = 8;

Json DescribeSpans(const std::vector<TraceSpan>& spans) {
  Json list = Json::array();
  for (const TraceSpan& span : spans) {
    list.push_back({{"begin_ms", RoundPart(span.begin_ms)},
                    {"end_ms", RoundPart(span.end_ms)},
                    {"activity", ToString(span.activity)},
                    {"op", ToString(span.kind)}});
    if (span.layer != kNoLayer) list.back()["layer"] = span.layer;
  }
  return {{"spans", std::move(list)}};
}

}  // namespace

void RunRecorder::SetPrompt(int tokens, int reused) {
  prompt_tokens_ = tokens;
  reused_tokens_ = reused;
}

void RunRecorder::SetDrafts(int drafted, int accepted) {
  drafted_ = drafted;
  accepted_ = accepted;
}

void RunRecorder::AddStep(const StepTrace& step) {
  pending_.resize(std::max(pending_.size(), step.lanes()));
  for (size_t lane = 0; lane < step.lanes(); ++lane) {
    pending_[lane].compute_ms += step.lane(lane).compute_ms;
    pending_[lane].transfer_ms += step.lane(lane).transfer_ms;
    pending_[lane].wait_ms += step.lane(lane).wait_ms;
  }
}

void RunRecorder::AddToken(Token token, std::string text, double ms, const StepTrace& step, int burst) {
  if (awaited_ > 0) {
    --awaited_;
    const Entry& last = entries_.back();
    return entries_.push_back({token, last.batch, last.step, last.ms, std::move(text), last.lanes});
  }
  burst_ = burst;
  awaited_ = burst - 1;
  AddStep(step);
  for (Parts& die : pending_) die = die.Times(1.0 / burst);
  entries_.push_back({token, step.prefill ? 1 : step.rows, entries_.empty() ? 0 : entries_.back().step + 1,
                      RoundWhole(ms), std::move(text), std::exchange(pending_, {})});
  if (entries_.size() == 1) {
    watch_.emplace(sensors_, info_);
  } else if (!step.dies.empty() && !step.prefill) {
    breakdown_.Add(step);
    KeepDetail(step);
  }
}

// If the reply ended within a burst, the tokens that it kept bear the whole step.
void RunRecorder::CloseBurst() {
  if (awaited_ == 0) return;
  const int kept = burst_ - std::exchange(awaited_, 0);
  const double factor = static_cast<double>(burst_) / kept;
  for (auto entry = entries_.end() - kept; entry != entries_.end(); ++entry) {
    entry->ms = RoundWhole(entry->ms * factor);
    for (Parts& die : entry->lanes) die = die.Times(factor);
  }
}

void RunRecorder::KeepDetail(const StepTrace& step) {
  const size_t index = entries_.size() - 1;
  const auto copy = [&] {
    Detail detail = {index, {}};
    for (size_t lane = 0; lane < step.lanes(); ++lane) detail.lanes.push_back(step.lane(lane).spans);
    return detail;
  };
  if (slowest_.lanes.empty() || entries_[index].ms > entries_[slowest_.index].ms) slowest_ = copy();
  if (entries_[index].step % detail_stride_ != 0) return;
  details_.push_back(copy());
  if (details_.size() <= kMostDetails) return;
  detail_stride_ *= 2;
  details_.erase(
      std::remove_if(details_.begin(), details_.end(),
                     [&](const Detail& detail) { return entries_[detail.index].step % detail_stride_ != 0; }),
      details_.end());
}

Json RunRecorder::DescribeToken(size_t index) const {
  const Entry& entry = entries_[index];
  Json token = {{"id", entry.token},
                {"position", prompt_tokens_ + index},
                {"text", entry.text},
                {"ms", entry.ms},
                {"step", entry.step}};
  if (entry.batch > 1) token["batch"] = entry.batch;
  for (size_t lane = 0; lane < entry.lanes.size(); ++lane) {
    const Parts& parts = entry.lanes[lane];
    LaneIn(token, lane, info_.dies.size()) = {{"compute_ms", RoundPart(parts.compute_ms)},
                                              {"transfer_ms", RoundPart(parts.transfer_ms)},
                                              {"wait_ms", RoundPart(parts.wait_ms)}};
  }
  return token;
}

Json RunRecorder::Summarize() const {
  Json summary = {{"bytes_per_token", info_.bytes_per_token}, {"drafted", drafted_}, {"accepted", accepted_}};
  if (entries_.size() < 2) return summary;
  std::vector<double> token_ms;
  std::vector<double> step_ms(entries_.back().step);
  for (size_t index = 1; index < entries_.size(); ++index) {
    token_ms.push_back(entries_[index].ms);
    step_ms[entries_[index].step - 1] += entries_[index].ms;
  }
  WriteLatency(token_ms, "p50_ms", summary);
  if (drafted_ > 0) {
    summary["tokens_per_step"] = static_cast<double>(token_ms.size()) / static_cast<double>(step_ms.size());
    summary["p99_step_ms"] = RoundWhole(Percentile(step_ms, 99));
  }
  const double gb_per_s = static_cast<double>(info_.bytes_per_token) / Mean(step_ms) / 1e6;
  summary["gb_per_s"] = gb_per_s;
  double memory_gb_per_s = 0;
  for (const DieUsage& die : info_.dies) {
    if (!die.memory_gb_per_s) return summary;
    memory_gb_per_s += *die.memory_gb_per_s;
  }
  if (memory_gb_per_s <= 0) return summary;
  summary["memory_gb_per_s"] = memory_gb_per_s;
  summary["memory_share"] = gb_per_s / memory_gb_per_s;
  return summary;
}

Json RunRecorder::Finish(Json report) {
  CloseBurst();
  if (watch_) WriteSensors(watch_->Stop(), report);
  report["prompt_tokens"] = prompt_tokens_;
  report["reused_tokens"] = reused_tokens_;
  if (!entries_.empty()) report["ttft_ms"] = entries_[0].ms;
  report["summary"] = Summarize();
  breakdown_.WriteTo(report);

  const auto after = std::find_if(details_.begin(), details_.end(),
                                  [&](const Detail& detail) { return detail.index >= slowest_.index; });
  if (!slowest_.lanes.empty() && (after == details_.end() || after->index != slowest_.index)) {
    details_.insert(after, std::move(slowest_));
  }
  for (const Detail& detail : details_) {
    Json timeline = {{"token", detail.index}};
    for (size_t lane = 0; lane < detail.lanes.size(); ++lane)
      LaneIn(timeline, lane, info_.dies.size()) = DescribeSpans(detail.lanes[lane]);
    report["timelines"].push_back(std::move(timeline));
  }
  Json& tokens = report["tokens"] = Json::array();
  for (size_t index = 0; index < entries_.size(); ++index) tokens.push_back(DescribeToken(index));
  return report;
}

}  // namespace tandem
