#include "runtime/scheduler.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <limits>
#include <list>
#include <map>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/option.h"
#include "kernels/base/status.h"
#include "kernels/cpu/host.h"
#include "runtime/engine_internals.h"
#include "runtime/generate/draft_budget.h"
#include "runtime/generate/lookup_drafter.h"
#include "runtime/generate/mtp_drafter.h"
#include "runtime/generate/scheduler_job.h"
#include "runtime/generate/step_budget.h"
#include "runtime/store/sequence_store.h"

namespace tandem {
namespace {

using Clock = SchedulerJob::Clock;
using Reason = Outcome::Reason;

// A request may hold up the others' step by this share to choose its token.
constexpr double kChoosingShare = 0.1;

// How long an idle scheduler waits for one such choice, before it looks for other work.
constexpr std::chrono::milliseconds kGlance(1);

// Unless the options say otherwise. A window can take most of a GiB, and each idle chat needs one.
size_t DefaultHostBytes(const EngineInfo& info) {
  constexpr size_t kMostBytes = size_t{8} << 30;
  constexpr size_t kWindowsBesides = 16;
  return std::min(kMostBytes + kWindowsBesides * (info.snapshot_bytes - info.state_bytes),
                  cpu::AvailableMemoryBytes() / 4);
}

struct Entry {
  Scheduler::RequestId id = 0;
  std::unique_ptr<SchedulerJob> job;
  int sequence = -1;
  bool begun = false;  // Whether the engine has computed anything for it.

  // An earlier request that is about to compute this many of its tokens, for both.
  Scheduler::RequestId leader = 0;
  int led_tokens = 0;

  std::unique_ptr<Drafter> drafter = nullptr;
};

// A request that was preempted goes on from its own tokens, whatever it asked of its prompt.
Prompt PromptOf(const Entry& entry) {
  const Request& request = entry.job->request();
  return {entry.job->tokens(), request.snapshot_at, request.cache_salt,
          (request.cache_prompt || entry.begun) && !entry.job->reads_every_row()};
}

// By whole pages, like reuse, unless the prompts are equal.
int SharedTokens(const Prompt& a, const Prompt& b) {
  if (a.salt != b.salt) return 0;
  const auto shared =
      std::mismatch(a.tokens.begin(), a.tokens.end(), b.tokens.begin(), b.tokens.end()).first -
      a.tokens.begin();
  return static_cast<int>(a.tokens == b.tokens ? shared : shared / kPageTokens * kPageTokens);
}

class SchedulerImpl final : public Scheduler {
 public:
  SchedulerImpl(std::unique_ptr<Engine> engine, SchedulerOptions options)
      : engine_(std::move(engine)),
        info_(engine_->info()),
        options_(std::move(options)),
        store_(EngineInternals::StoreOf(*engine_)),
        budget_(info_.config),
        draft_budget_(engine_->most_draft_rows(), /*adapts=*/info_.config.draft_tokens == 0) {
    store_.SetLimits(options_.host_bytes.value_or(DefaultHostBytes(info_)), options_.snapshot_interval);
    for (int sequence = 0; sequence < info_.config.sequences; ++sequence) store_.Truncate(sequence, 0);
    statistics_.dies.resize(info_.dies.size());
    thread_ = std::thread([this] { Run(); });
  }

  ~SchedulerImpl() override { Shutdown(); }

  const EngineInfo& info() const override { return info_; }

  absl::StatusOr<RequestId> Submit(Request request, Listener listener) override {
    ASSIGN_OR_RETURN(std::unique_ptr<SchedulerJob> job,
                     SchedulerJob::Create(std::move(request), std::move(listener), info_, options_));
    const std::lock_guard lock(mutex_);
    if (!failure_.ok()) {
      return absl::UnavailableError(
          absl::StrCat("the engine has failed, so restart it: ", failure_.message()));
    }
    if (stopping_) return absl::UnavailableError("the server is shutting down; try again once it is back");
    if (static_cast<int>(open_.size()) - info_.config.sequences >= options_.queue) {
      ++statistics_.refused;
      return absl::ResourceExhaustedError(absl::StrCat("the queue is full, with ", options_.queue,
                                                       " requests waiting; try again later, or raise ",
                                                       Option("queue")));
    }
    const RequestId id = ++statistics_.accepted;
    open_[id] = job.get();
    queue_.push_back({id, std::move(job)});
    Announce();
    return id;
  }

  void Cancel(RequestId id) override {
    const std::lock_guard lock(mutex_);
    if (const auto found = open_.find(id); found != open_.end()) {
      found->second->Cancel();
      Announce();
    }
  }

