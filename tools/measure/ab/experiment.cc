#include "tools/measure/ab/experiment.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <chrono>
#include <future>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "runtime/generate/sampler.h"
#include "tools/measure/ab/judgement.h"
#include "tools/measure/ab/rounds.h"
#include "tools/measure/report/divergence.h"
#include "tools/measure/report/document.h"
#include "tools/measure/report/escape.h"
#include "tools/measure/report/statistics.h"

namespace tandem {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kMostComparedTokens = 64;  // Each holds a vocabulary of floats.

double MsSince(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

// The share that an arm takes of its fullest die.
double Occupancy(const EngineInfo& info) {
  double most = 0;
  for (const DieUsage& usage : info.dies) {
    const size_t cap = info.config.die_memory;
    const size_t capacity = cap > 0 ? std::min(cap, usage.die.free_bytes) : usage.die.free_bytes;
    most = std::max(most, static_cast<double>(usage.total_bytes) / static_cast<double>(capacity));
  }
  return most;
}

// Whether two loads of an arm came out alike. A share that is measured at start-up may vary.
bool SameLayout(EngineInfo a, EngineInfo b) {
  a.config.stream_share = b.config.stream_share;
  a.config.layer_split = b.config.layer_split;  // The weights tell whether a layer has moved.
  const std::vector<OptionValue> flags[] = {OptionValues(a.config), OptionValues(b.config)};
  return std::equal(flags[0].begin(), flags[0].end(), flags[1].begin(), flags[1].end(),
                    [](const auto& x, const auto& y) { return x.name == y.name && x.value == y.value; }) &&
         std::equal(a.dies.begin(), a.dies.end(), b.dies.begin(), b.dies.end(),
                    [](const auto& x, const auto& y) { return x.weight_bytes == y.weight_bytes; });
}

// Sampled, since greedy tokens soon loop over a few experts, and flatter a drafter.
SamplerConfig Sampling() {
  SamplerConfig sampling;
  sampling.temperature = 1;
  return sampling;
}

int MostDrafts(const Engine& engine) { return std::max(0, engine.most_draft_rows() - 1); }

class Runner {
 public:
  Runner(const Experiment& experiment, Sensors& sensors) : experiment_(experiment), sensors_(sensors) {}

  absl::StatusOr<Findings> Run() {
    for (const Arm& arm : experiment_.arms) Audition(arm);
    if (findings_.arms.empty()) return NoArmRuns();
    if (experiment_.may_add_arm) AddArmThatStreamsAll();
    reference_logits_ = {};
    engines_.resize(findings_.arms.size());
    schedulers_.resize(findings_.arms.size());
    faults_.resize(findings_.arms.size());
    findings_.one_at_a_time = experiment_.one_at_a_time || !LoadAll();
    RETURN_IF_ERROR(RunRounds());
    DropFailedArms();
    return std::move(findings_);
  }

 private:
  int needed_context() const { return static_cast<int>(experiment_.prompt.size()) + experiment_.tokens; }

  absl::StatusOr<std::unique_ptr<Engine>> Load(const Arm& arm) const {
    RunConfig config = arm.config;
    config.recording = Recording::kOn;
    if (!generates_) config.draft = Draft::kOff;
    if (config.context == 0) config.context = needed_context();
    if (config.context < needed_context()) {
      return absl::OutOfRangeError(absl::StrCat("the prompt and -n need a context of ", needed_context(),
                                                " tokens, but --ctx is ", config.context, "; leave it out"));
    }
    RETURN_IF_ERROR(Validate(config));
    return experiment_.load(config);
  }

  // Loads again, without repeating what `auto` chose, and warms up.
  absl::Status Reload(size_t index) {
    {
      const absl::Cleanup restore = [level = spdlog::get_level()] { spdlog::set_level(level); };
      spdlog::set_level(std::max(spdlog::get_level(), spdlog::level::warn));
      ASSIGN_OR_RETURN(engines_[index], Load(findings_.arms[index].arm));
    }
    Engine& engine = *engines_[index];
    if (!SameLayout(engine.info(), findings_.arms[index].info)) {
      return absl::AbortedError(
          "it was laid out differently when loaded again; stop what else uses the dies' memory, or fix the "
          "layout with --dies and --layer-split");
    }
    if (generates_) {
      ASSIGN_OR_RETURN(schedulers_[index], Scheduler::Start(std::move(engines_[index])));
      Breakdown unused;
      return Generate(*schedulers_[index], unused).status();
    }
    RETURN_IF_ERROR(Restart(engine, 1).status());
    for (const Token token : script_) RETURN_IF_ERROR(engine.Decode({{0, token}}, 1).status());
    return absl::OkStatus();
  }

  void UnloadAll() {
    for (std::unique_ptr<Engine>& engine : engines_) engine.reset();
    for (std::unique_ptr<Scheduler>& scheduler : schedulers_) scheduler.reset();
  }

  absl::StatusOr<Prediction> Restart(Engine& engine, int candidates) const {
    engine.Truncate(0, 0);
    return engine.Prefill(0, experiment_.prompt, candidates);
  }

  // Each arm is first loaded alone, so that the others' memory cannot change what `auto` chooses for it.
  void Audition(const Arm& arm) {
    spdlog::info("checking arm {}", Printable(arm.name));
    const absl::StatusOr<std::unique_ptr<Engine>> engine = Load(arm);
    ArmResult result = {arm};
    absl::Status status = engine.status();
    if (status.ok()) status = findings_.arms.empty() ? WriteScript(**engine) : Compare(**engine, result);
    if (!status.ok()) return Skip(arm, status, /*failed=*/engine.ok());
    result.info = (*engine)->info();
    WarmUp(sensors_, result.info);
    findings_.arms.push_back(std::move(result));
  }

  void AddArmThatStreamsAll() {
    for (const ArmResult& result : findings_.arms) {
      const std::optional<Arm> arm = ArmThatStreamsAll(result.arm, result.info);
      if (!arm) continue;
      spdlog::info("auto: arm {} is added (under {}, only {:.1f}% of the weights' bytes cross the link)",
                   arm->name, result.arm.name, 100 * result.info.remote_share());
      return Audition(*arm);
    }
  }

  void Skip(const Arm& arm, const absl::Status& reason, bool failed) {
    findings_.skipped.push_back({arm.name, std::string{reason.message()}, failed});
    spdlog::warn("arm {} {}: {}", Printable(arm.name), failed ? "failed" : "cannot run here",
                 Printable(findings_.skipped.back().reason));
  }

  bool IsCompared(int step) const { return step % ((experiment_.tokens - 1) / kMostComparedTokens + 1) == 0; }

  // The first arm chooses the tokens for all.
  absl::Status WriteScript(Engine& engine) {
    ASSIGN_OR_RETURN(Sampler sampler, Sampler::Create(Sampling(), engine.info().vocabulary));
    script_.clear();
    reference_logits_.clear();
    ASSIGN_OR_RETURN(Prediction prediction, Restart(engine, Engine::kAllLogits));
    for (int step = 0; step < experiment_.tokens; ++step) {
      script_.push_back(sampler.Sample(prediction));
      ASSIGN_OR_RETURN(std::vector<Prediction> next,
                       engine.Decode({{0, script_.back()}}, Engine::kAllLogits));
      prediction = std::move(next[0]);
      if (IsCompared(step)) reference_logits_.push_back(prediction.logits);
    }
    return MostDrafts(engine) > 0 ? CheckOwnDrafts(engine) : absl::OkStatus();
  }

  absl::Status CheckOwnDrafts(Engine& engine) const {
    ArmResult drafted;
    RETURN_IF_ERROR(Compare(engine, drafted));
    const double median = Percentile(drafted.divergences, 50);
    if (median < kAgreementBound) return absl::OkStatus();
    return absl::DataLossError(absl::StrCat("its outputs with drafts differ from those without (median KL ",
                                            Figure(median), "); use draft=off"));
  }

  // An engine that drafts gets the script as drafts, ever more at a time, of which the last one, two or none
  // are wrong. So most rows come from verifying, and all but the first follow a rollback.
  absl::Status Compare(Engine& engine, ArmResult& result) const {
    RETURN_IF_ERROR(Restart(engine, 1).status());
    const int most = MostDrafts(engine);
    for (int step = 0, pass = 0; step < experiment_.tokens; ++pass) {
      const int drafts = most == 0 ? 0 : std::min(1 + pass % most, experiment_.tokens - step - 1);
      const int right = std::max(0, drafts - (pass + 1) % 3);
      std::vector<Token> tokens(script_.begin() + step, script_.begin() + step + drafts + 1);
      for (int row = right + 1; row <= drafts; ++row)
        tokens[row] = (tokens[row] + 1) % engine.info().vocabulary;
      Engine::Run run = {0, tokens, Engine::Predict::kAfterLast, Engine::kAllLogits};
      run.drafts = drafts;
      const int end = step + right + 1;
      RETURN_IF_ERROR(engine.Step({run}, [&](size_t, const Prediction& next) {
        if (step < end && IsCompared(step++))
          result.divergences.push_back(Divergence(reference_logits_[result.divergences.size()], next.logits));
        return absl::OkStatus();
      }));
      if (drafts > 0) RETURN_IF_ERROR(engine.Accept(0, right));
    }
    return absl::OkStatus();
  }

  absl::Status NoArmRuns() const {
    std::string message = "no arm can run here";
    for (const SkippedArm& arm : findings_.skipped)
      absl::StrAppend(&message, "\n  ", Printable(arm.name), ": ", Printable(arm.reason));
    return absl::FailedPreconditionError(message);
  }

  // False, with none loaded, if the arms cannot be in memory together just as each was alone.
  bool LoadAll() {
    double occupancy = 0;
    for (const ArmResult& result : findings_.arms) occupancy += Occupancy(result.info);
    if (occupancy > 1 && engines_.size() > 1) {
      spdlog::info("auto: --one-at-a-time (together the arms need {:.0f}% of the dies' memory)",
                   100 * occupancy);
      return false;
    }
    for (size_t index = 0; index < engines_.size(); ++index) {
      const absl::Status status = Reload(index);
      if (status.ok()) continue;
      spdlog::info("auto: --one-at-a-time (arm {} beside the others: {})",
                   Printable(findings_.arms[index].arm.name), Printable(std::string{status.message()}));
      UnloadAll();
      return false;
    }
    return true;
  }

  // The turn starts with the reply's first token, which is the prompt's work.
  absl::StatusOr<Turn> Generate(Scheduler& scheduler, Breakdown& breakdown) {
    Request request;
    request.prompt = experiment_.prompt;
    request.sampler = Sampling();
    request.max_tokens = experiment_.tokens + 1;
    Turn turn;
    int step = 0;
    std::optional<SensorWatch> watch;
    const auto ended = std::make_shared<std::promise<Outcome>>();
    Listener listener;
    listener.on_token = [&](const TokenEvent& event) {
      if (event.index == 0) {
        turn.start_ms = MsSince(began_);
        watch.emplace(sensors_, scheduler.info());
      } else {
        turn.token_ms.push_back(RoundWhole(event.latency_ms));
        if (event.step != step && !event.trace->prefill) breakdown.Add(*event.trace);
      }
      step = event.step;
      if (event.index < experiment_.tokens && experiment_.ends_reply(event.token) &&
          !std::exchange(has_warned_, true)) {
        spdlog::warn(
            "the model ends its reply after {} tokens, and what follows says little about drafts; lower -n, "
            "or give a prompt with a longer reply",
            event.index + 1);
      }
      return true;
    };
    listener.on_end = [ended](const Outcome& outcome) { ended->set_value(outcome); };
    RETURN_IF_ERROR(scheduler.Submit(std::move(request), std::move(listener)).status());
    turn.reply = ended->get_future().get();
    RETURN_IF_ERROR(turn.reply->error);
    turn.ms = MsSince(began_) - turn.start_ms;
    turn.sensors = watch->Stop();
    return turn;
  }

  absl::Status TakeTurn(size_t index) {
    if (!engines_[index] && !schedulers_[index]) {
      UnloadAll();
      RETURN_IF_ERROR(Reload(index));
    }
    ArmResult& result = findings_.arms[index];
    if (generates_) {
      ASSIGN_OR_RETURN(Turn turn, Generate(*schedulers_[index], result.breakdown));
      result.turns.push_back(std::move(turn));
      return absl::OkStatus();
    }
    Engine& engine = *engines_[index];
    RETURN_IF_ERROR(Restart(engine, 1).status());
    SensorWatch watch(sensors_, engine.info());
    Turn turn = {MsSince(began_)};
    for (const Token token : script_) {
      const Clock::time_point start = Clock::now();
      RETURN_IF_ERROR(engine.Decode({{0, token}}, 1).status());
      turn.token_ms.push_back(RoundWhole(MsSince(start)));
      result.breakdown.Add(engine.trace());
    }
    turn.ms = MsSince(began_) - turn.start_ms;
    turn.sensors = watch.Stop();
    result.turns.push_back(std::move(turn));
    return absl::OkStatus();
  }

  absl::Status RunRounds() {
    const size_t arms = findings_.arms.size();
    findings_.order = BalancedOrder(static_cast<int>(arms), experiment_.rounds);
    began_ = Clock::now();
    for (size_t at = 0; at < findings_.order.size(); ++at) {
      const int index = findings_.order[at];
      if (faults_[index].ok()) faults_[index] = TakeTurn(index);
      if (!faults_[0].ok()) {
        return absl::Status(faults_[0].code(), absl::StrCat("arm ", Printable(findings_.arms[0].arm.name),
                                                            ", with which the others are compared, failed: ",
                                                            faults_[0].message()));
      }
      if ((at + 1) % arms == 0) LogRound(at / arms);
    }
    return absl::OkStatus();
  }

  void LogRound(size_t round) const {
    std::string medians;
    for (const ArmResult& result : findings_.arms) {
      absl::StrAppend(&medians, medians.empty() ? "" : ", ",
                      round < result.turns.size() ? Figure(result.turns[round].typical_ms()) : "-");
    }
    spdlog::info("round {} of {}: {} ms", round + 1, experiment_.rounds, medians);
  }

  void DropFailedArms() {
    std::vector<int>& order = findings_.order;
    for (int index = static_cast<int>(faults_.size()) - 1; index > 0; --index) {
      if (faults_[index].ok()) continue;
      Skip(findings_.arms[index].arm, faults_[index], /*failed=*/true);
      findings_.arms.erase(findings_.arms.begin() + index);
      order.erase(std::remove(order.begin(), order.end(), index), order.end());
      for (int& other : order) other -= other > index ? 1 : 0;
    }
  }

  const Experiment& experiment_;
  Sensors& sensors_;
  bool has_warned_ = false;  // Of a reply that goes on past its end.
  const bool generates_ = ComparesDrafts(experiment_.arms);
  Findings findings_;
  std::vector<Token> script_;  // What every arm decodes.
  std::vector<std::vector<float>> reference_logits_;
  std::vector<std::unique_ptr<Engine>> engines_;        // One for each of findings_.arms; null unless loaded.
  std::vector<std::unique_ptr<Scheduler>> schedulers_;  // Likewise. They take the engines if arms generate.
  std::vector<absl::Status> faults_;                    // Likewise.
  Clock::time_point began_;
};

}  // namespace

bool ComparesDrafts(const std::vector<Arm>& arms) {
  return std::any_of(arms.begin(), arms.end(), [&](const Arm& arm) {
    return arm.config.drafts() || arm.config.draft_tokens > 0 || arm.config.draft != arms[0].config.draft;
  });
}

double Turn::typical_ms() const { return reply ? Mean(token_ms) : Percentile(token_ms, 50); }

absl::StatusOr<Findings> RunExperiment(const Experiment& experiment, Sensors& sensors) {
  return Runner(experiment, sensors).Run();
}

}  // namespace tandem
