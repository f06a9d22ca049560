// Which of the fake's dies an engine takes, and how it links them.
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "comm/link_child.h"
#include "comm/nccl_output.h"
#include "tests/cuda/engine_on_fake.h"

namespace tandem {
namespace {

using fake::Hardware;
using fake::Link;
using testing::AllOf;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

TEST_F(TwoDevicesTest, AutoTakesTheK80AndLeavesTheDisplayCardAlone) {
  for (const bool has_code : {false, true}) {
    Hardware hardware;
    hardware.display_has_code = has_code;
    ASSERT_OK(Run("dies=auto scheme=tp", hardware));
    EXPECT_EQ(ToString(info_.config.dies), "cuda:1,2");
    EXPECT_EQ(info_.config.comm, Comm::kPeer);
    EXPECT_THAT(log_.str(), HasSubstr(has_code ? "cuda:0, GeForce GT 710" : "cuda:0, NVIDIA T400"));
  }
}

TEST_F(TwoDevicesTest, AutoLeavesNoContextOnABoardThatIsNotNeeded) {
  ASSERT_OK(Run("dies=auto scheme=tp", {Link::kBothWays, /*boards=*/2}));
  EXPECT_EQ(ToString(info_.config.dies), "cuda:1,2");
  EXPECT_FALSE(machine_->HasContext(3) || machine_->HasContext(4));
}

TEST_F(TwoDevicesTest, AutoOpensTheSecondDieOnlyIfThatIsFaster) {
  for (const std::string flags : {"dies=auto", "dies=auto memory=managed"}) {
    ASSERT_OK(Run(flags, {}, TinyModel("llama").Build()));
    EXPECT_EQ(ToString(info_.config.dies), "cuda:1") << flags;
    EXPECT_EQ(info_.config.scheme, Scheme::kSingle) << flags;
    EXPECT_FALSE(machine_->HasContext(2)) << flags;
    ASSERT_OK(Run(flags, {}, RealShapes(/*layers=*/4, DType::kQ3_K)));
    EXPECT_EQ(ToString(info_.config.dies), "cuda:1,2") << flags;
    EXPECT_EQ(info_.config.comm, Comm::kPeer) << flags;
  }
}

TEST_F(TwoDevicesTest, AutoGivesTheSecondDieBackIfItsLinkIsTooSlow) {
  // The smallest head for which a good link would repay a second die.
  TinyModel model("llama");
  model.layers = 1;
  do {
    model.vocabulary += 256;
    ASSERT_LT(model.vocabulary, 20000);
    ASSERT_OK(Run("dies=auto", {Link::kNone}, model.Build()));
  } while (!machine_->HasContext(2));
  EXPECT_EQ(ToString(info_.config.dies), "cuda:1");
  EXPECT_EQ(info_.config.comm, Comm::kNone);
}

TEST_F(TwoDevicesTest, WithoutPeerAccessBothWaysAutoTakesTheHostPath) {
  for (const Link link : {Link::kOneWay, Link::kNone}) {
    const auto reason =
        HasSubstr(link == Link::kOneWay ? "(cuda:2) has no peer access to Tesla K80 (cuda:1)"
                                        : "(cuda:1) has no peer access to Tesla K80 (cuda:2)");
    ASSERT_OK(Run("", {link}));
    EXPECT_EQ(info_.config.comm, Comm::kHost);
    EXPECT_THAT(log_.str(), AllOf(HasSubstr("auto: --comm host"), reason));
    EXPECT_THAT(ErrorOf(Run("scheme=stream", {link})), AllOf(HasSubstr("--scheme stream"), reason));
    EXPECT_THAT(ErrorOf(Run("comm=peer", {link})), AllOf(HasSubstr("--comm peer"), reason));
    EXPECT_OK(Run("comm=copy", {link}));
    ASSERT_OK(Run("comm=nccl", {link}));
    EXPECT_THAT(info_.route, HasSubstr("SHM"));
  }
}

TEST_F(TwoDevicesTest, ALyingLinkIsFoundAndAvoided) {
  const auto reason = AllOf(HasSubstr("IOMMU"), HasSubstr("ACS"));
  ASSERT_OK(Run("", {Link::kLying}));
  EXPECT_EQ(info_.config.comm, Comm::kHost);
  EXPECT_THAT(log_.str(), AllOf(HasSubstr("auto: --comm host"), reason));
  EXPECT_GT(machine_->LostCopies(), 0);
  EXPECT_EQ(late_lost_copies_, 0);
  EXPECT_THAT(ErrorOf(Run("scheme=stream", {Link::kLying})), reason);
  EXPECT_THAT(ErrorOf(Run("comm=peer", {Link::kLying})), reason);
  EXPECT_OK(Run("comm=copy", {Link::kLying}));
  EXPECT_EQ(late_lost_copies_, 0);
}

TEST_F(TwoDevicesTest, UnderATranslatingIommuPeerAccessIsNotEvenTriedUnlessAskedFor) {
  pci_devices_ = testing::TempDir() + "tandem-pci-" + std::to_string(getpid());
  const std::string group = pci_devices_ + "/fa4e:06:00.0/iommu_group";  // The second die's.
  std::filesystem::create_directories(group);
  std::ofstream(group + "/type") << "DMA-FQ\n";
  for (const char* flags : {"", "dies=cuda:3,4,1,2 scheme=layer layer-split=1,1,1,1"}) {
    ASSERT_OK(Run(flags, {Link::kBothWays, /*boards=*/2}));
    EXPECT_EQ(info_.config.comm, Comm::kHost);
    EXPECT_THAT(log_.str(), AllOf(HasSubstr("auto: --comm host (an IOMMU"), HasSubstr("iommu=pt")));
  }
  ASSERT_OK(Run("comm=nccl"));
  EXPECT_THAT(info_.route, HasSubstr("SHM"));
  EXPECT_EQ(machine_->Calls("cudaDeviceEnablePeerAccess"), 0);
  scheme_is_asked_for_ = false;
  EXPECT_THAT(ErrorOf(Run("scheme=stream")), AllOf(HasSubstr("needs peer access"), HasSubstr("iommu=pt")));
  scheme_is_asked_for_ = true;
  for (const char* flags : {"comm=peer", "scheme=stream"}) {
    ASSERT_OK(Run(flags));
    EXPECT_THAT(log_.str(), HasSubstr("peer access is used as asked, but an IOMMU"));
  }

  Hardware bridged;
  bridged.nvlink = true;
  ASSERT_OK(Run("", bridged));
  EXPECT_EQ(info_.config.comm, Comm::kPeer);
  std::ofstream(group + "/type") << "identity\n";
  ASSERT_OK(Run(""));
  EXPECT_EQ(info_.config.comm, Comm::kPeer);
  std::filesystem::remove_all(pci_devices_);
}

TEST_F(TwoDevicesTest, ALinkThatHangsOrFailsInTheChildIsLeftAlone) {
  const std::pair<const char*, const char*> children[] = {
      {"exec sleep 600", "it hung"},
      {"kill -KILL $$", "it crashed"},
      {"echo 'error: stuck'; exit 1", "error: stuck"},
      {"echo \"link: failed: lost on $0\"; exec sleep 600", "(lost on 1,2,2,1)"}};
  for (const auto& [script, reason] : children) {
    SetLinkTestCommand({"sh", "-c", script}, absl::Seconds(2));
    ASSERT_OK(Run("")) << script;
    EXPECT_EQ(info_.config.comm, Comm::kHost);
    EXPECT_THAT(log_.str(), HasSubstr(reason));
    EXPECT_EQ(machine_->Calls("cudaDeviceEnablePeerAccess"), 0);
    EXPECT_THAT(ErrorOf(Run("comm=peer")), HasSubstr("--comm peer needs peer access"));
  }
  for (const char* answer : {LinkTestAnswer::kPassed, LinkTestAnswer::kNotTried}) {
    SetLinkTestCommand({"sh", "-c", absl::StrCat("printf '", answer, "'")});
    ASSERT_OK(Run(""));
    EXPECT_EQ(info_.config.comm, Comm::kPeer);
  }
}

TEST_F(TwoDevicesTest, TheChildTellsASoundLinkFromALyingOne) {
  Hooks hooks;
  hooks.kernels_run = false;
  machine_.emplace();
  EXPECT_EQ(AnswerLinkTest("1,2,2,1", hooks), LinkTestAnswer::kPassed);
  EXPECT_EQ(AnswerLinkTest("1,9", hooks), LinkTestAnswer::kNotTried);
  EXPECT_THAT(machine_->Shutdown(), IsEmpty());
  machine_.emplace(Hardware{Link::kLying});
  EXPECT_THAT(AnswerLinkTest("1,2,2,1", hooks),
              AllOf(testing::StartsWith(LinkTestAnswer::kFailed), HasSubstr("did not arrive intact")));
}

TEST_F(TwoDevicesTest, WithADisplayOnADieTheStreamsMeetBeforeEachPrefillExchange) {
  Hardware hardware;
  hardware.die_has_display = true;
  for (const char* flags : {"scheme=layer comm=peer", "scheme=tp comm=host", "scheme=layer comm=nccl"}) {
    ASSERT_OK(Run(flags, hardware));
    EXPECT_TRUE(info_.dies[0].die.has_watchdog);
    EXPECT_GT(machine_->Calls("cudaStreamWaitEvent"), 0) << flags;
  }
  ASSERT_OK(Run("scheme=layer comm=peer"));
  EXPECT_EQ(machine_->Calls("cudaStreamWaitEvent"), 0);
}

TEST_F(TwoDevicesTest, AnNcclThatNeedsMemoryPoolsIsRefusedByNameOnAK80) {
  sabotage_.nccl_version = 22304;
  const std::string flags = "comm=nccl nccl-lib=libnccl.so.2.23";
  EXPECT_THAT(ErrorOf(Run(flags)),
              AllOf(HasSubstr("NCCL 2.23.4 needs CUDA's memory pools"), HasSubstr("2.22")));
  EXPECT_EQ(machine_->Calls("ncclCommInitAll"), 0);
  EXPECT_OK(Run(flags, {Link::kBothWays, /*boards=*/1, /*paging=*/true}));
}

TEST_F(TwoDevicesTest, NcclIsKeptOffALyingLinkAndItsRouteIsReported) {
  ASSERT_OK(Run("comm=nccl"));
  EXPECT_THAT(info_.route, AllOf(HasSubstr("P2P"), Not(HasSubstr("SHM"))));
  EXPECT_EQ(std::getenv("NCCL_P2P_DISABLE"), nullptr);

  ASSERT_OK(Run("comm=nccl", {Link::kLying}));
  EXPECT_THAT(info_.route, AllOf(HasSubstr("SHM"), Not(HasSubstr("P2P"))));
  EXPECT_STREQ(std::getenv("NCCL_P2P_DISABLE"), "1");
  EXPECT_THAT(log_.str(), HasSubstr(info_.route));
}

TEST_F(TwoDevicesTest, NcclThatCannotBeCapturedGoesBetweenFragments) {
  for (const std::string flags :
       {"scheme=tp comm=nccl", "scheme=tp comm=nccl-sendrecv", "scheme=layer comm=nccl"}) {
    sabotage_ = {};
    ASSERT_OK(Run(flags));
    EXPECT_EQ(info_.config.graphs, Graphs::kWhole);
    sabotage_.nccl_refuses_capture = true;
    ASSERT_OK(Run(flags));
    EXPECT_EQ(info_.config.graphs, Graphs::kFragments);
    EXPECT_THAT(log_.str(), HasSubstr("auto: --graphs fragments (NCCL failed in a graph"));
    EXPECT_THAT(ErrorOf(Run(flags + " graphs=whole")), HasSubstr("use --graphs fragments"));
  }
}

TEST_F(TwoDevicesTest, FragmentsArePlannedForOrLeftOutWhereTheyDoNotFit) {
  const std::string flags = "scheme=tp draft=off chunk=128";
  const auto most_bytes = [&](const std::string& more) {
    EXPECT_OK(Run(flags + more));
    return std::max(info_.dies[0].total_bytes, info_.dies[1].total_bytes);
  };
  EXPECT_GT(most_bytes(" comm=copy"), most_bytes(" comm=copy graphs=off"));
  const size_t whole = most_bytes(" comm=nccl");
  const size_t fragments = most_bytes(" comm=nccl graphs=fragments");

  sabotage_.nccl_refuses_capture = true;
  const auto cap = [](size_t bytes) {
    return absl::StrCat(" comm=nccl die-memory=", (bytes >> 20) + 1, "MiB");
  };
  ASSERT_OK(Run(flags + cap(fragments)));
  EXPECT_EQ(info_.config.graphs, Graphs::kFragments);
  EXPECT_EQ(std::max(info_.dies[0].total_bytes, info_.dies[1].total_bytes), fragments);
  ASSERT_OK(Run(flags + cap(whole)));
  EXPECT_EQ(info_.config.graphs, Graphs::kOff);
  EXPECT_THAT(log_.str(), HasSubstr("fragments do not fit"));
}

TEST_F(TwoDevicesTest, NcclLibNamesTheLibrary) {
  EXPECT_OK(Run("comm=nccl nccl-lib=libnccl.so.2.22"));
  EXPECT_THAT(ErrorOf(Run("comm=nccl nccl-lib=libm.so.6")),
              AllOf(HasSubstr("libm.so.6"), HasSubstr("--nccl-lib")));
  EXPECT_THAT(ErrorOf(Run("nccl-lib=/No/Such.so")), HasSubstr("/No/Such.so is not a file"));
}

TEST_F(TwoDevicesTest, StandardOutputIsLeftAloneUnlessTheProgramAsks) {
  sabotage_.nccl_version = 21403;
  testing::internal::CaptureStdout();
  const absl::Status status = Live("comm=nccl nccl-lib=libnccl.so.2.14");
  EXPECT_THAT(testing::internal::GetCapturedStdout(), HasSubstr("NCCL version"));
  EXPECT_OK(status);
}

TEST_F(TwoDevicesTest, AnOldNcclWritesNothingAmongTheResults) {
  DivertOutputWhileNcclStarts(true);
  sabotage_.nccl_version = 21403;
  testing::internal::CaptureStdout();
  std::fputs("before, ", stdout);
  const absl::Status status = Live("comm=nccl nccl-lib=libnccl.so.2.14");
  std::fputs("after", stdout);
  EXPECT_EQ(testing::internal::GetCapturedStdout(), "before, after");
  ASSERT_OK(status);
  EXPECT_THAT(info_.route, HasSubstr("NCCL 2.14.3"));
}

}  // namespace
}  // namespace tandem
