#include "tools/serve/pipeline.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>
#include <optional>
#include <vector>

#include "kernels/base/status.h"
#include "tools/serve/dialect.h"
#include "tools/serve/reply_buffer.h"

namespace tandem {
namespace {

constexpr size_t kLargeBodyBytes = 256 << 10;
constexpr size_t kSliceBytes =
    32 << 10;  // Of an answer, written at a time. Other connections then get a turn.
constexpr size_t kMostTasks = 8192;

absl::Status Overloaded() { return absl::UnavailableError("the server is overloaded; try again shortly"); }

// The one that is complete first in `text`, and of several the longest, as the reply was cut.
std::string StopIn(std::string_view text, const std::vector<std::string>& stops) {
  std::string first;
  size_t first_end = std::string::npos;
  for (const std::string& stop : stops) {
    const size_t at = stop.empty() ? std::string::npos : text.find(stop);
    if (at == std::string::npos) continue;
    const size_t end = at + stop.size();
    if (end > first_end || (end == first_end && stop.size() < first.size())) continue;
    first = stop;
    first_end = end;
  }
  return first;
}

}  // namespace

int HttpStatus(const absl::Status& status) {
  switch (status.code()) {
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kOutOfRange:
      return 400;
    case absl::StatusCode::kUnauthenticated:
      return 401;
    case absl::StatusCode::kPermissionDenied:
      return 403;
    case absl::StatusCode::kResourceExhausted:
    case absl::StatusCode::kUnavailable:
      return 503;
    default:
      return 500;
  }
}

// One of a call's replies.
struct Pipeline::Choice {
  Choice(MemoryBudget& budget, bool stream) : buffer(budget, stream) {}

  ReplyBuffer buffer;
  Scheduler::RequestId id = 0;  // For the server's thread.

  // For the scheduler's thread.
  size_t tokens = 0;
  size_t text_bytes = 0;
  int reasoning_tokens = 0;
  std::string tail;  // Enough of the text to hold a stop string that ends in its last token.
  double token_ms = 0;
  absl::Status overflow;
  std::shared_ptr<ReplyReport> report;
  std::optional<StreamDecoder> reported_text;
};

struct Pipeline::Call {
  // The first to ask gets it: the worker, or the server's thread, which frees it if the client has left.
  std::optional<std::string> TakeBody() {
    const std::lock_guard lock(mutex);
    return std::exchange(body, std::nullopt);
  }

  std::mutex mutex;
  std::optional<std::string> body;
  std::atomic<bool> closed = false;
  std::string route;
  Job job;
  std::deque<Choice> choices;  // All are made before any is submitted.

  // For the server's thread.
  size_t submitted = 0;
  size_t ended = 0;
  bool streaming = false;
  std::vector<Ending> endings;
  std::vector<ReplyDelta> whole;
  std::optional<LazyJson> whole_text;

