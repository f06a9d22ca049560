#include "runtime/plan/cost.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <deque>
#include <limits>
#include <map>
#include <optional>
#include <utility>

#include "absl/strings/str_format.h"
#include "kernels/base/option.h"
#include "kernels/cpu/cpu_backend.h"
#include "runtime/plan/cluster.h"
#include "runtime/plan/host_lowering.h"
#include "runtime/plan/lower.h"

namespace tandem {
namespace {

constexpr double kBusGbPerS = 10;  // PCIe 3.0 x16, to another GPU or to the host.
constexpr double kGpuBarrierUs = 10;
constexpr double kCpuBarrierUs = 2;
constexpr double kLeastMessageUs = 8;  // On GPUs it has fences and an acknowledgement, unlike a sum.
constexpr double kHostHandOffUs = 15;  // Each way: a copy, and the end or the launch of a graph.
constexpr double kRepackInstructionsPerWeight = 1;  // Of a warp, for experts that the die has fetched.

// Measured by `tandem probe` on two partitions of an H100: 8 KB, 64 deep, in a graph where that can be.
double PartitionBarrierUs(Comm comm) {
  switch (comm) {
    case Comm::kNccl:
      return 6.1;
    case Comm::kNcclSendRecv:
      return 8.2;
    case Comm::kCopy:
      return 20.6;
    case Comm::kHost:
      return 4.9;
    default:
      return 2.0;
  }
}

double BarrierUs(DieKind kind, Comm comm) {
  if (kind == DieKind::kCpu) return kCpuBarrierUs;
  const double us = PartitionBarrierUs(comm);
  return kind == DieKind::kPartition ? us : kGpuBarrierUs + us - PartitionBarrierUs(Comm::kPeer);
}

// A figure of the link, and where it comes from.
struct Figure {
  Figure(std::optional<double> found, double assumed)
      : value(found.value_or(assumed)), measured(found.has_value()) {}
  const char* note() const { return measured ? " (measured)" : ""; }

