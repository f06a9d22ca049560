// A request in the form that all routes share, and the way back to the route's own.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "models/text/reply_parser.h"
#include "runtime/scheduler.h"
#include "tools/serve/served_model.h"

namespace tandem {

struct TokenRecord {
  TokenEvent event;  // Without its trace, of which `dies` is what is kept.
  std::vector<SchedulerStatistics::Die> dies;
};

// What some tokens have added to a reply.
struct Piece {
  ReplyParts parts;
  std::vector<TokenRecord> tokens;
};

// Words one reply in its route's dialect. Used by one thread at a time.
class Wording {
 public:
  virtual ~Wording() = default;

  // For HttpExchange::BeginStream.
  virtual std::string_view stream_type() const = 0;
  virtual std::string filler() const = 0;

  // A stream is any number of events, which may be empty, and then its end or its failure.
  virtual std::string Event(const Piece& piece) = 0;
  virtual std::string End(const Outcome& outcome) = 0;
  virtual std::string Failure(int status, std::string_view message) const = 0;

  virtual std::string Whole(const Piece& reply, const Outcome& outcome) = 0;
};

struct Job {
  // Null if there is nothing to generate. `answer` is then the JSON to send.
  std::unique_ptr<Wording> wording;
  std::string answer;

  Request request;
  ReplyFormat format;
  bool stream = false;
  bool one_call = false;  // The reply ends with its first tool call.
};

// A route that takes a body. It may be slow, and runs on any thread. Errors name the field at fault.
using JobReader = absl::StatusOr<Job> (*)(std::string_view body, const ServedModel& model);

}  // namespace tandem