  bool complete() const { return ended > 0 && ended == choices.size(); }
};

Pipeline::Pipeline(HttpServer& server, HttpHandler& errors, Chat& chat, const ServedModel& model,
                   ReportFolder* reports)
    : server_(server),
      errors_(errors),
      chat_(chat),
      model_(model),
      reports_(reports),
      grammar_watch_(kMostTasks),
      small_work_(kMostTasks),
      large_work_(kMostTasks) {}

void Pipeline::Start(JobReader read, std::shared_ptr<HttpExchange> exchange, std::string body) {
  Worker& worker = body.size() > kLargeBodyBytes ? large_work_ : small_work_;
  const auto call = std::make_shared<Call>();
  call->body = std::move(body);
  call->route = exchange->head().path;
  exchange->OnLeave([this, call] { Close(call); });
  open_[call] = std::move(exchange);
  if (!worker.Add([this, call, read] { Read(call, read); })) Fail(call, Overloaded());
}

void Pipeline::FailAll(const absl::Status& status) {
  std::vector<CallPtr> incomplete;
  for (const auto& [call, exchange] : open_) {
    if (!call->complete()) incomplete.push_back(call);
  }
  for (const CallPtr& call : incomplete) Fail(call, status);
}

void Pipeline::Read(const CallPtr& call, JobReader read) {
  const std::optional<std::string> body = call->TakeBody();
  if (!body) return;
  absl::StatusOr<Job> job;
  try {
    job = read(*body, model_);
  } catch (const std::bad_alloc&) {
    job = absl::UnavailableError("the server has too little memory for this request; send less");
  }
  if (job.ok()) return AwaitGrammar(call, std::make_shared<Job>(*std::move(job)));
  server_.Post([this, call, status = job.status()] { Fail(call, status); });
}

void Pipeline::AwaitGrammar(const CallPtr& call, const std::shared_ptr<Job>& job) {
  if (call->closed) return;
  if (!job->writer || chat_.Compile(job->prompt, std::chrono::milliseconds(1))) {
    server_.Post([this, call, job] {
      call->job = std::move(*job);
      Submit(call);
    });
  } else if (!grammar_watch_.Add([this, call, job] { AwaitGrammar(call, job); })) {
    server_.Post([this, call] { Fail(call, Overloaded()); });
  }
}

void Pipeline::Submit(const CallPtr& call) {
  const auto entry = open_.find(call);
  if (entry == open_.end()) return;
  Job& job = call->job;
  if (!job.writer) return Close(call)->Respond({200, kJsonType, std::move(job.answer)});

  for (size_t index = 0; index < job.choices(); ++index) {
    const Choice& choice = call->choices.emplace_back(server_.budget(), job.stream);
    const size_t tokens = job.TokensOf(index).size();
    absl::Status fits = CheckPromptSize(tokens, model_.engine.config.context);
    if (fits.ok()) fits = choice.buffer.Foresee(job.reply, tokens, model_.engine);
    if (!fits.ok()) return Fail(call, fits);
  }
  call->endings.resize(job.choices());
  // The rest follow as these end, so that a long list neither overflows the queue nor keeps others out of it.
  const size_t at_once = std::min<size_t>(job.choices(), model_.engine.config.sequences);
  while (call->submitted < at_once) {
    if (const absl::Status status = SubmitNext(call); !status.ok()) return Fail(call, status);
  }
  call->streaming = job.stream;
  if (job.stream)
    entry->second->BeginStream(job.writer->stream_type(), [call] { return call->job.writer->Event(0, {}); });
}

absl::Status Pipeline::SubmitNext(const CallPtr& call) {
  const Job& job = call->job;
  const size_t index = call->submitted++;
  Choice& choice = call->choices[index];
  ReplyListener listener;
  listener.on_delta = [this, call, index](ReplyDelta delta) { Deliver(call, index, std::move(delta)); };
  listener.on_end = [this, call, index](const Outcome& outcome, ReplyDelta rest) {
    OnEnd(call, index, outcome, std::move(rest));
  };
  ReplyObserver observer;
  observer.on_token = [this, call, &choice](const TokenEvent& event, bool is_text) {
    Observe(call->job, choice, event, is_text);
  };
  if (reports_ && job.reply.max_tokens > 0) {
    choice.report = reports_->NewReport(server_.budget());
    choice.reported_text.emplace(model_.tokenizer);
    observer.on_prompt_step = [call, &choice](const StepTrace& step) { choice.report->AddStep(step); };
  }
  ChatPrompt prompt = job.prompt;
  prompt.tokens = job.TokensOf(index);
  ReplySettings settings = job.reply;
  settings.seed += index % job.replies_per_prompt;
  ASSIGN_OR_RETURN(choice.id,
                   chat_.Submit(std::move(prompt), settings, std::move(listener), std::move(observer)));
  return absl::OkStatus();
}

void Pipeline::Ended(const CallPtr& call, size_t index, Ending ending) {
  if (call->closed) return;
  call->endings[index] = std::move(ending);
  call->choices[index].id = 0;
  ++call->ended;
  if (call->submitted < call->choices.size()) {
    if (const absl::Status status = SubmitNext(call); !status.ok()) Fail(call, status);
  } else if (call->complete()) {
    call->job.stream ? SendEvents(call) : SendWhole(call);
  }
}

void Pipeline::SendEvents(const CallPtr& call) {
  const auto entry = open_.find(call);
  if (entry == open_.end()) return;
  const std::shared_ptr<HttpExchange> exchange = entry->second;
  std::string events;
  size_t index = 0;
  while (index < call->submitted && !exchange->congested() && events.size() < kSliceBytes) {
    if (const std::optional<ReplyDelta> delta = call->choices[index].buffer.Take()) {
      events += call->job.writer->Event(index, *delta);
    } else {
      ++index;
    }
  }
  exchange->Write(events);
  if (index < call->submitted) return exchange->OnDrain([this, call] { SendEvents(call); });
  if (!call->complete()) return;
  Close(call);
  exchange->Write(call->job.writer->End(call->endings));
  exchange->EndStream();
}

void Pipeline::SendWhole(const CallPtr& call) {
  const auto entry = open_.find(call);
  if (entry == open_.end()) return;
  const std::shared_ptr<HttpExchange> exchange = entry->second;
  const bool first = !call->whole_text;
  if (first) {
    for (Choice& choice : call->choices) call->whole.push_back(choice.buffer.Take().value_or(ReplyDelta()));
    call->whole_text = call->job.writer->Whole(call->whole, call->endings);
  }
  std::string slice = call->whole_text->Read(kSliceBytes);
  const bool last = call->whole_text->done();
  if (first && last) return Close(call)->Respond({200, kJsonType, std::move(slice)});
  if (first) exchange->BeginStream(kJsonType, nullptr);
  exchange->Write(slice);
  if (!last) return exchange->OnDrain([this, call] { SendWhole(call); });
  Close(call)->EndStream();
}

void Pipeline::Fail(const CallPtr& call, const absl::Status& status) {
  const std::shared_ptr<HttpExchange> exchange = Close(call);
  if (!exchange) return;
  const std::string message(status.message());
  if (call->streaming) {
    exchange->Write(call->job.writer->Failure(HttpStatus(status), message));
    exchange->EndStream();
  } else {
    exchange->Respond(errors_.Refuse(exchange->head(), HttpStatus(status), message));
  }
}

std::shared_ptr<HttpExchange> Pipeline::Close(const CallPtr& call) {
  auto entry = open_.extract(call);
  if (!entry) return nullptr;
  call->TakeBody();
  call->closed = true;
  for (const Choice& choice : call->choices) {
    if (choice.id != 0) chat_.scheduler().Cancel(choice.id);
  }
  return std::move(entry.mapped());
}

void Pipeline::Observe(const Job& job, Choice& choice, const TokenEvent& event, bool is_text) {
  metrics_.Observe(event);
  if (event.index > 0 && !event.trace->prefill) decode_token_ms_ = event.latency_ms;
  if (choice.tokens++ == 0)
    choice.token_ms =
        decode_token_ms_ > 0 ? decode_token_ms_ : event.trace->ms / std::max(event.trace->rows, 1);
  if (!job.reply.stop.empty() && (is_text || event.is_end)) {
    if (choice.tail.size() > 2 * kMaxStopBytes) choice.tail.erase(0, choice.tail.size() - kMaxStopBytes);
    choice.tail += model_.tokenizer.Bytes(event.token);
  }
  if (!choice.report) return;
  const std::string text = is_text ? choice.reported_text->Push(event.token) : "";
  choice.report->AddToken(event.token, text, event.latency_ms, *event.trace, event.burst);
}

void Pipeline::Deliver(const CallPtr& call, size_t index, ReplyDelta delta, size_t ending_bytes) {
  Choice& choice = call->choices[index];
  if (!choice.overflow.ok()) return;  // The request is about to be cancelled.
  const size_t id_bytes = call->job.reply.token_ids ? choice.tokens * sizeof(Token) : 0;
  if (delta.reasons || !delta.parts.reasoning.empty())
    choice.reasoning_tokens = static_cast<int>(choice.tokens);
  choice.text_bytes += TextBytes(delta.parts);
  // Strings and vectors grow by doubling.
  const size_t other_bytes =
      2 * (delta.withheld_bytes + id_bytes) + call->job.kept_copies * choice.text_bytes + ending_bytes;
  const absl::StatusOr<bool> news = choice.buffer.Add(std::move(delta), other_bytes);
  if (!news.ok()) {
    choice.overflow = news.status();
    server_.Post([this, call, status = news.status()] { Fail(call, status); });
  } else if (*news) {
    server_.Post([this, call] { SendEvents(call); });
  }
}

void Pipeline::OnEnd(const CallPtr& call, size_t index, Outcome outcome, ReplyDelta rest) {
  Choice& choice = call->choices[index];
  outcome.error.Update(choice.overflow);
  Record(call->route, choice, outcome);
  const auto fail = [&](const absl::Status& status) {
    server_.Post([this, call, status] { Fail(call, status); });
  };
  switch (outcome.reason) {
    case Outcome::Reason::kCancelled:
    case Outcome::Reason::kShutdown:
      return fail(absl::UnavailableError("the server is stopping; try again once it is back"));
    case Outcome::Reason::kFailed:
      return fail(absl::IsInvalidArgument(outcome.error) ? outcome.error
                                                         : absl::InternalError(outcome.error.message()));
    default:
      break;
  }
  Deliver(call, index, std::move(rest), outcome.embedding.size() * sizeof(float));
  Ending ending = {std::move(outcome), choice.token_ms, choice.reasoning_tokens,
                   StopIn(choice.tail, call->job.reply.stop)};
  server_.Post([this, call, index, ending = std::move(ending)] { Ended(call, index, ending); });
}

void Pipeline::Record(const std::string& route, Choice& choice, const Outcome& outcome) {
  bool report_lost = false;
  if (choice.report && outcome.generated_tokens > 0) {
    choice.report->SetPrompt(outcome.prompt_tokens, outcome.cached_tokens);
    choice.report->SetDrafts(outcome.drafted_tokens, outcome.accepted_tokens);
    report_lost = !reports_->Save(std::move(choice.report));
  }
  spdlog::info(
      "{}: {}; queued {:.0f} ms; prompt of {} tokens, {} reused, in {:.0f} ms; {} tokens in {:.0f} ms", route,
      ToString(outcome.reason), outcome.queue_ms, outcome.prompt_tokens, outcome.cached_tokens,
      outcome.prompt_ms, outcome.generated_tokens, outcome.decode_ms);
  if (!outcome.error.ok()) spdlog::warn("{}", std::string{outcome.error.message()});
  if (report_lost) spdlog::warn("a report is lost: the disk does not keep up; choose another --report-dir");
}

}  // namespace tandem