  void Shutdown() override {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
      Announce();
    }
    std::call_once(joined_, [this] { thread_.join(); });
  }

  absl::Status failure() const override {
    const std::lock_guard lock(mutex_);
    return failure_;
  }

  SchedulerStatistics statistics() const override {
    const std::lock_guard lock(mutex_);
    SchedulerStatistics statistics = statistics_;
    statistics.queued = static_cast<int>(queue_.size());
    statistics.running = static_cast<int>(open_.size() - queue_.size());
    return statistics;
  }

 private:
  // With the mutex held.
  void Announce() {
    news_ = true;
    wake_.notify_one();
  }

  void Run() {
    for (bool open = true; open;) {
      try {
        if (news_ || running_.empty()) open = TakeNews();
        if (open) Step();
      } catch (const std::exception& error) {  // Host memory has run out.
        FailAll(absl::InternalError(absl::StrCat("the scheduler cannot go on: ", error.what())));
      }
      Retire();
    }
  }

  // Waits until there is work, and looks at what other threads have asked for. False once it is to stop.
  bool TakeNews() {
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [this] { return news_ || !running_.empty() || !queue_.empty(); });
    news_ = false;
    const auto end_if_due = [this](SchedulerJob& job) {
      if (job.cancelled()) job.End(Reason::kCancelled);
      if (!failure_.ok()) job.End(Reason::kFailed, failure_);
      if (stopping_) job.End(Reason::kShutdown);
      if (!job.runs()) job.End(Reason::kTokenLimit);
      return job.ended();
    };
    for (const Entry& entry : running_) end_if_due(*entry.job);
    for (auto next = queue_.begin(); next != queue_.end();) {
      const auto entry = next++;
      if (!end_if_due(*entry->job)) continue;
      entry->job->LeaveQueue();
      running_.splice(running_.end(), queue_, entry);
    }
    const bool open = !stopping_;
    lock.unlock();
    Retire();
    while (open && AdmitNext()) {
    }
    NoteStore();
    return open;
  }

  // Only this thread takes entries from the queue, so the first stays while the mutex is free.
  bool AdmitNext() {
    if (static_cast<int>(running_.size()) >= info_.config.sequences) return false;
    std::unique_lock lock(mutex_);
    if (queue_.empty() || !queue_.front().job->runs()) return false;  // That is news.
    Entry& entry = queue_.front();
    lock.unlock();
    entry.job->LeaveQueue();
    if (!Open(entry)) return false;
    if (!entry.begun && PromptOf(entry).reuse) FindLeader(entry);
    lock.lock();
    running_.splice(running_.end(), queue_, queue_.begin());
    return true;
  }

  // False if the request has to wait, or has failed.
  bool Open(Entry& entry) {
    const absl::StatusOr<std::optional<int>> sequence = store_.Open(PromptOf(entry));
    if (!sequence.ok()) FailAll(sequence.status());
    entry.sequence = sequence.value_or(std::nullopt).value_or(-1);
    if (entry.sequence >= 0 && !entry.begun) entry.job->set_cached_tokens(Held(entry));
    return entry.sequence >= 0;
  }

  void FindLeader(Entry& entry) {
    const Entry* leader = nullptr;
    entry.led_tokens = Held(entry);
    for (const Entry& other : running_) {
      if (other.job->ended() || IsReplying(other)) continue;
      const int shared = SharedTokens(PromptOf(entry), PromptOf(other));
      if (shared <= std::max(entry.led_tokens, Held(other))) continue;
      leader = &other;
      entry.led_tokens = shared;
    }
    if (leader == nullptr) return;
    entry.leader = leader->id;
    if (entry.led_tokens % kPageTokens == 0) store_.WantSnapshot(leader->sequence, entry.led_tokens);
  }

  // A request whose leader has done its part starts again, to reuse that.
  void FollowLeaders() {
    for (auto next = running_.begin(); next != running_.end();) {
      const auto entry = next++;
      const auto is_at_work = [&](const Entry& other) {
        return other.id == entry->leader && !other.job->ended() && Held(other) < entry->led_tokens;
      };
      if (entry->leader == 0 || entry->job->ended() || std::any_of(running_.begin(), entry, is_at_work))
        continue;
      entry->leader = 0;
      store_.Close(entry->sequence, /*finished=*/false);
      if (!Open(*entry)) Requeue(entry);
    }
  }