  double value;
  bool measured;
};

Figure BarrierUs(const Machine& machine, Comm comm) {
  const auto found = machine.measured.barrier_us.find(comm);
  return {found != machine.measured.barrier_us.end() ? std::optional(found->second) : std::nullopt,
          BarrierUs(machine.dies[0].kind, comm)};
}

// Through the host, data crosses the bus twice.
Figure ExchangeGbPerS(const Machine& machine, const DieInfo& die, Comm comm) {
  if (comm == Comm::kHost && die.kind != DieKind::kCpu) return {std::nullopt, kBusGbPerS / 2};
  return {machine.measured.copy_gb_per_s, RemoteGbPerS(die)};
}

Figure RemoteGbPerS(const Machine& machine, const DieInfo& die) {
  return {machine.measured.remote_gb_per_s, RemoteGbPerS(die)};
}

Comm FirstComm(const Plan& plan) { return plan.comms.empty() ? Comm::kNone : plan.comms[0]; }

double ReadUs(double bytes, double gb_per_s) { return bytes / gb_per_s / 1e3; }

DieInfo HostRates(const Machine& machine, int threads, int sharers) {
  CpuOptions options;
  options.dies = sharers;
  options.threads = threads;
  DieInfo rates = DescribeCpuDie(options);
  double speed = HUGE_VAL;
  for (const Host& host : machine.hosts) speed = std::min(speed, host.thread_speed);
  rates.prefill_tflops *= speed;
  return rates;
}

DieInfo HostRates(const Machine& machine, const Plan& plan) {
  return HostRates(machine, plan.capacity.host_threads, plan.arrangement.group_size);
}

// The dies of a board share its link to the host.
double FetchGbPerS(const Plan& plan) { return kBusGbPerS / (plan.dies.size() > 1 ? 2 : 1); }

double RepackUs(const DieInfo& die, double weights, double bytes) {
  const double copy_us = ReadUs(2 * bytes, die.read_gb_per_s);
  if (die.multiprocessors == 0) return copy_us;
  return std::max(copy_us, weights * kRepackInstructionsPerWeight / die.instructions_per_us());
}

Streaming Balance(double local_gb_per_s, double remote_gb_per_s, double barrier_us) {
  constexpr size_t kNever = std::numeric_limits<size_t>::max();
  const double share = remote_gb_per_s / (local_gb_per_s + remote_gb_per_s);
  if (!(local_gb_per_s > 0 && share > 0 && share <= 1)) return {0, kNever};
  // A message each way, each with a kernel on both dies; against the owner's time for the rows it gives away.
  const double hand_off_us = std::max(4 * barrier_us, 2 * kLeastMessageUs);
  const double min_bytes = hand_off_us / ReadUs(share, local_gb_per_s);
  return {share, min_bytes < 0x1p60 ? static_cast<size_t>(std::llround(min_bytes)) : kNever};
}

// Each die's weights get made-up addresses of their own, so that an op shows whose memory it reads.
constexpr int kDieAddressBits = 52;

std::vector<Regions<std::byte*>> MarkedAddresses(int dies) {
  std::vector<Regions<std::byte*>> addresses(dies);
  for (uintptr_t die = 0; die < addresses.size(); ++die) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    addresses[die].weights = reinterpret_cast<std::byte*>((die + 1) << kDieAddressBits);
  }
  return addresses;
}

int OwnerOf(uintptr_t address) { return static_cast<int>(address >> kDieAddressBits) - 1; }

std::vector<Program> MarkedPrograms(const ModelSpec& spec, const Machine& machine, const Plan& plan) {
  const Placement placement(spec, plan.arrangement);
  return Lower(spec, placement, plan.capacity, *machine.footprint, MarkedAddresses(placement.dies()));
}

// The address of the op's first matrix, or 0.
uintptr_t WeightAddress(const Op& op) {
  const auto first = [](std::initializer_list<Matrix> matrices) -> uintptr_t {
    for (const Matrix& matrix : matrices) {
      if (matrix.rows != 0 && matrix.cols != 0) return reinterpret_cast<uintptr_t>(matrix.data);
    }
    return 0;
  };
  if (const auto* project = std::get_if<ProjectOp>(&op)) return first({project->targets[0].matrix});
  if (const auto* up = std::get_if<ExpertsUpOp>(&op)) return first({up->gate, up->shared_gate});
  if (const auto* down = std::get_if<ExpertsDownOp>(&op)) return first({down->down, down->shared_down});
  return 0;
}

// An op on a die that does not list its kernels. Only prefill and attention can be bound by arithmetic.
KernelWork PlainWork(const Op& op, const StepShape& step) {
  KernelWork work;
  // A row uses `used` of the matrix's experts, and a step reads each expert once at most.
  const auto add = [&](const Matrix& matrix, int used) {
    work.weight_bytes += static_cast<double>(RowBytes(matrix.type, matrix.cols)) * matrix.rows_in_range() *
                         std::min(matrix.count, step.rows * used);
    work.flops += 2.0 * matrix.rows * matrix.cols * step.rows * used;
  };
  if (const auto* project = std::get_if<ProjectOp>(&op)) {
    for (int i = 0; i < project->target_count; ++i) add(project->targets[i].matrix, 1);
  } else if (const auto* up = std::get_if<ExpertsUpOp>(&op)) {
    for (const Matrix* routed : {&up->gate, &up->up}) add(*routed, up->used);
    for (const Matrix* shared : {&up->shared_gate, &up->shared_up}) add(*shared, 1);
  } else if (const auto* down = std::get_if<ExpertsDownOp>(&op)) {
    add(down->down, down->used);
    add(down->shared_down, 1);
  } else if (const auto* attention = std::get_if<AttentionOp>(&op)) {
    const double depth = attention->window > 0 ? std::min<double>(step.depth, attention->window) : step.depth;
    work.flops = 4 * depth * attention->heads * attention->head_dim * step.rows;
    work.other_bytes = 2 * depth * attention->kv_heads *
                       static_cast<double>(RowBytes(attention->cache_type, attention->head_dim));
    return work;
  } else if (const auto* delta = std::get_if<DeltaOp>(&op)) {
    const double state = static_cast<double>(delta->value_heads) * delta->head_dim * delta->head_dim;
    work.other_bytes = 2 * sizeof(float) * state;  // Read and written.
    work.flops = 7 * state * step.rows;            // A decay, and three multiply-adds.
  } else if (const auto* candidates = std::get_if<CandidatesOp>(&op)) {
    work.other_bytes = sizeof(float) * static_cast<double>(candidates->width);
  }
  if (step.single_rows) work.flops = 0;
  return work;
}

std::vector<KernelWork> KernelsOf(const Machine& machine, int die, const Op& op, const StepShape& step) {
  std::vector<KernelWork> kernels = machine.footprint->Kernels(op, step, machine.dies[die]);
  if (kernels.empty()) kernels.push_back(PlainWork(op, step));
  return kernels;
}

// A point in a step: when it is reached, and after how many exchanges in a row.
struct Moment {
  double us = 0;
  int barriers = 0;

