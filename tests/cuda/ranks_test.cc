// Two ranks, each with one of the fake's K80 boards. They are threads, and mailboxes stand in for MPI.
#include <deque>
#include <future>
#include <mutex>
#include <tuple>

#include "comm/mpi/world.h"
#include "tests/cuda/engine_on_fake.h"

namespace tandem {
namespace {

struct Mailboxes {
  std::mutex mutex;
  std::map<std::tuple<int, int, int>, std::deque<Payload>> by_ends_and_tag;
};

class MailboxMpi final : public MpiCalls {
 public:
  MailboxMpi(Mailboxes& boxes, int rank, std::string host)
      : boxes_(boxes), rank_(rank), host_(std::move(host)) {}

  int Start(int& rank, int& size, std::string& host) override {
    std::tie(rank, size, host) = std::tuple(rank_, 2, host_);
    return 0;
  }
  int Send(const void* data, int bytes, int to, int tag, Request& /*request*/) override {
    const std::lock_guard lock(boxes_.mutex);
    const auto* first = static_cast<const uint8_t*>(data);
    boxes_.by_ends_and_tag[{rank_, to, tag}].emplace_back(first, first + bytes);
    return 0;
  }
  int Probe(int from, int tag, int& bytes) override {
    const std::lock_guard lock(boxes_.mutex);
    const std::deque<Payload>& box = boxes_.by_ends_and_tag[{from, rank_, tag}];
    bytes = box.empty() ? -1 : static_cast<int>(box.front().size());
    return 0;
  }
  int Receive(void* data, int bytes, int from, int tag, Request& /*request*/) override {
    const std::lock_guard lock(boxes_.mutex);
    std::deque<Payload>& box = boxes_.by_ends_and_tag[{from, rank_, tag}];
    std::copy_n(box.front().data(), bytes, static_cast<uint8_t*>(data));
    box.pop_front();
    return 0;
  }
  int Test(Request& /*request*/) override { return 0; }
  void Finalize() override {}
  void Abort(int /*exit_status*/) override {}
  std::string Describe(int /*error*/) override { return ""; }

 private:
  Mailboxes& boxes_;
  const int rank_;
  const std::string host_;
};

class RanksTest : public TwoDevicesTest {
 protected:
  // Rank 0's error, as the program would report it.
  absl::Status LiveAsRanks(const std::string& flags, fake::Hardware hardware = {}) {
    hardware.boards = 2;
    machine_.emplace(hardware, sabotage_);
    Mailboxes boxes;
    std::promise<void> reported;
    const auto live = [&](int rank) -> absl::Status {
      ASSIGN_OR_RETURN(const std::unique_ptr<World> world,
                       World::Join(std::make_unique<MailboxMpi>(boxes, rank, "box"), "1", boot_ids_[rank],
                                   absl::Minutes(1)));
      RunConfig config = ConfigOf(absl::StrCat("ctx=1024 dies=", dies_[rank], " ", flags));
      config.sequences = 2;
      config.recording = recording_;
      Hooks hooks;
      hooks.kernels_run = false;
      hooks.world = world.get();
      if (rank == 0) {
        const absl::StatusOr<std::unique_ptr<Engine>> engine = StartEngine(Tiny(), config, {}, hooks);
        return engine.ok() ? Use(**engine) : engine.status();
      }
      world->Fail(FollowEngine([] { return Tiny(); }, config, hooks));
      reported.get_future().wait();
      return absl::OkStatus();
    };
    std::future<absl::Status> follower = std::async(std::launch::async, live, 1);
    absl::Status status = std::async(std::launch::async, live, 0).get();
    reported.set_value();
    status.Update(follower.get());
    EXPECT_THAT(machine_->Shutdown(), testing::IsEmpty()) << flags;
    EXPECT_FALSE(machine_->HasContext(0)) << flags;
    return status;
  }

