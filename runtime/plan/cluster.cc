#include "runtime/plan/cluster.h"

#include <numeric>
#include <string>

#include "absl/strings/str_cat.h"
#include "kernels/base/option.h"
#include "kernels/base/status.h"

namespace tandem {
namespace {

constexpr double kPayloadShare = 1448.0 / 1538;  // Of an Ethernet frame that carries TCP.

absl::Status CannotSpan(const std::string& setting, const std::string& remedy) {
  return absl::InvalidArgumentError(absl::StrCat(setting, " cannot span ranks; ", remedy));
}

}  // namespace

absl::Status CheckSpansRanks(const RunConfig& config) {
  const Scheme scheme = ImpliedScheme(config);
  if (scheme == Scheme::kStream || scheme == Scheme::kSingle) {
    return CannotSpan(absl::StrCat(Option("scheme"), " ", std::string(ToString(scheme))),
                      absl::StrCat("use ", Option("scheme"), " tp or layer, or start one process"));
  }
  if (config.dies.kind == DieKind::kPartition) {
    return CannotSpan(absl::StrCat(Option("dies"), " ", ToString(config.dies)),
                      absl::StrCat("give each rank whole GPUs, as in ", Option("dies"), " cuda:0"));
  }
  const bool reaches = config.comm == Comm::kAuto || config.comm == Comm::kNccl ||
                       config.comm == Comm::kNcclSendRecv || config.dies.kind != DieKind::kCuda;
  if (reaches) return absl::OkStatus();
  return CannotSpan(absl::StrCat(Option("comm"), " ", std::string(ToString(config.comm))),
                    absl::StrCat("GPUs need ", Option("comm"), " nccl or nccl-sendrecv there"));
}

absl::Status ValidateRank(RunConfig config) {
  RETURN_IF_ERROR(CheckSpansRanks(config));
  config.dies = {};
  return Validate(config);
}

Machine ClusterOf(const Machine& machine, int ranks) {
  Machine cluster = machine;
  cluster.on_offer = false;
  cluster.hosts.resize(ranks, machine.hosts[0]);
  cluster.dies.clear();
  for (int rank = 0; rank < ranks; ++rank) {
    for (const DieInfo& die : machine.dies) {
      absl::StrAppend(&cluster.dies.emplace_back(die).name, " on rank ", rank);
      cluster.rank_of_die.push_back(rank);
    }
  }
  return cluster;
}

RunConfig OverAllDies(RunConfig config, const Machine& machine) {
  if (machine.ranks() == 1) return config;
  DieSelection& dies = config.dies;
  if (dies.kind == DieKind::kCpu) {
    dies.cpu_dies = static_cast<int>(machine.dies.size());
  } else {
    dies.devices.resize(machine.dies.size());
    std::iota(dies.devices.begin(), dies.devices.end(), 0);
  }
  config.threads = 0;
  return config;
}

std::vector<int> DiesOfRanks(const Machine& machine) {
  std::vector<int> counts(machine.ranks());
  for (int die = 0; die < static_cast<int>(machine.dies.size()); ++die) ++counts[machine.RankOf(die)];
  return counts;
}

int GroupWithinRanks(const Machine& machine) {
  int size = 0;
  for (const int dies : DiesOfRanks(machine)) size = std::gcd(size, dies);
  if (size % 2 == 0) return 2;
  return size > 1 ? size : 0;
}

Crossing MessageCrossing(const Network& network, double bytes) {
  return {8 * bytes / (kPayloadShare * network.gbit_per_s * 1e3), network.latency_us};
}

// As a ring: the sum goes round in pieces, and then the result.
Crossing AllReduceCrossing(const Network& network, double bytes, int ranks) {
  const Crossing piece = MessageCrossing(network, bytes / ranks);
  const int hops = 2 * (ranks - 1);
  return {hops * piece.transfer_us, hops * piece.latency_us};
}

}  // namespace tandem
