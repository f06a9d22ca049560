// Chooses how a model lies on its dies and counts what that takes, before anything is allocated. It
// touches no device, so a plan for a K80 can be made anywhere.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "comm/link.h"
#include "kernels/die_info.h"
#include "kernels/footprint.h"
#include "runtime/plan/measured_link.h"
#include "runtime/plan/program.h"

namespace tandem {

// What a machine has for experts in host memory. Unless it is here to be asked, that of a usual K80 box.
struct Host {
  size_t free_bytes = size_t{120} << 30;
  int threads = 16;
  double thread_speed = 1;  // As cpu::ThreadSpeed.
};

// Between the machines of a cluster. Unless it is given, that of a home: TCP over Gigabit Ethernet.
struct Network {
  double gbit_per_s = 1;
  double latency_us = 100;  // One way, from a die to a die.
};

// The dies that `--dies` names, all of one kind; in a cluster, those of all ranks.
struct Machine {
  std::vector<DieInfo> dies;
  const Footprint* footprint = nullptr;
  absl::Status peer_access;    // Why the dies cannot use each other's memory, if they cannot.
  MeasuredLink measured = {};  // Empty unless a saved probe is used.
  bool on_offer = false;       // These are GPUs that nobody listed, so a plan may take only the first.
  int schedulers = 4;          // Of a multiprocessor.

  std::vector<Host> hosts = {Host()};  // One for each rank.
  std::vector<int> rank_of_die = {};   // Ascending. It may be empty for one rank.
  Network network = {};

  int ranks() const { return static_cast<int>(hosts.size()); }
  int RankOf(int die) const { return rank_of_die.empty() ? 0 : rank_of_die[die]; }
};

struct DiePlan {
  size_t weight_bytes = 0;
  size_t paged_bytes = 0;  // The part of the weights that stays in host memory, under --memory managed.
  size_t host_bytes = 0;   // Its share of the experts in host memory, which is no part of `weight_bytes`.
  size_t cache_bytes = 0;  // KV pool, rings and recurrent state.
  size_t page_bytes = 0;   // Of one page of that pool.
  size_t work_bytes = 0;
  size_t link_bytes = 0;  // For the first transport of Plan::comms.
  size_t overhead_bytes = 0;
  size_t total_bytes = 0;     // All of these that are on the die.
  size_t capacity_bytes = 0;  // Its free memory, or --die-memory if that is less.
  size_t fragment_bytes = 0;  // What --graphs fragments would add to the total.
};

size_t HostBytes(const std::vector<DiePlan>& dies);

struct Plan {
  // With scheme, tp_size, layer_split, context, sequences, cache_tokens, chunk, kv, draft and host_experts
  // settled. comm, graphs and stream_share are left as they were given, since the engine settles them by
  // trial.
  RunConfig config;
  std::vector<std::string> choices;  // What each `auto` chose and why, as "--scheme tp (reason)".
  std::vector<Comm> comms;           // The transports to try, best first. Empty for one die.

  Arrangement arrangement;  // Under `--stream-share auto`, with the predicted share.
  Capacity capacity;
  LinkShape links;
  std::vector<DiePlan> dies;  // The first so many of Machine::dies.

  absl::Status fit;            // kResourceExhausted, with the bytes needed and the remedies, or OK.
  int context_that_fits = 0;   // Up to the one that was wanted.
  size_t bytes_per_token = 0;  // Weights that one decoded token reads, summed over the dies.
  int kernels_per_token = 0;   // Likewise, without exchanges.
  double instructions_per_token = 0;
  int barriers_per_token = 0;
  size_t remote_bytes_per_token = 0;  // Of bytes_per_token, what a helping die reads across the link.
  int handoffs_per_token = 0;         // The products in which it takes part.
  size_t host_bytes_per_token = 0;    // What host threads read besides.
  double predicted_ms = 0;
  double predicted_prefill_tokens_per_s = 0;
};

// The context that `auto` makes room for, at a cost in speed if need be. A longer one gets only spare memory.
int BasicContext(const ModelSpec& spec);

// Whether peer access must stay off and untried. Even a test can hang a broken link, and --comm host is the
// way round that, unless `stream` was asked for too.
bool AvoidsPeerAccess(const RunConfig& config);

// The same model with smaller weights, and the flags that name it.
struct SmallerModel {
  std::string flags;
  ModelSpec spec;
};
using SmallerModels = std::function<std::vector<SmallerModel>()>;  // The largest first.

// `config.dies` is not auto; in a cluster, it and `config.threads` are one rank's. An error means settings
// that cannot work on this machine or with this model; a model that is only too large still gets a plan,
// whose remedies may be among `smaller`.
absl::StatusOr<Plan> MakePlan(const ModelSpec& spec, const RunConfig& config, const Machine& machine,
                              const SmallerModels& smaller = {});

// The same without the search for remedies, which plans many times over.
absl::StatusOr<Plan> DraftPlan(const ModelSpec& spec, const RunConfig& config, const Machine& machine);

}  // namespace tandem