  // Its sequence is closed. The queue stays in order of arrival.
  void Requeue(std::list<Entry>::iterator entry) {
    entry->sequence = -1;
    entry->leader = 0;
    const std::lock_guard lock(mutex_);
    const auto later =
        std::find_if(queue_.begin(), queue_.end(), [&](const Entry& other) { return other.id > entry->id; });
    queue_.splice(later, running_, entry);
    ++statistics_.preemptions;
  }

  // Prompts have their pages already, but a reply may need one more. The latest request gives way, and the
  // store keeps what it can of it. The earliest always fits.
  void MakeRoom() {
    while (!running_.empty()) {
      int missing = 0;
      for (const Entry& entry : running_) {
        if (!entry.job->ended()) missing += store_.MissingPages(entry.sequence, Held(entry) + Left(entry));
      }
      if (missing <= store_.cache().available()) return;
      Entry& latest = running_.back();
      while (latest.job->choosing() && !latest.job->ended()) latest.job->DeliverAside(kGlance);
      if (std::any_of(running_.begin(), running_.end(), [](const Entry& one) { return one.job->ended(); })) {
        Retire();
      } else {
        store_.Close(latest.sequence, /*finished=*/false);
        Requeue(std::prev(running_.end()));
      }
    }
  }

  int Held(const Entry& entry) const { return store_.Length(entry.sequence); }

  // The tokens that must run before the next can be chosen.
  int Left(const Entry& entry) const { return static_cast<int>(entry.job->tokens().size()) - Held(entry); }

  bool IsReplying(const Entry& entry) const { return Left(entry) <= 1; }

  void AddRun(Entry& entry, int count) {
    SchedulerJob& job = *entry.job;
    runs_.push_back(job.NextRun(entry.sequence, Held(entry), count));
    run_entries_.push_back(&entry);
    if (std::exchange(entry.begun, true)) return;
    const std::lock_guard lock(mutex_);
    statistics_.prompt_tokens += job.outcome().prompt_tokens;
    statistics_.cached_tokens += job.outcome().cached_tokens;
    statistics_.cache_hits += job.outcome().cached_tokens > 0 ? 1 : 0;
  }

  // A row for each reply, and then pieces of prompts. Returns whether there are any of those.
  bool ChooseRuns() {
    runs_.clear();
    run_entries_.clear();
    std::vector<Entry*> prompts;
    std::vector<StepBudget::Waiting> waiting;
    bool streaming = false;
    for (Entry& entry : running_) {
      if (entry.job->ended() || entry.job->cancelled() || entry.leader != 0) continue;
      const int left = Left(entry);
      if (IsReplying(entry)) {
        streaming = true;
        if (left > 0 && !entry.job->choosing()) AddRun(entry, left);
        continue;
      }
      prompts.push_back(&entry);
      waiting.push_back({left, std::min(left, store_.NextSnapshot(entry.sequence) - Held(entry))});
    }
    const size_t decoding = runs_.size();
    const std::vector<int> counts = budget_.Share(waiting, Rows(), streaming);
    for (size_t i = 0; i < prompts.size(); ++i) {
      if (counts[i] > 0) AddRun(*prompts[i], counts[i]);
    }
    return runs_.size() > decoding;
  }

  int Rows() const {
    size_t rows = 0;
    for (const Engine::Run& run : runs_) rows += run.tokens.size();
    return static_cast<int>(rows);
  }

  // Drafts take only `spare_pages`, so they preempt nobody. Nor may they pass a snapshot, or hold up other
  // replies with choices from all logits.
  int DraftRoom(const Entry& entry, const Engine::Run& run, int& spare_pages) const {
    if (store_.NextSnapshot(entry.sequence) != std::numeric_limits<int>::max()) return 0;
    if (run.candidates == Engine::kAllLogits && running_.size() > 1) return 0;
    const int length = Held(entry) + Left(entry);
    const int wanted = info_.config.draft_tokens;
    // Unless their number is given, it follows the clock; and here a row's last bits follow the step's size.
    const bool sizes_round = info_.config.dies.kind != DieKind::kCpu && info_.config.math == Math::kFast;
    if (wanted == 0 && sizes_round && entry.job->repeatable()) return 0;
    const int most = std::min(entry.job->DraftRoom(), wanted > 0 ? wanted : RunConfig::kMaxDraftTokens);
    const int pages =
        store_.MissingPages(entry.sequence, length + most) - store_.MissingPages(entry.sequence, length);
    if (pages > spare_pages) return (kPageTokens - length % kPageTokens) % kPageTokens;
    spare_pages -= pages;
    return most;
  }

