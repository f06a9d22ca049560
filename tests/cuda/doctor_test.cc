// The doctor on the fake's cards, which run no kernels.
#include "tools/measure/doctor/doctor.h"

#include <map>

#include "tests/cuda/fake/machine.h"
#include "tests/runtime/flags.h"

namespace tandem::doctor {
namespace {

using testing::HasSubstr;

class FakeDoctorTest : public testing::Test {
 protected:
  // Stops the checks after `last`.
  void Run(const fake::Hardware& hardware, const std::string& flags, const std::string& last = "") {
    fake::Machine machine(hardware);
    Hooks hooks;
    hooks.kernels_run = false;
    const auto keep = [&](const Finding& finding) {
      found_[finding.check] = finding;
      return finding.check == last ? absl::CancelledError("") : absl::OkStatus();
    };
    const Facts facts = {{}, ReadToolkit(), ListGpus()};
    EXPECT_EQ(Examine(facts, *OpenSensors("/none"), ConfigOf(flags), keep, hooks).ok(), last.empty());
    peer_accesses_ = machine.Calls("cudaDeviceEnablePeerAccess");
    EXPECT_THAT(machine.Shutdown(), testing::IsEmpty());
    EXPECT_FALSE(machine.HasContext(0));
  }

  std::string Said(const std::string& check) {
    const Finding& finding = found_.at(check);
    return ToString(finding.verdict) + (": " + finding.detail + " => " + finding.remedy);
  }

  void SetUp() override {
    if (!fake::HasMachineCode()) GTEST_SKIP() << "this build holds only PTX";
  }

  std::map<std::string, Finding> found_;
  int peer_accesses_ = 0;
};

// The fake's P100s have code in this program, and its K80s have none.
constexpr fake::Hardware WithCode(fake::Link link) { return {link, /*boards=*/1, /*paging=*/true}; }

TEST_F(FakeDoctorTest, ABuildWithoutCodeForTheK80NamesTheCommand) {
  Run({}, "", "GPUs");
  for (const char* check : {"code cuda:1", "code cuda:2"}) {
    EXPECT_THAT(Said(check), HasSubstr("failed: this build has no code for the Tesla K80 (sm_37) => run "
                                       "tools/start.sh --k80"));
  }
  EXPECT_THAT(Said("GPUs"), HasSubstr("not checked"));
}

TEST_F(FakeDoctorTest, DiesThatComputeNothingFailEveryKernelAndTransport) {
  Run(WithCode(fake::Link::kBothWays), "");
  for (const char* check :
       {"driver", "toolkit", "code cuda:1", "cuBLAS", "NCCL", "memory cuda:2", "link cuda:1,2"})
    EXPECT_THAT(Said(check), testing::StartsWith("ok")) << check;
  EXPECT_THAT(Said("code cuda:0"), testing::StartsWith("warning"));
  for (const char* check :
       {"weights Q3_K", "attention f16, heads of 64", "delta rule", "candidates", "long prompts"}) {
    EXPECT_THAT(Said(check), HasSubstr("failed: cuda:1, --math exact: wrong results"));
    EXPECT_THAT(Said(check), HasSubstr("; cuda:2, --math exact: wrong results"));
  }
  for (const char* check : {"transport peer, graphs", "transport host", "transport copy, graphs",
                            "remote weights", "transport nccl", "transport nccl-sendrecv, graphs"}) {
    EXPECT_THAT(Said(check), testing::ContainsRegex("failed: under [a-z]+: wrong logits")) << check;
  }
}

TEST_F(FakeDoctorTest, ALinkThatLosesDataFails) {
  Run(WithCode(fake::Link::kLying), "dies=cuda:1,2", "link cuda:1,2");
  EXPECT_THAT(Said("link cuda:1,2"),
              testing::ContainsRegex("failed: .*did not arrive.* => boot with iommu=pt"));
  EXPECT_GT(peer_accesses_, 0);
}

TEST_F(FakeDoctorTest, CommHostReachesItsTransportWithoutTouchingTheLink) {
  Run(WithCode(fake::Link::kLying), "dies=cuda:1,2 comm=host");
  EXPECT_EQ(peer_accesses_, 0);
  for (const char* check : {"link", "transport peer", "remote weights", "transport nccl"})
    EXPECT_THAT(Said(check), HasSubstr("not checked: --comm host")) << check;
  EXPECT_THAT(Said("weights Q3_K"), HasSubstr("wrong results"));
  EXPECT_THAT(Said("transport host"), HasSubstr("wrong logits"));
}

}  // namespace
}  // namespace tandem::doctor