  std::string boot_ids_[2] = {"a", "b"};  // The machines are clones, with one name.
  std::string dies_[2] = {"cuda:1,2", "cuda:3,4"};
};

TEST_F(RanksTest, NcclJoinsTheDiesOfBothUnderEachScheme) {
  // The calls of ncclCommInitAll are for groups within a rank.
  for (const auto& [flags, ids, inits] : {std::tuple{"scheme=tp", 1, 2},
                                          {"scheme=layer graphs=fragments", 1, 0},
                                          {"tp-size=4", 1, 0},
                                          {"scheme=tp comm=nccl-sendrecv", 1, 0}}) {
    ASSERT_OK(LiveAsRanks(flags)) << flags;
    EXPECT_EQ(machine_->Calls("ncclGetUniqueId"), ids) << flags;
    EXPECT_EQ(machine_->Calls("ncclCommInitRank"), 4) << flags;
    EXPECT_EQ(machine_->Calls("ncclCommInitAll"), inits) << flags;
    EXPECT_GT(machine_->Launches(4), 0);
    EXPECT_EQ(late_allocations_, 0);
    EXPECT_THAT(info_.route, testing::HasSubstr("peer access (P2P) and sockets (NET)"));
    EXPECT_EQ(std::getenv("NCCL_SOCKET_IFNAME"), nullptr);
  }
}

TEST_F(RanksTest, AGroupMaySpanRanksOfUnequalSize) {
  dies_[0] = "cuda:1";
  dies_[1] = "cuda:2,3,4";
  recording_ = Recording::kOn;
  ASSERT_OK(LiveAsRanks("tp-size=2"));
  EXPECT_EQ(machine_->Calls("ncclGetUniqueId"), 2);
  EXPECT_EQ(machine_->Calls("ncclCommInitAll"), 1);
  EXPECT_THAT(info_.dies[3].die.name, testing::EndsWith(") on rank 1 (box)"));
}

TEST_F(RanksTest, OnOneMachineNcclKeepsToLoopbackAndHostMemory) {
  boot_ids_[1] = boot_ids_[0];
  ASSERT_OK(LiveAsRanks(""));
  EXPECT_STREQ(std::getenv("NCCL_SOCKET_IFNAME"), "lo");
  EXPECT_STREQ(std::getenv("NCCL_P2P_DISABLE"), "1");
}

TEST_F(RanksTest, ABoardKeepsItsPeerAccessThoughTheNextIsOutOfReach) {
  dies_[0] = "cuda:1,2,3";
  dies_[1] = "cuda:4";
  ASSERT_OK(LiveAsRanks("scheme=layer", {fake::Link::kOnBoards}));
  EXPECT_EQ(std::getenv("NCCL_P2P_DISABLE"), nullptr);
}

TEST_F(RanksTest, NeitherUsesALinkThatLosesData) { EXPECT_OK(LiveAsRanks("", {fake::Link::kLying})); }

TEST_F(RanksTest, BothGoOnWithoutWholeGraphsIfNcclCannotBeCaptured) {
  sabotage_.nccl_refuses_capture = true;
  ASSERT_OK(LiveAsRanks("scheme=tp"));
  EXPECT_EQ(info_.config.graphs, Graphs::kFragments);
}

TEST_F(RanksTest, DiesThatCannotWorkTogetherAreRefused) {
  const auto refusal = [&](const std::string& flags, const fake::Hardware& hardware = {}) {
    return std::string{LiveAsRanks(flags, hardware).message()};
  };
  using testing::HasSubstr;
  EXPECT_THAT(refusal("comm=peer"), HasSubstr("--comm peer cannot span ranks"));
  fake::Hardware with_display;
  with_display.die_has_display = true;
  EXPECT_THAT(refusal("", with_display), HasSubstr("(cuda:1) on rank 0 (box) drives a display"));
  dies_[1] = "cpu:1";
  EXPECT_THAT(refusal(""), HasSubstr("rank 1 (box) has cpu dies and rank 0 (box) has cuda dies"));
  dies_[1] = "cuda:2";
  boot_ids_[1] = boot_ids_[0];
  EXPECT_THAT(refusal(""), HasSubstr("ranks 0 and 1 both have the GPU at"));
}

}  // namespace
}  // namespace tandem