  void WaitFor(const Moment& other) {
    us = std::max(us, other.us);
    barriers = std::max(barriers, other.barriers);
  }
};

// Plays one step of all dies' programs against the clock.
class Timeline {
 public:
  Timeline(const Machine& machine, const Plan& plan, const std::vector<Program>& programs,
           const StepShape& step)
      : machine_(machine), plan_(plan), step_(step), link_free_us_(machine.ranks()) {
    for (const Program& program : programs) {
      Die& die = dies_.emplace_back();
      die.host = &program.host;
      die.fetches = !program.host.fetching.empty() && plan.capacity.fetches(step.rows);
      die.ops = step.single_rows ? &program.decode : die.fetches ? &program.host.fetching : &program.layers;
    }
    for (bool moved = true; moved;) {
      moved = false;
      for (int die = 0; die < static_cast<int>(dies_.size()); ++die) {
        while (Advance(die)) moved = true;
      }
    }
  }

  Moment End() const {
    Moment end;
    for (const Die& die : dies_) end.WaitFor(die.now);
    if (machine_.ranks() > 1) end.us += machine_.network.latency_us;  // The result returns to rank 0.
    return end;
  }

  // How soon the next chunk of a prompt can follow: the longest time that a die has one in hand.
  double SlowestStageUs() const {
    double us = 0;
    for (const Die& die : dies_) us = std::max(us, die.now.us - die.idle_us);
    return us;
  }

 private:
  struct Die {
    const std::vector<Op>* ops = nullptr;
    size_t next = 0;
    Moment now;
    double idle_us = 0;  // Spent waiting for messages.
    const HostProgram* host = nullptr;
    bool fetches = false;
    double host_began_us = 0;  // With a layer's inputs, or with sending the next one's weights.

    const Op* op() const { return next < ops->size() ? &(*ops)[next] : nullptr; }
  };

  struct Arrival {
    Moment moment;
    double transfer_us = 0;  // Over a network, for which the receiver must be there too.
  };

  // False if the die has finished or must wait.
  bool Advance(int index) {
    Die& die = dies_[index];
    const Op* op = die.op();
    if (op == nullptr) return false;
    if (const auto* sum = std::get_if<AllReduceOp>(op)) return AllReduce(index, *sum);
    const double launch_us = machine_.dies[index].launch_us;
    if (HostLayerOf(*op) != kAbsent) {
      ExchangeWithHost(index, *op);
    } else if (const auto* send = std::get_if<SendOp>(op)) {
      die.now.us += launch_us;
      in_flight_[{index, send->to}].push_back(Send(index, *send));
    } else if (const auto* receive = std::get_if<ReceiveOp>(op)) {
      std::deque<Arrival>& messages = in_flight_[{receive->from, index}];
      if (messages.empty()) return false;
      const auto [moment, transfer_us] = messages.front();
      die.now.us += launch_us;
      die.idle_us += std::max(0.0, moment.us - transfer_us - die.now.us);
      die.now.WaitFor(moment);
      messages.pop_front();
    } else {
      die.now.us += ComputeUs(index, *op);
    }
    ++die.next;
    return true;
  }

