#include "tools/serve/pipeline.h"

#include <spdlog/spdlog.h>

#include <mutex>
#include <optional>

#include "models/text/chat_prompt.h"

namespace tandem {
namespace {

constexpr size_t kLargeBodyBytes = 256 << 10;
constexpr size_t kLargeReplyTokens = 512;
constexpr size_t kMostTasks = 8192;

absl::Status Overloaded() { return absl::UnavailableError("the server is overloaded; try again shortly"); }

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

struct Pipeline::Call {
  // The first to ask gets it: the worker, or the server's thread, which frees it if the client has left.
  std::optional<std::string> TakeBody() {
    const std::lock_guard lock(mutex);
    return std::exchange(body, std::nullopt);
  }

  std::mutex mutex;
  std::optional<std::string> body;
  std::string route;
  Job job;
  Scheduler::RequestId id = 0;

  // For the scheduler's thread.
  std::optional<ReplyParser> parser;
  bool called = false;  // A tool.
  Piece reply;          // Unless it is streamed.
  std::shared_ptr<RunRecorder> recorder;
  std::optional<StreamDecoder> recorded_text;
};

Pipeline::Pipeline(HttpServer& server, HttpHandler& errors, Scheduler& scheduler, const ServedModel& model,
                   ReportFolder* reports)
    : server_(server),
      errors_(errors),
      scheduler_(scheduler),
      model_(model),
      reports_(reports),
      small_work_(kMostTasks),
      large_work_(kMostTasks),
      log_(kMostTasks) {}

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
  while (!open_.empty()) Fail(CallPtr(open_.begin()->first), status);
}

void Pipeline::Read(const CallPtr& call, JobReader read) {
  const std::optional<std::string> body = call->TakeBody();
  if (!body) return;
  const auto job = std::make_shared<absl::StatusOr<Job>>();
  try {
    *job = read(*body, model_);
  } catch (const std::bad_alloc&) {
    *job = absl::UnavailableError("the server has too little memory for this request; send less");
  }
  server_.Post([this, call, job] {
    if (!job->ok()) return Fail(call, job->status());
    call->job = std::move(**job);
    Submit(call);
  });
}

void Pipeline::Submit(const CallPtr& call) {
  const auto entry = open_.find(call);
  if (entry == open_.end()) return;
  Job& job = call->job;
  if (!job.wording) return Close(call)->Respond({200, kJsonType, std::move(job.answer)});

  call->parser.emplace(std::move(job.format));
  Listener listener;
  listener.on_token = [this, call](const TokenEvent& event) { return OnToken(call, event); };
  listener.on_end = [this, call](const Outcome& outcome) { OnEnd(call, outcome); };
  if (reports_) {
    call->recorder = reports_->NewRecorder();
    call->recorded_text.emplace(model_.tokenizer);
    listener.on_prompt_step = [call](const StepTrace& step) { call->recorder->AddStep(step); };
  }
  const absl::StatusOr<Scheduler::RequestId> id =
      scheduler_.Submit(std::move(job.request), std::move(listener));
  if (!id.ok()) return Fail(call, id.status());
  call->id = *id;
  if (job.stream) entry->second->BeginStream(job.wording->stream_type(), job.wording->filler());
}

void Pipeline::Fail(const CallPtr& call, const absl::Status& status) {
  const std::shared_ptr<HttpExchange> exchange = Close(call);
  if (!exchange) return;
  const std::string message(status.message());
  if (call->id != 0 && call->job.stream) {
    exchange->Write(call->job.wording->Failure(HttpStatus(status), message));
    exchange->EndStream();
  } else {
    exchange->Respond(errors_.Refuse(exchange->head(), HttpStatus(status), message));
  }
}

std::shared_ptr<HttpExchange> Pipeline::Close(const CallPtr& call) {
  auto entry = open_.extract(call);
  if (!entry) return nullptr;
  call->TakeBody();
  if (call->id != 0) scheduler_.Cancel(call->id);
  return std::move(entry.mapped());
}

bool Pipeline::OnToken(const CallPtr& call, const TokenEvent& event) {
  metrics_.Observe(event);
  const bool is_text = !event.is_end && IsReplyText(event.token, model_.tokenizer);
  if (call->recorder) {
    call->recorder->AddToken(event.token, is_text ? call->recorded_text->Push(event.token) : "",
                             event.latency_ms, *event.trace);
  }
  Piece piece;
  if (is_text) piece.parts = call->parser->Push(model_.tokenizer.Bytes(event.token));
  TokenRecord& record = piece.tokens.emplace_back(TokenRecord{event, {}});
  record.event.trace = nullptr;
  for (const DieTrace& die : event.trace->dies)
    record.dies.push_back({die.compute_ms, die.transfer_ms, die.wait_ms});
  Deliver(call, std::move(piece));
  return !call->parser->stopped() && !(call->job.one_call && call->called);
}

void Pipeline::Deliver(const CallPtr& call, Piece piece) {
  std::vector<ToolCall>& calls = piece.parts.tool_calls;
  if (call->job.one_call && calls.size() > 1) calls.resize(1);
  call->called = call->called || !calls.empty();
  if (call->job.stream) {
    return server_.Post([this, call, piece = std::move(piece)] {
      const auto entry = open_.find(call);
      if (entry != open_.end()) entry->second->Write(call->job.wording->Event(piece));
    });
  }
  call->reply.parts.Append(std::move(piece.parts));
  for (TokenRecord& token : piece.tokens) call->reply.tokens.push_back(std::move(token));
}

void Pipeline::OnEnd(const CallPtr& call, Outcome outcome) {
  Record(*call, outcome);
  const auto fail = [&](const absl::Status& status) {
    server_.Post([this, call, status] { Fail(call, status); });
  };
  switch (outcome.reason) {
    case Outcome::Reason::kCancelled:
    case Outcome::Reason::kShutdown:
      return fail(absl::UnavailableError("the server is stopping; try again once it is back"));
    case Outcome::Reason::kFailed:
      return fail(absl::InternalError(outcome.error.message()));
    default:
      break;
  }
  // After the one call that was wanted, what is held back is the start of the next.
  if (!(call->job.one_call && call->called)) Deliver(call, {call->parser->Finish(), {}});
  if (call->parser->stopped()) outcome.reason = Outcome::Reason::kStopped;

  if (call->job.stream) {
    return server_.Post([this, call, outcome] {
      const std::shared_ptr<HttpExchange> exchange = Close(call);
      if (!exchange) return;
      exchange->Write(call->job.wording->End(outcome));
      exchange->EndStream();
    });
  }
  const std::vector<TokenRecord>& tokens = call->reply.tokens;
  Worker& worker = tokens.size() > kLargeReplyTokens && tokens[0].event.logprob ? large_work_ : small_work_;
  const bool added = worker.Add([this, call, outcome] {
    server_.Post([this, call, answer = call->job.wording->Whole(call->reply, outcome)]() mutable {
      if (const auto exchange = Close(call)) exchange->Respond({200, kJsonType, std::move(answer)});
    });
  });
  if (!added) fail(Overloaded());
}

void Pipeline::Record(Call& call, const Outcome& outcome) {
  bool report_lost = false;
  if (call.recorder && outcome.generated_tokens > 0) {
    call.recorder->SetPrompt(outcome.prompt_tokens, outcome.cached_tokens);
    report_lost = !reports_->Save(std::move(call.recorder));
  }
  // Lines are dropped while the log takes none.
  static_cast<void>(log_.Add([route = call.route, outcome, report_lost] {
    spdlog::info(
        "{}: {}; queued {:.0f} ms; prompt of {} tokens, {} reused, in {:.0f} ms; {} tokens in {:.0f} ms",
        route, ToString(outcome.reason), outcome.queue_ms, outcome.prompt_tokens, outcome.cached_tokens,
        outcome.prompt_ms, outcome.generated_tokens, outcome.decode_ms);
    if (!outcome.error.ok()) spdlog::warn("{}", std::string{outcome.error.message()});
    if (report_lost) spdlog::warn("a report is lost: the disk does not keep up; choose another --report-dir");
  }));
}

}  // namespace tandem
