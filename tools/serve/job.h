// A request in the form that all routes share, and the way back to the route's own.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "runtime/chat.h"
#include "tools/serve/lazy_json.h"
#include "tools/serve/served_model.h"

namespace tandem {

struct Ending : Outcome {
  double token_ms = 0;       // What a token takes, for a reply too short to show it.
  int reasoning_tokens = 0;  // Up to the last that added to the reasoning.
  std::string stop;          // The stop string that ended the reply, if one did.
};

// Writes the answer in its route's dialect. It has one reply for each of the job's choices. Used by one
// thread at a time.
class ResponseWriter {
 public:
  virtual ~ResponseWriter() = default;

  virtual std::string_view stream_type() const = 0;

  // A stream is any number of events and then its end or its failure. A delta may give no event, but an empty
  // one gives an event that adds nothing to the reply.
  virtual std::string Event(size_t choice, const ReplyDelta& delta) = 0;
  virtual std::string End(absl::Span<const Ending> endings) = 0;
  virtual std::string Failure(int status, std::string_view message) = 0;

  // The result refers to the arguments and to this object.
  virtual LazyJson Whole(absl::Span<const ReplyDelta> replies, absl::Span<const Ending> endings) = 0;
};

// For a route that has only one choice.
class SingleReplyWriter : public ResponseWriter {
 public:
  virtual std::string ReplyEvent(const ReplyDelta& delta) = 0;
  virtual std::string LastEvents(const Ending& ending) = 0;
  virtual LazyJson WholeReply(const ReplyDelta& reply, const Ending& ending) = 0;

  std::string Event(size_t /*choice*/, const ReplyDelta& delta) final { return ReplyEvent(delta); }
  std::string End(absl::Span<const Ending> endings) final { return LastEvents(endings[0]); }
  LazyJson Whole(absl::Span<const ReplyDelta> replies, absl::Span<const Ending> endings) final {
    return WholeReply(replies[0], endings[0]);
  }
};

struct Job {
  // Null if there is nothing to generate. `answer` is then the JSON to send.
  std::unique_ptr<ResponseWriter> writer;
  std::string answer;

  ReplyRules rules;  // Until the prompt is set.
  ChatPrompt prompt;
  std::vector<std::vector<Token>> more_prompts;  // Each takes the place of its tokens in turn.
  int replies_per_prompt = 1;
  ReplySettings reply;
  bool stream = false;
  size_t kept_copies = 0;  // Of the reply's text, that the writer may hold at once. They count as its memory.

  size_t choices() const { return (1 + more_prompts.size()) * replies_per_prompt; }
  const std::vector<Token>& TokensOf(size_t choice) const {
    const size_t index = choice / replies_per_prompt;
    return index == 0 ? prompt.tokens : more_prompts[index - 1];
  }
};

// A route that takes a body. It may be slow, and runs on any thread. Errors name the field at fault.
using JobReader = absl::StatusOr<Job> (*)(std::string_view body, const ServedModel& model);

}  // namespace tandem