  // Dies that send at once share their machine's link, and none goes on before its message has left.
  Arrival Send(int index, const SendOp& send) {
    Moment& now = dies_[index].now;
    const size_t floats = send.message.floats(step_.rows);
    Moment arrival = AfterExchange(index, now, floats);
    if (machine_.dies[index].kind != DieKind::kCpu)
      arrival.us = std::max(arrival.us, now.us + kLeastMessageUs);
    if (machine_.RankOf(index) == machine_.RankOf(send.to)) return {arrival};
    const Crossing crossing = MessageCrossing(machine_.network, static_cast<double>(sizeof(float) * floats));
    const double began_us = now.us;
    double& free_us = link_free_us_[machine_.RankOf(index)];
    now.us = free_us = std::max(free_us, arrival.us) + crossing.transfer_us;
    arrival.us = now.us + crossing.latency_us;
    return {arrival, now.us - began_us};
  }

  void ExchangeWithHost(int index, const Op& op) {
    Die& die = dies_[index];
    const HostLayer& layer = die.host->layers[HostLayerOf(op)];
    const auto hand_off_us = [&](const Message& message) {
      return kHostHandOffUs +
             ReadUs(static_cast<double>(sizeof(float) * message.floats(step_.rows)), kBusGbPerS);
    };
    if (const auto* send = std::get_if<SendOp>(&op)) {
      die.host_began_us = die.now.us += hand_off_us(send->message);
    } else if (die.fetches) {
      double bytes = 0;
      double weights = 0;
      for (const Matrix& matrix : layer.held()) {
        bytes += static_cast<double>(CpuFootprint().MatrixBytes(matrix));
        weights += 1.0 * matrix.count * matrix.rows * matrix.cols;
      }
      // The next layer's set out once the first of the three matrices has been repacked.
      const double repack_us = RepackUs(machine_.dies[index], weights, bytes);
      const double arrival_us = die.host_began_us + ReadUs(bytes, FetchGbPerS(plan_));
      die.host_began_us = std::max(arrival_us, die.now.us + repack_us / 3);
      die.now.us = std::max(die.now.us + repack_us, arrival_us + repack_us / 3);
    } else {
      const DieInfo host = HostRates(machine_, plan_);
      double done_us = die.host_began_us;
      for (const Op& part : {Op(layer.up), Op(layer.down)}) {
        const KernelWork work = PlainWork(part, step_);
        done_us += host.launch_us + std::max(ReadUs(work.weight_bytes, host.read_gb_per_s),
                                             work.flops / host.prefill_tflops / 1e6);
      }
      die.now.us = std::max(die.now.us, done_us) + hand_off_us(std::get<ReceiveOp>(op).message);
    }
  }

  bool AllReduce(int index, const AllReduceOp& sum) {
    const int size = plan_.arrangement.group_size;
    const int first = index / size * size;
    Moment last;
    for (int die = first; die < first + size; ++die) {
      if (std::get_if<AllReduceOp>(dies_[die].op()) == nullptr) return false;
      last.WaitFor(dies_[die].now);
    }
    // Each die sends its part to each of the others.
    const size_t floats = static_cast<size_t>(sum.width) * step_.rows;
    Moment done = AfterExchange(index, last, floats * (size - 1));
    const int ranks = machine_.RankOf(first + size - 1) - machine_.RankOf(first) + 1;
    const Crossing crossing =
        AllReduceCrossing(machine_.network, static_cast<double>(sizeof(float) * floats), ranks);
    done.us += crossing.transfer_us + crossing.latency_us;
    for (int die = first; die < first + size; ++die) {
      dies_[die].now = done;
      ++dies_[die].next;
    }
    return true;
  }

  Moment AfterExchange(int index, const Moment& start, size_t floats) const {
    const DieInfo& die = machine_.dies[index];
    const Comm comm = FirstComm(plan_);
    const Figure barrier_us = BarrierUs(machine_, comm);
    size_t bytes = floats * sizeof(float);
    if (barrier_us.measured) bytes -= std::min(bytes, MeasuredLink::kBarrierBytes);
    const double transfer_us = ReadUs(static_cast<double>(bytes), ExchangeGbPerS(machine_, die, comm).value);
    return {start.us + barrier_us.value + transfer_us, start.barriers + 1};
  }

