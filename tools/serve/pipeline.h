// Takes each request from its body to its answer, whatever its route.
//
//   server's thread     owns the exchange: submits, cancels, and writes the reply as the client takes it
//   a worker            parses, renders and tokenizes; another waits for the grammar
//   scheduler's thread  buffers what the chat gives
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>

#include "runtime/chat.h"
#include "tools/serve/http.h"
#include "tools/serve/job.h"
#include "tools/serve/metrics.h"
#include "tools/serve/report_folder.h"
#include "tools/serve/worker.h"

namespace tandem {

inline constexpr char kJsonType[] = "application/json; charset=utf-8";

int HttpStatus(const absl::Status& status);

// For the server's thread. Destroy it after that thread and the scheduler have stopped.
class Pipeline {
 public:
  // All must outlive it. `errors` words what goes wrong, and `reports` may be null.
  Pipeline(HttpServer& server, HttpHandler& errors, Chat& chat, const ServedModel& model,
           ReportFolder* reports);

  void Start(JobReader read, std::shared_ptr<HttpExchange> exchange, std::string body);

  // Ends every request whose reply is not complete with this error, without waiting for the dies.
  void FailAll(const absl::Status& status);

  std::string MetricsText() const { return metrics_.Text(chat_.scheduler().statistics(), model_.engine); }

 private:
  struct Call;
  struct Choice;
  using CallPtr = std::shared_ptr<Call>;

  // On a worker.
  void Read(const CallPtr& call, JobReader read);
  void AwaitGrammar(const CallPtr& call, const std::shared_ptr<Job>& job);

  // On the server's thread. They do nothing once a call is no longer open.
  void Submit(const CallPtr& call);
  absl::Status SubmitNext(const CallPtr& call);
  void Ended(const CallPtr& call, size_t index, Ending ending);
  void SendEvents(const CallPtr& call);
  void SendWhole(const CallPtr& call);
  void Fail(const CallPtr& call, const absl::Status& status);
  std::shared_ptr<HttpExchange> Close(const CallPtr& call);

  // On the scheduler's thread.
  void Observe(const Job& job, Choice& choice, const TokenEvent& event, bool is_text);
  void OnEnd(const CallPtr& call, size_t index, Outcome outcome, ReplyDelta rest);
  void Deliver(const CallPtr& call, size_t index, ReplyDelta delta, size_t ending_bytes = 0);
  void Record(const std::string& route, Choice& choice, const Outcome& outcome);

  HttpServer& server_;
  HttpHandler& errors_;
  Chat& chat_;
  const ServedModel& model_;
  ReportFolder* const reports_;
  Metrics metrics_;
  double decode_token_ms_ = 0;  // In the latest step of decode, of any reply. For the scheduler's thread.
  std::unordered_map<CallPtr, std::shared_ptr<HttpExchange>> open_;

  Worker grammar_watch_;  // Looks at each grammar that is being compiled in turn. The others add to it.
  // Large requests have a worker of their own, so that they do not hold up the others.
  Worker small_work_;
  Worker large_work_;
};

}  // namespace tandem