  // To a step without prompts. Returns the time that a trial took, which is no part of the step's cost.
  double AddDrafts() {
    const int room = engine_->most_draft_rows() - Rows();
    if (room <= 0) return 0;
    int spare_pages = store_.cache().available();
    for (const Entry* entry : run_entries_)
      spare_pages -= store_.MissingPages(entry->sequence, Held(*entry) + Left(*entry));
    std::vector<DraftBudget::Offer> offers;
    for (Entry* entry : run_entries_) {
      DraftBudget::Offer& offer = offers.emplace_back();
      const int most = std::min(room, DraftRoom(*entry, runs_[offers.size() - 1], spare_pages));
      if (most <= 0) continue;
      if (entry->drafter == nullptr) entry->drafter = MakeDrafter(*entry);
      offer.chance = entry->job->DraftChance(draft_record_);
      offer.drafts = entry->drafter->is_costly() ? most : entry->job->Propose(*entry->drafter, most);
    }
    const std::vector<int> counts = draft_budget_.Share(offers);
    std::vector<Entry*> unused;
    for (size_t run = 0; run < runs_.size(); ++run) {
      if (offers[run].drafts == 0) continue;
      SchedulerJob& job = *run_entries_[run]->job;
      Drafter& drafter = *run_entries_[run]->drafter;
      int count = counts[run];
      if (drafter.is_costly() && count == 0) unused.push_back(run_entries_[run]);
      if (drafter.is_costly() && count > 0) count = job.Propose(drafter, count);
      if (count > 0) runs_[run] = job.WithDrafts(runs_[run], count);
    }
    const std::optional<size_t> trial = draft_record_.ChooseTrial(unused.size());
    if (!trial) return 0;
    const Clock::time_point start = Clock::now();
    unused[*trial]->job->Propose(*unused[*trial]->drafter, 1);
    return MsSince(start);
  }

  std::unique_ptr<Drafter> MakeDrafter(const Entry& entry) {
    if (options_.make_drafter) return options_.make_drafter();
    if (info_.config.draft == Draft::kLookup) return std::make_unique<LookupDrafter>();
    return std::make_unique<MtpDrafter>(
        *engine_, [this, &entry] { return entry.job->NextRun(entry.sequence, Held(entry), 1); });
  }

  // Returns the time that the engine took.
  double Verify(Entry& entry, absl::Span<Prediction> predictions) {
    const int accepted = entry.job->Verify(predictions, engine_->trace());
    const Clock::time_point start = Clock::now();
    if (absl::Status status = engine_->Accept(entry.sequence, accepted); !status.ok())
      FailAll(std::move(status));
    const std::lock_guard lock(mutex_);
    statistics_.generated_tokens += accepted + 1;
    statistics_.drafted_tokens += predictions.size() - 1;
    statistics_.accepted_tokens += accepted;
    return MsSince(start);
  }

  void Step() {
    for (const Entry& entry : running_) entry.job->DeliverAside({});
    FollowLeaders();
    MakeRoom();
    const bool prefills = ChooseRuns();
    if (runs_.empty()) {
      for (const Entry& entry : running_) entry.job->DeliverAside(kGlance);
      return;
    }

    std::vector<std::optional<Prediction>> predictions(runs_.size());
    std::map<size_t, std::vector<Prediction>> verified;  // Those of the runs with drafts.
    const auto keep = [&](size_t run, Prediction prediction) {
      if (runs_[run].drafts > 0) {
        verified[run].push_back(std::move(prediction));
      } else {
        predictions[run] = run_entries_[run]->job->Take(std::move(prediction));
      }
      return absl::OkStatus();
    };
    const Clock::time_point start = Clock::now();
    const double trial_ms = prefills ? 0 : AddDrafts();
    const absl::Status status = engine_->Step(runs_, keep, [this] { return !news_; });
    budget_.Spent(start);
    if (!status.ok()) return Fail(status);
    const double step_ms = MsSince(start);
    Count(prefills, step_ms, std::count_if(predictions.begin(), predictions.end(), [](const auto& one) {
            return one.has_value();
          }));
    double accept_ms = 0;
    int accepted = 0;
    for (size_t run = 0; run < runs_.size(); ++run) {
      if (runs_[run].drafts > 0) {
        const Outcome& outcome = run_entries_[run]->job->outcome();
        const int before = outcome.accepted_tokens;
        accept_ms += Verify(*run_entries_[run], absl::MakeSpan(verified[run]));
        accepted += outcome.accepted_tokens - before;
      } else {
        HandOut(*run_entries_[run]->job, predictions[run], step_ms);
      }
    }
    if (prefills) return draft_budget_.NotePrompt();
    const int runs = static_cast<int>(runs_.size());
    draft_budget_.Spent(runs, Rows(), runs + accepted, step_ms - trial_ms + accept_ms);
  }