  double ComputeUs(int index, const Op& op) const {
    const DieInfo& die = machine_.dies[index];
    const double weight_gb_per_s = WeightGbPerS(index, WeightAddress(op));
    const double instructions_per_us = die.instructions_per_us() * machine_.schedulers / Machine().schedulers;
    double us = 0;
    for (const KernelWork& work : KernelsOf(machine_, index, op, step_)) {
      const double read_us =
          ReadUs(work.weight_bytes, weight_gb_per_s) + ReadUs(work.other_bytes, die.read_gb_per_s);
      const double issue_us = instructions_per_us > 0 ? work.instructions / instructions_per_us : 0;
      us += die.launch_us + std::max({read_us, issue_us, work.flops / die.prefill_tflops / 1e6});
    }
    return us;
  }

  double WeightGbPerS(int index, uintptr_t address) const {
    const DieInfo& die = machine_.dies[index];
    const int owner = OwnerOf(address);
    if (owner < 0) return die.read_gb_per_s;  // It has none, or fetched ones in the die's work space.
    const size_t offset = address & ((uintptr_t{1} << kDieAddressBits) - 1);
    // It is the last of a die's weights that stay on the host.
    if (offset >= plan_.dies[owner].weight_bytes - plan_.dies[owner].paged_bytes) return kBusGbPerS;
    return owner == index ? die.read_gb_per_s : RemoteGbPerS(machine_, die).value;
  }

  const Machine& machine_;
  const Plan& plan_;
  const StepShape step_;
  std::vector<Die> dies_;
  std::map<std::pair<int, int>, std::deque<Arrival>> in_flight_;  // By sender and receiver.
  std::vector<double> link_free_us_;                              // By rank.
};

double PrefillTokensPerS(const Machine& machine, const Plan& plan, const std::vector<Program>& programs,
                         int depth) {
  const int tokens = std::min(kPredictedPromptTokens, plan.config.context);
  const int rows = std::min(tokens, plan.capacity.chunk);
  const Timeline chunk(machine, plan, programs, {rows, /*single_rows=*/false, depth + tokens / 2.0});
  const double later_chunks = static_cast<double>(tokens - rows) / rows;
  return tokens * 1e6 / (chunk.End().us + later_chunks * chunk.SlowestStageUs());
}

}  // namespace

void Predict(const ModelSpec& spec, const Machine& machine, Plan& plan) {
  const std::vector<Program> programs = MarkedPrograms(spec, machine, plan);
  plan.bytes_per_token = 0;
  plan.remote_bytes_per_token = 0;
  plan.handoffs_per_token = 0;
  plan.host_bytes_per_token = 0;
  plan.kernels_per_token = 0;
  plan.instructions_per_token = 0;
  for (int die = 0; die < static_cast<int>(programs.size()); ++die) {
    for (const HostLayer& layer : programs[die].host.layers)
      plan.host_bytes_per_token += WeightBytes(layer.up) + WeightBytes(layer.down);
    for (const Op& op : programs[die].decode) {
      if (IsExchange(op)) continue;
      plan.bytes_per_token += WeightBytes(op);
      if (const uintptr_t address = WeightAddress(op); address != 0 && OwnerOf(address) != die) {
        plan.remote_bytes_per_token += WeightBytes(op);
        ++plan.handoffs_per_token;
      }
      for (const KernelWork& work : KernelsOf(machine, die, op, {})) {
        ++plan.kernels_per_token;
        plan.instructions_per_token += work.instructions;
      }
    }
  }
  const Moment token = Timeline(machine, plan, programs, StepShape()).End();
  plan.barriers_per_token = token.barriers;
  plan.predicted_ms = token.us / 1e3;
  plan.predicted_prefill_tokens_per_s = PrefillTokensPerS(machine, plan, programs, 0);
}

Speed PredictAtDepth(const ModelSpec& spec, const Machine& machine, const Plan& plan, int depth) {
  const std::vector<Program> programs = MarkedPrograms(spec, machine, plan);
  return {Timeline(machine, plan, programs, {1, /*single_rows=*/true, depth + 1.0}).End().us / 1e3,
          PrefillTokensPerS(machine, plan, programs, depth)};
}

