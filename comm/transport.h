#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "comm/link.h"
#include "kernels/ops.h"

namespace tandem {

// One die's end of the links of a LinkShape. Used by that die's thread, except for Abort. The dies that
// take part in an exchange all make it, in the same order.
class Transport {
 public:
  virtual ~Transport() = default;

  // These queue the exchange behind the die's other work. A one-row all-reduce carries the tag
  // *step.first_tag + op.barrier, which is one more than that of the one-row all-reduce before it.
  virtual absl::Status AllReduce(const AllReduceOp& op, const Step& step) = 0;
  virtual absl::Status Send(const SendOp& op, const Step& step) = 0;
  virtual absl::Status Receive(const ReceiveOp& op, const Step& step) = 0;

  // Whether the die's kernels can do a one-row all-reduce themselves (ProjectOp::barrier).
  virtual bool folds_into_kernels() const { return false; }

  // If above 0, a prefill all-reduce goes best in pieces of this many rows, each begun when its rows are
  // ready and running beside the die's further work, until Join.
  virtual int overlap_rows() const { return 0; }
  virtual absl::Status BeginAllReduce(const AllReduceOp& op, const Step& step) { return AllReduce(op, step); }
  virtual absl::Status Join() { return absl::OkStatus(); }

  // How data has travelled so far, if the transport decides that itself.
  virtual std::string DescribeRoute() const { return ""; }

  // False if the die waits inside the driver, where only a deadline on the host can notice a stall.
  virtual bool times_out() const { return true; }

  // An error if an exchange has timed out or was aborted. Errors are final.
  virtual absl::Status Health() = 0;

  // Ends this end's waits, now and later, because another die has failed. Safe from any thread.
  virtual void Abort() = 0;
};

using Transports = std::vector<std::unique_ptr<Transport>>;  // One end per die.

// The error of a wait at `barrier` that has timed out, and that barrier from such an error.
absl::Status TimedOutAt(int barrier, const std::string& message);
std::optional<int> TimedOutBarrier(const absl::Status& status);

// `op` is an exchange.
inline absl::Status RunExchange(Transport& transport, const Op& op, const Step& step) {
  if (const auto* send = std::get_if<SendOp>(&op)) return transport.Send(*send, step);
  if (const auto* receive = std::get_if<ReceiveOp>(&op)) return transport.Receive(*receive, step);
  return transport.AllReduce(std::get<AllReduceOp>(op), step);
}

}  // namespace tandem