  void HandOut(SchedulerJob& job, std::optional<Prediction>& prediction, double step_ms) {
    const StepTrace& trace = engine_->trace();
    if (!prediction) {
      job.ReportPromptStep(trace);
    } else if (job.lacks_mask() || (!prediction->logits.empty() && running_.size() > 1 &&
                                    job.last_choice_ms() > kChoosingShare * step_ms)) {
      job.ChooseAside(*std::move(prediction), trace);
    } else {
      job.Choose(*prediction);
      job.Deliver(trace);
    }
  }

  void Count(bool prefills, double step_ms, int64_t tokens) {
    NoteStore();
    const StepTrace& trace = engine_->trace();
    const std::lock_guard lock(mutex_);
    statistics_.generated_tokens += tokens;
    (prefills ? statistics_.prefill_ms : statistics_.decode_ms) += step_ms;
    if (prefills) return;
    ++statistics_.decode_steps;
    statistics_.decode_rows += runs_.size();
    for (size_t die = 0; die < std::min(trace.dies.size(), statistics_.dies.size()); ++die) {
      statistics_.dies[die].compute_ms += trace.dies[die].compute_ms;
      statistics_.dies[die].transfer_ms += trace.dies[die].transfer_ms;
      statistics_.dies[die].wait_ms += trace.dies[die].wait_ms;
    }
  }

  void NoteStore() {
    const PageCache& cache = store_.cache();
    const std::lock_guard lock(mutex_);
    statistics_.snapshots = cache.host_states();
    statistics_.snapshot_bytes = cache.snapshot_bytes();
    statistics_.host_bytes = cache.host_bytes();
    statistics_.used_pages = info_.pages - cache.available();
    statistics_.idle_pages = cache.idle_pages();
  }

  // An error ends the step's requests, whose pages are then in doubt; or all, if a die has failed.
  void Fail(const absl::Status& status) {
    for (const Entry* entry : run_entries_) {
      store_.Truncate(entry->sequence, 0);
      entry->job->End(Reason::kFailed, status);
    }
    if (absl::Status failure = engine_->failure(); !failure.ok()) FailAll(std::move(failure));
  }

  void FailAll(absl::Status failure) {
    for (const Entry& entry : running_) entry.job->End(Reason::kFailed, failure);
    const std::lock_guard lock(mutex_);
    failure_.Update(std::move(failure));
    Announce();
  }

  // Frees the places of the requests that have ended, and then tells their listeners.
  void Retire() {
    for (auto entry = running_.begin(); entry != running_.end();) {
      if (!entry->job->ended()) {
        ++entry;
        continue;
      }
      if (entry->sequence >= 0) store_.Close(entry->sequence, entry->job->outcome().generated_tokens > 0);
      NoteStore();
      {
        const std::lock_guard lock(mutex_);
        open_.erase(entry->id);
        ++statistics_.ended[static_cast<size_t>(entry->job->outcome().reason)];
        if (!queue_.empty()) Announce();
      }
      entry->job->ReportEnd();
      entry = running_.erase(entry);
    }
  }

  const std::unique_ptr<Engine> engine_;
  const EngineInfo& info_;
  const SchedulerOptions options_;

  // The scheduler's thread alone uses these.
  SequenceStore& store_;
  StepBudget budget_;
  DraftBudget draft_budget_;
  DraftRecord draft_record_;
  std::list<Entry> running_;       // Oldest first.
  std::vector<Engine::Run> runs_;  // Of the step in hand.
  std::vector<Entry*> run_entries_;

  mutable std::mutex mutex_;  // Never held during a call of the engine or of a listener.
  std::condition_variable wake_;
  std::atomic<bool> news_ = false;
  std::list<Entry> queue_;
  std::map<RequestId, SchedulerJob*> open_;  // Those in queue_ and in running_.
  bool stopping_ = false;
  absl::Status failure_;
  SchedulerStatistics statistics_;

  std::once_flag joined_;
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Scheduler>> Scheduler::Start(std::unique_ptr<Engine> engine,
                                                            SchedulerOptions options) {
  if (options.queue < 0)
    return absl::InvalidArgumentError(
        absl::StrCat(Option("queue"), " must be 0 or more, not ", options.queue));
  try {
    return std::make_unique<SchedulerImpl>(std::move(engine), std::move(options));
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(absl::StrCat("could not start the scheduler's thread (", error.what(),
                                                     "); raise the limits of ulimit -u and -v"));
  }
}

}  // namespace tandem