VerifyCost PredictVerify(const ModelSpec& spec, const Machine& machine, const Plan& plan, int depth,
                         int tokens) {
  std::vector<Program> programs = MarkedPrograms(spec, machine, plan);
  std::vector<Program> drafts(programs.size());
  std::vector<Program> rollbacks(programs.size());
  double copy_us = 0;  // Of a recurrent state, which is read and written.
  for (size_t die = 0; die < programs.size(); ++die) {
    Program& program = programs[die];
    if (program.mtp) {
      drafts[die].decode = program.mtp->draft;
      drafts[die].decode.emplace_back(program.mtp->after_draft);
    }
    rollbacks[die].decode = rollbacks[die].layers = program.rollback;
    if (program.head.target_count > 0)
      program.layers.insert(program.layers.end(), {program.head, program.candidates});
    copy_us = std::max(
        copy_us, ReadUs(2.0 * static_cast<double>(program.state_bytes), machine.dies[die].read_gb_per_s));
  }
  const auto step_us = [&](const std::vector<Program>& dies, int rows) {
    return Timeline(machine, plan, dies, {rows, /*single_rows=*/rows == 1, depth + (rows + 1) / 2.0})
        .End()
        .us;
  };
  const double plain_us = step_us(programs, 1);
  for (Program& program : programs) {
    if (!program.mtp) continue;
    program.layers.emplace_back(program.mtp->after_model);
    program.layers.insert(program.layers.end(), program.mtp->follow.begin(), program.mtp->follow.end());
  }
  const double verify_us = step_us(programs, tokens) + copy_us + (tokens - 1) * step_us(drafts, 1);
  std::vector<double> rollback_us;  // By the drafts that were right.
  for (int rows = 1; rows < tokens; ++rows) rollback_us.push_back(copy_us + step_us(rollbacks, rows));
  for (int percent = 0; percent <= 100; ++percent) {
    const double chance = percent / 100.0;
    double round_us = verify_us;
    double round_tokens = 1;
    double reached = 1;
    for (const double us : rollback_us) {
      round_us += reached * (1 - chance) * us;
      round_tokens += reached *= chance;
    }
    if (round_us <= round_tokens * plain_us) return {verify_us / 1e3, chance};
  }
  return {verify_us / 1e3, std::nullopt};
}

int FetchRows(const ModelSpec& spec, const Machine& machine, int group_size, int host_layers, int threads) {
  const DieInfo& die = machine.dies[0];
  // Up to 64 rows, a sequence's logits under exact math must not depend on the others.
  constexpr int kLeastRows = 65;
  if (die.kind == DieKind::kCpu) return kLeastRows;  // Its threads are the host's.
  // All this is of one layer's experts, or of one row in them.
  const auto has_experts = [](const Layer& layer) { return MoeOf(layer) != nullptr; };
  const Moe& moe = *MoeOf(*std::find_if(spec.layers.begin(), spec.layers.end(), has_experts));
  double bytes = 0;
  double weights = 0;
  double flops = 0;
  for (const WeightId id : {moe.experts.gate, moe.experts.up, moe.experts.down}) {
    const Tensor& tensor = spec.weights[id].tensor;
    bytes += static_cast<double>(tensor.bytes());
    weights += static_cast<double>(tensor.count * tensor.rows * tensor.cols);
    flops += 2.0 * moe.used * static_cast<double>(tensor.rows * tensor.cols);
  }
  double model_flops = 0;
  for (const Weight& weight : spec.weights) {
    if (!weight.is_matrix || &weight == &spec.weights[spec.head]) continue;
    const Tensor& tensor = weight.tensor;
    model_flops += 2.0 * (tensor.count > 1 ? moe.used : 1) * static_cast<double>(tensor.rows * tensor.cols);
  }
  const auto us = [&](double work, const DieInfo& on) { return work / group_size / on.prefill_tflops / 1e6; };
  const double saved_us = us(flops, HostRates(machine, threads, group_size)) - us(flops, die);
  if (saved_us <= 0) return kFetchingChunk;
  // The weights cross while the dies work on the layers before.
  const double hidden_us = us(model_flops / host_layers, die);
  const double repack_us = RepackUs(die, weights / group_size, bytes / group_size);
  const double rows =
      std::max(repack_us / saved_us, (ReadUs(bytes, kBusGbPerS) + repack_us) / (saved_us + hidden_us));
  return static_cast<int>(std::clamp<double>(rows, kLeastRows, kFetchingChunk));
}

