#include "runtime/plan/memory.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "kernels/base/arithmetic.h"
#include "runtime/plan/cost.h"
#include "runtime/plan/fragments.h"
#include "runtime/plan/host_placement.h"
#include "runtime/plan/lower.h"
#include "runtime/plan/stages.h"

namespace tandem {
namespace {

constexpr int kSmallestChunk = 128;

// To read pinned memory, a GPU keeps an entry of 8 bytes for each page of 4 KiB.
constexpr size_t kPinnedBytesPerTableByte = 512;

// A context or a KV pool that nobody asked for leaves one part in this many of a die unused, since the
// driver's and NCCL's needs are only allowances.
constexpr size_t kUnusedDivisor = 64;

// Dies whose room differs by less are cut evenly, so that results do not change with a few free pages.
constexpr double kEqualRoom = 1.02;
constexpr int kUnevenTrials = 4;

// What is left of each die for weights and caches, whichever layers it gets. Above 0.
std::vector<double> RoomOf(const std::vector<DiePlan>& dies) {
  size_t work = 0;
  for (const DiePlan& die : dies) work = std::max(work, die.work_bytes);
  std::vector<double> room;
  room.reserve(dies.size());
  for (const DiePlan& die : dies) {
    const size_t fixed = work + die.link_bytes + die.overhead_bytes;
    room.push_back(static_cast<double>(std::max(die.capacity_bytes, fixed + 1) - fixed));
  }
  return room;
}

// Moves weight from the dies that came out fuller than their group to the others. Shares alone miss, since
// cuts fall on block edges and every die of a group holds the routers and norms.
void Rebalance(const MemoryPlan& plan, const std::vector<double>& room, std::vector<double>& weights) {
  const size_t group_size = plan.arrangement.group_size;
  const auto held = [&](size_t die) {
    return static_cast<double>(plan.dies[die].weight_bytes + plan.dies[die].cache_bytes);
  };
  for (size_t first = 0; first < room.size(); first += group_size) {
    double group_held = 0;
    double group_room = 0;
    for (size_t die = first; die < first + group_size; ++die) {
      group_held += held(die);
      group_room += room[die];
    }
    for (size_t die = first; die < first + group_size; ++die) {
      if (held(die) > 0) weights[die] *= group_held / group_room * room[die] / held(die);
    }
  }
}

// The earlier plan wins a tie.
void KeepBetter(MemoryPlan& best, MemoryPlan other) {
  if (std::pair(!other.fits(), other.excess_bytes()) < std::pair(!best.fits(), best.excess_bytes())) {
    best = std::move(other);
  }
}

}  // namespace

bool MemoryPlan::fits() const {
  return std::all_of(dies.begin(), dies.end(),
                     [](const DiePlan& die) { return die.total_bytes <= die.capacity_bytes; });
}

size_t MemoryPlan::excess_bytes() const {
  size_t excess = 0;
  for (const DiePlan& die : dies) {
    excess += die.paged_bytes + std::max(die.total_bytes, die.capacity_bytes) - die.capacity_bytes;
  }
  return excess;
}

Plan PlanOf(MemoryPlan memory, const RunConfig& config, const Machine& machine,
            const std::vector<Comm>& comms) {
  Plan plan;
  plan.comms = comms;
  plan.arrangement = std::move(memory.arrangement);
  plan.capacity = memory.capacity;
  plan.links = std::move(memory.links);
  plan.dies = std::move(memory.dies);
  if (plan.arrangement.streaming) {
    plan.arrangement.streaming =
        config.stream_share ? Streaming{*config.stream_share, 0} : PredictedStreaming(machine, comms[0]);
  }

  plan.config = config;
  if (config.scheme == Scheme::kTp) plan.config.tp_size = plan.arrangement.group_size;
  if (config.layer_split.empty()) {
    plan.config.layer_split.assign(plan.arrangement.stage_layers.begin(),
                                   plan.arrangement.stage_layers.end());
  }
  plan.config.context = plan.capacity.context;
  plan.config.sequences = plan.capacity.sequences;
  plan.config.chunk = plan.capacity.chunk;
  if (config.cache_tokens == 0) plan.config.cache_tokens = (plan.capacity.pages - 1) * kPageTokens;
  plan.config.kv = plan.capacity.cache_type;
  return plan;
}

MemoryPlan MemoryPlanner::ForContext(int context) const {
  for (int chunk = FirstChunk();; chunk /= 2) {
    MemoryPlan plan = Arrange(CapacityFor(context, chunk));
    if (plan.fits() || chunk <= SmallestChunk()) return plan;
  }
}

int MemoryPlanner::LargestContext(int too_large) const {
  const auto fits = [&](int context) { return Arrange(CapacityFor(context, SmallestChunk())).fits(); };
  if (too_large <= 1 || !fits(1)) return 0;
  int largest = 1;
  while (too_large - largest > 1) {
    const int middle = (largest + too_large) / 2;
    (fits(middle) ? largest : too_large) = middle;
  }
  return largest;
}

MemoryPlan MemoryPlanner::Lengthened(MemoryPlan plan, int longest, int step) const {
  int steps = plan.capacity.context / step;
  int too_many = CeilDiv(longest, step) + 1;
  for (int trial = too_many - 1; plan.capacity.context < longest && trial > steps;
       trial = (steps + too_many) / 2) {
    Capacity capacity = plan.capacity;
    capacity.context = std::min(trial * step, longest);
    capacity.pages = LeastPages(capacity);
    capacity.ring = RingFor(capacity);
    MemoryPlan longer = Count(plan.arrangement, capacity);
    if (SparePages(longer) >= 0) {
      plan = std::move(longer);
      steps = trial;
    } else {
      too_many = trial;
    }
  }
  return plan;
}

// The host's memory is not ours alone, so CPU dies take half of what is spare.
MemoryPlan MemoryPlanner::WithLargerPool(const MemoryPlan& plan, int contexts) const {
  Capacity capacity = plan.capacity;
  const int64_t spare = SparePages(plan) / (machine_.dies[0].kind == DieKind::kCpu ? 2 : 1);
  const int64_t most =
      std::min<int64_t>(int64_t{contexts} * capacity.table_pitch(), RunConfig::kMaxCacheTokens / kPageTokens);
  capacity.pages += static_cast<int>(std::max<int64_t>(0, std::min(spare, most + 1 - capacity.pages)));
  if (const Ring ring = RingFor(capacity); ring.pages > capacity.ring.pages) {  // The pool has outgrown them.
    capacity = plan.capacity;
    capacity.ring = ring;
    return WithLargerPool(Count(plan.arrangement, capacity), contexts);
  }
  return Count(plan.arrangement, capacity);
}

// Whichever transport passes its trial. If NCCL is the first, also if it fails in a graph.
int64_t MemoryPlanner::SparePages(const MemoryPlan& plan) const {
  const bool may_cut = config_.graphs == Graphs::kAuto && !comms_.empty() &&
                       (comms_[0] == Comm::kNccl || comms_[0] == Comm::kNcclSendRecv);
  size_t pages = std::numeric_limits<int>::max();
  for (size_t index = 0; index < plan.dies.size(); ++index) {
    const DiePlan& die = plan.dies[index];
    size_t link_bytes = 0;
    for (const Comm comm : comms_) {
      link_bytes = std::max(link_bytes,
                            LinkBytes(comm, machine_.dies[index].kind, plan.links, static_cast<int>(index)));
    }
    const size_t unused = std::max(die.capacity_bytes / kUnusedDivisor, may_cut ? die.fragment_bytes : 0);
    const size_t needed = die.total_bytes + die.paged_bytes - die.link_bytes + link_bytes + unused;
    if (needed > die.capacity_bytes) return -1;
    if (die.page_bytes > 0) pages = std::min(pages, (die.capacity_bytes - needed) / die.page_bytes);
  }
  return static_cast<int64_t>(pages);
}

// One more page lets a prompt that fills the pool start from a copy of another.
int MemoryPlanner::LeastPages(const Capacity& capacity) const {
  if (!config_.cache_tokens) return capacity.sequences * capacity.table_pitch() + 1;
  return std::max(CeilDiv(*config_.cache_tokens, kPageTokens), capacity.table_pitch()) + 1;
}

// None if the windowed layers take no more in the pool, as with a short context or very many sequences.
Ring MemoryPlanner::RingFor(const Capacity& capacity) const {
  int window = 0;
  for (const Layer& layer : spec_.layers) {
    if (const auto* attention = std::get_if<Attention>(&layer.mixer))
      window = std::max(window, attention->window);
  }
  const Ring ring = Ring::For(window, capacity.step_rows());
  const bool saves =
      ring.pages < capacity.table_pitch() && int64_t{capacity.sequences} * ring.pages < capacity.pages;
  return window > 0 && saves ? ring : Ring();
}

Capacity MemoryPlanner::CapacityFor(int context, int chunk) const {
  Capacity capacity;
  capacity.cache_type = config_.kv.value_or(config_.math == Math::kExact ? DType::kF32 : DType::kF16);
  capacity.context = context;
  capacity.sequences = std::max(config_.sequences, 1);  // On auto, the planner starts from one.
  capacity.chunk = std::min(chunk, context);
  capacity.drafts = config_.drafts();
  capacity.mtp = config_.draft == Draft::kMtp;
  capacity.pages = LeastPages(capacity);
  capacity.ring = RingFor(capacity);
  if (config_.host_experts > 0) {
    capacity.host_threads = LeastHostThreads(config_, machine_);
    capacity.fetch_rows =
        FetchRows(spec_, machine_, GroupSize(config_), *config_.host_experts, capacity.host_threads);
  }
  return capacity;
}

int MemoryPlanner::FirstChunk() const {
  const DieInfo& die = machine_.dies[0];
  if (config_.chunk > 0) return config_.chunk;
  const bool fetches = config_.host_experts > 0 && die.kind != DieKind::kCpu;
  return fetches ? std::max(2 * die.prefill_rows, kFetchingChunk) : die.prefill_rows;
}

Arrangement MemoryPlanner::Unstaged() const {
  Arrangement arrangement;
  arrangement.group_size = GroupSize(config_);
  arrangement.host_layers = SpreadHostLayers(spec_, config_.host_experts.value_or(0));
  return arrangement;
}

int MemoryPlanner::SmallestChunk() const {
  int chunk = FirstChunk();
  while (config_.chunk == 0 && chunk > kSmallestChunk) chunk /= 2;
  return chunk;
}

MemoryPlan MemoryPlanner::Arrange(const Capacity& capacity) const {
  if (!config_.layer_split.empty())
    return ArrangeStages(static_cast<int>(config_.layer_split.size()), capacity);
  if (config_.scheme == Scheme::kSingle) return ArrangeStages(1, capacity);
  if (config_.scheme != Scheme::kStream)
    return ArrangeStages(DieCount(config_.dies) / GroupSize(config_), capacity);
  MemoryPlan best = ArrangeStages(1, capacity);
  if (best.excess_bytes() > 0) KeepBetter(best, ArrangeStages(2, capacity));
  return best;
}

MemoryPlan MemoryPlanner::ArrangeStages(int stages, const Capacity& capacity) const {
  const int layers = static_cast<int>(spec_.layers.size());
  const int group_size = GroupSize(config_);
  const bool by_room = config_.layer_split.empty() && stages > 1;
  Arrangement arrangement = Unstaged();
  arrangement.stage_layers = SplitByShares(
      layers, config_.layer_split.empty() ? std::vector<double>(stages, 1) : config_.layer_split);
  // Until a share has been measured, every product may be handed off.
  if (config_.scheme == Scheme::kStream) arrangement.streaming = {config_.stream_share.value_or(0.5), 0};
  MemoryPlan best = Count(arrangement, capacity);

  const std::vector<double> room = RoomOf(best.dies);
  std::vector<double> even_room;   // Of each stage, while its smallest die sets the share of all.
  std::vector<double> whole_room;  // Once each die takes what it can.
  bool unequal = false;
  for (int stage = 0; stage < stages; ++stage) {
    const auto first = room.begin() + static_cast<ptrdiff_t>(stage) * group_size;
    const auto [least, most] = std::minmax_element(first, first + group_size);
    even_room.push_back(*least * group_size);
    whole_room.push_back(std::accumulate(first, first + group_size, 0.0));
    unequal |= *most > *least * kEqualRoom;
  }
  const std::vector<double> layer_bytes = by_room ? LayerBytes(capacity) : std::vector<double>();
  if (by_room) {
    arrangement.stage_layers = SplitByRoom(layer_bytes, even_room);
    MemoryPlan balanced = Count(arrangement, capacity);
    KeepBetter(balanced, std::move(best));
    best = std::move(balanced);
  }
  if (by_room && best.excess_bytes() > 0) {
    // `room` leaves space for the logits on every die, though only the last stage has them.
    std::vector<double> own_room(stages, std::numeric_limits<double>::infinity());
    for (int die = 0; die < stages * group_size; ++die) {
      double& stage_room = own_room[die / group_size];
      stage_room = std::min(stage_room, RoomOf({best.dies[die]})[0] * group_size);
    }
    arrangement.stage_layers = SplitByRoom(layer_bytes, own_room);
    KeepBetter(best, Count(arrangement, capacity));
  }
  // A group is as slow as its fullest die, so cuts are uneven only where even ones do not fit.
  if (!unequal || best.excess_bytes() == 0) return best;

  if (by_room) arrangement.stage_layers = SplitByRoom(layer_bytes, whole_room);
  arrangement.die_weights = room;
  for (int trial = 0; trial < kUnevenTrials && best.excess_bytes() > 0; ++trial) {
    MemoryPlan uneven = Count(arrangement, capacity);
    Rebalance(uneven, room, arrangement.die_weights);
    KeepBetter(best, std::move(uneven));
  }
  return best;
}

MemoryPlan MemoryPlanner::Count(const Arrangement& arrangement, const Capacity& capacity) const {
  const Placement placement(spec_, arrangement);
  const std::vector<Program> programs = Lower(spec_, placement, capacity, *machine_.footprint);
  MemoryPlan plan = {arrangement, capacity, LinksOf(spec_, placement, capacity, programs), {}};
  for (int index = 0; index < placement.dies(); ++index) {
    const DieInfo& info = machine_.dies[index];
    const Regions<size_t>& bytes = programs[index].bytes;
    DiePlan& die = plan.dies.emplace_back();
    die.weight_bytes = bytes.weights;
    die.host_bytes = bytes.experts;
    die.cache_bytes = bytes.pages + bytes.states;
    die.page_bytes = programs[index].page_bytes;
    die.work_bytes = bytes.work + (info.kind == DieKind::kCpu ? bytes.host : 0);
    // It can outweigh the layers, and lies in the memory that CPU dies share.
    if (info.kind == DieKind::kCpu) die.work_bytes += spec_.layer_embedding.bytes() / placement.dies();
    die.link_bytes = comms_.empty() ? 0 : LinkBytes(comms_[0], info.kind, plan.links, index);
    die.overhead_bytes = info.overhead_bytes;
    if (info.kind != DieKind::kCpu) {
      const Program& program = programs[index];
      if (!program.host.fetching.empty()) die.overhead_bytes += die.host_bytes / kPinnedBytesPerTableByte;
      const bool copies = config_.graphs == Graphs::kAuto && !comms_.empty() && comms_[0] == Comm::kCopy;
      const size_t graph_bytes = FragmentBytes(program, copies ? Graphs::kFragments : config_.graphs);
      die.overhead_bytes += graph_bytes;
      die.fragment_bytes = std::max(FragmentBytes(program, Graphs::kFragments), graph_bytes) - graph_bytes;
    }
    die.capacity_bytes =
        config_.die_memory > 0 ? std::min(config_.die_memory, info.free_bytes) : info.free_bytes;
    const size_t needed =
        die.weight_bytes + die.cache_bytes + die.work_bytes + die.link_bytes + die.overhead_bytes;
    if (config_.memory == MemoryKind::kManaged && info.can_page && needed > die.capacity_bytes) {
      die.paged_bytes = std::min(die.weight_bytes, needed - die.capacity_bytes);
    }
    die.total_bytes = needed - die.paged_bytes;
  }
  return plan;
}

std::vector<double> MemoryPlanner::LayerBytes(const Capacity& capacity) const {
  // Lowering a pipeline with a stage for each layer, and one for the head, counts padding and copies too.
  Arrangement arrangement = Unstaged();
  arrangement.stage_layers.assign(spec_.layers.size(), 1);
  arrangement.stage_layers.push_back(0);
  const Placement placement(spec_, arrangement);
  const std::vector<Program> programs = Lower(spec_, placement, capacity, *machine_.footprint);
  std::vector<double> bytes(placement.stages());
  for (int die = 0; die < placement.dies(); ++die) {
    bytes[placement.StageOf(die)] += static_cast<double>(
        programs[die].bytes.weights + programs[die].bytes.pages + programs[die].bytes.states);
  }
  return bytes;
}

}  // namespace tandem