std::vector<std::string> Assumptions(const Machine& machine, const Plan& plan) {
  std::vector<std::string> lines;
  for (size_t index = 0; index < plan.dies.size(); ++index) {
    const DieInfo& die = machine.dies[index];
    std::string line =
        absl::StrFormat("a die reads %.4g GB/s, takes %.3g us per kernel, and does %.3g TFLOP/s in prefill",
                        die.read_gb_per_s, die.launch_us, die.prefill_tflops);
    if (die.multiprocessors > 0) {
      absl::StrAppendFormat(&line, "; its %d multiprocessors each issue %d instructions a clock at %.0f MHz",
                            die.multiprocessors, machine.schedulers, die.gigahertz * 1e3);
    }
    if (std::find(lines.begin(), lines.end(), line) == lines.end()) lines.push_back(std::move(line));
  }
  if (plan.instructions_per_token > 0) {
    lines.push_back(
        absl::StrFormat("a kernel takes the longer of its reads and its instructions; over all dies, a token "
                        "has %d kernels and %.0f million instructions",
                        plan.kernels_per_token, plan.instructions_per_token / 1e6));
  }
  const DieInfo& die = machine.dies[0];
  if (!plan.comms.empty()) {
    const Comm comm = FirstComm(plan);
    const Figure barrier = BarrierUs(machine, comm);
    const Figure rate = ExchangeGbPerS(machine, die, comm);
    lines.push_back(absl::StrFormat("an exchange by %s %s takes %.3g us%s, and moves %.4g GB/s%s",
                                    Option("comm"), std::string(ToString(comm)), barrier.value,
                                    barrier.note(), rate.value, rate.note()));
  }
  if (machine.ranks() > 1) {
    lines.push_back(absl::StrFormat("the network has %.4g Gbit/s and takes %.4g us one way, besides that",
                                    machine.network.gbit_per_s, machine.network.latency_us));
  }
  if (plan.arrangement.streaming) {
    const Figure rate = RemoteGbPerS(machine, die);
    lines.push_back(
        absl::StrFormat("a die reads the other's weights at %.4g GB/s%s", rate.value, rate.note()));
  }
  if (std::any_of(plan.dies.begin(), plan.dies.end(),
                  [](const DiePlan& one) { return one.paged_bytes > 0; })) {
    lines.push_back(absl::StrFormat("paged weights are read from the host at %.4g GB/s", kBusGbPerS));
  }
  if (!plan.arrangement.host_layers.empty()) {
    const DieInfo host = HostRates(machine, plan);
    lines.push_back(
        absl::StrFormat("the host has %d MiB free; %d of its threads compute a die's experts, at %.4g GB/s "
                        "and %.3g TFLOP/s, and a hand-off takes %.3g us each way",
                        machine.hosts[0].free_bytes >> 20, plan.capacity.host_threads, host.read_gb_per_s,
                        host.prefill_tflops, kHostHandOffUs));
    if (plan.capacity.fetches(plan.capacity.step_rows())) {
      lines.push_back(
          absl::StrFormat("from %d tokens in a step, a die fetches its experts instead, at %.4g GB/s",
                          plan.capacity.fetch_rows, FetchGbPerS(plan)));
    } else {
      lines.push_back(
          absl::StrFormat("the host computes them for prompts too, since a step has under %d tokens",
                          plan.capacity.fetch_rows));
    }
  }
  return lines;
}

double RemoteGbPerS(const DieInfo& die) {
  return die.kind == DieKind::kCuda ? std::min(kBusGbPerS, die.read_gb_per_s) : die.read_gb_per_s;
}

Streaming StreamingFor(double local_gb_per_s, double remote_gb_per_s, DieKind kind, Comm comm) {
  return Balance(local_gb_per_s, remote_gb_per_s, BarrierUs(kind, comm));
}

Streaming PredictedStreaming(const Machine& machine, Comm comm) {
  return Balance(machine.dies[0].read_gb_per_s, RemoteGbPerS(machine, machine.dies[1]).value,
                 BarrierUs(machine, comm).value);
}

}  // namespace tandem
