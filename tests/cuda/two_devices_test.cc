// The engine and the CUDA backend's host code keep the driver's rules, on the fake's K80 dies.
#include <dlfcn.h>

#include <algorithm>
#include <fstream>
#include <map>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "models/formats/hf_shapes.h"
#include "runtime/plan/lower.h"
#include "runtime/plan/profiles.h"
#include "tests/cuda/engine_on_fake.h"
#include "tools/convert/synth.h"

namespace tandem {
namespace {

using fake::Link;
using testing::AllOf;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

constexpr const char* kComms[] = {"peer", "nccl", "nccl-sendrecv", "copy", "host"};

struct Combination {
  std::string scheme, comm, graphs;
};

std::ostream& operator<<(std::ostream& out, const Combination& one) {
  return out << absl::StrReplaceAll(absl::StrCat(one.scheme, "_", one.comm, "_", one.graphs), {{"-", "_"}});
}

std::vector<Combination> Combinations() {
  std::vector<Combination> all;
  for (const char* graphs : {"whole", "fragments", "off"}) {
    all.push_back({"single", "auto", graphs});
    for (const char* scheme : {"tp", "stream", "layer"}) {
      for (const char* comm : kComms) all.push_back({scheme, comm, graphs});
    }
  }
  return all;
}

class CombinationTest : public TwoDevicesTest, public testing::WithParamInterface<Combination> {};

TEST_P(CombinationTest, KeepsEveryRuleFromStartToShutdown) {
  const auto& [scheme, comm, graphs] = GetParam();
  const absl::Status status = Run(absl::StrCat("scheme=", scheme, " comm=", comm, " graphs=", graphs));
  if (comm == "copy" && graphs == "whole") {
    EXPECT_THAT(ErrorOf(status), HasSubstr("--comm copy cannot go with --graphs whole"));
    return;
  }
  ASSERT_OK(status);
  EXPECT_EQ(late_allocations_, 0);
  EXPECT_GT(machine_->Launches(1), 0);
  EXPECT_EQ(machine_->Launches(2) > 0, scheme != "single");
  EXPECT_GT(machine_->Calls("cublasSgemm_v2"), 0);
  EXPECT_EQ(machine_->Calls("cudaGraphLaunch") > 0, graphs != "off");
  EXPECT_EQ(machine_->Calls("ncclAllReduce") > 0, comm == "nccl" && scheme == "tp");
  EXPECT_EQ(machine_->Calls("ncclSend") > 0, comm == "nccl-sendrecv" || (comm == "nccl" && scheme != "tp"));
  if (comm != "peer") {  // Its mailboxes are peer pointers under any scheme.
    EXPECT_EQ(machine_->PeerLaunches(2, "matvec") > 0, scheme == "stream");
  }
}

INSTANTIATE_TEST_SUITE_P(All, CombinationTest, testing::ValuesIn(Combinations()),
                         testing::PrintToStringParamName());

TEST_F(TwoDevicesTest, DraftsKeepEveryRule) {
  for (const char* flags : {"scheme=single", "scheme=tp comm=peer", "scheme=tp comm=nccl",
                            "scheme=layer comm=copy", "scheme=stream stream-share=0.3 comm=host"}) {
    ASSERT_OK(Run(absl::StrCat(flags, " draft=off")));
    const int plain_launches = token_launches_;
    ASSERT_OK(Run(absl::StrCat(flags, " draft=lookup")));
    EXPECT_EQ(late_allocations_, 0);
    EXPECT_EQ(token_launches_, plain_launches) << flags;
    ASSERT_OK(Run(flags));
    EXPECT_THAT(log_.str(), HasSubstr("auto: --draft mtp ("));
    EXPECT_EQ(late_allocations_, 0);
  }
  EXPECT_OK(Run("scheme=tp draft=mtp", {},
                WithZeros(SynthesizeModel(/*layers=*/4, DType::kQ3_K, /*pure=*/false, /*mtp=*/true))));
}

TEST_F(TwoDevicesTest, ExpertsInHostMemoryKeepEveryRule) {
  for (const char* flags :
       {"scheme=single", "scheme=tp comm=peer", "scheme=tp comm=nccl", "scheme=tp comm=copy",
        "scheme=layer comm=host graphs=off", "scheme=stream stream-share=0.3"}) {
    ASSERT_OK(Run(absl::StrCat(flags, " host-experts=2 threads=2")));
    EXPECT_EQ(late_allocations_, 0);
    EXPECT_GT(machine_->Calls("cudaHostRegister"), 0) << flags;
    EXPECT_EQ(machine_->Calls("cudaHostUnregister"), machine_->Calls("cudaHostRegister"));
  }
  recording_ = Recording::kFine;
  EXPECT_OK(Run("scheme=tp host-experts=1 threads=1", {}, RealShapes(/*layers=*/2, DType::kQ4_K)));
}

TEST_F(TwoDevicesTest, TwoBoardsKeepEveryRule) {
  for (const char* layout : {"dies=cuda:1,2,3,4 tp-size=2", "dies=cuda:1,2,3,4 tp-size=4",
                             "dies=cuda:1,2,3 scheme=tp", "dies=cuda:4,1,3 scheme=layer"}) {
    for (const char* comm : kComms) {
      EXPECT_OK(Run(absl::StrCat(layout, " comm=", comm), {Link::kBothWays, /*boards=*/2})) << layout << comm;
      EXPECT_GT(machine_->Launches(3), 0);
    }
  }
}

TEST_F(TwoDevicesTest, StreamingFromBothDiesKeepsEveryRule) {
  ASSERT_OK(Run("scheme=stream layer-split=1,1 stream-share=0.25 comm=host kv=q8_0"));
  EXPECT_GT(machine_->PeerLaunches(1, "matvec"), 0);
  EXPECT_GT(machine_->PeerLaunches(2, "matvec"), 0);
}

TEST_F(TwoDevicesTest, LaunchesAtThe35BsShapesFitKepler) {
  const Checkpoint model = RealShapes(/*layers=*/4, DType::kQ3_K);  // One of each kind of layer.
  for (const char* flags : {"scheme=tp kv=q8_0", "scheme=stream stream-share=0.1"}) {
    EXPECT_OK(Run(absl::StrCat("ctx=32768 ", flags), {}, model)) << flags;
  }
}

// Few layers of Qwen3-Next 80B, Mixtral 8x7B, Muse Glimmer 30B and Devstral Small 2.
TEST_F(TwoDevicesTest, LaunchesAtOtherFamiliesShapesFitKepler) {
  for (
      const char* config : {
          R"("model_type": "qwen3_next", "num_hidden_layers": 2, "full_attention_interval": 2, "hidden_size": 2048,
              "num_attention_heads": 16, "num_key_value_heads": 2, "linear_num_key_heads": 16,
              "linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
              "linear_conv_kernel_dim": 4, "num_experts": 512, "num_experts_per_tok": 10,
              "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512)",
          R"("model_type": "mixtral", "num_hidden_layers": 1, "hidden_size": 4096, "num_attention_heads": 32,
              "num_key_value_heads": 8, "intermediate_size": 14336, "num_experts": 8, "num_experts_per_tok": 2)",
          R"("model_type": "muse_glimmer", "num_hidden_layers": 2)",
          R"("model_type": "ministral3", "num_hidden_layers": 1, "hidden_size": 5120, "rope_parameters": {},
              "num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 32768)"}) {
    const std::string text =
        absl::StrCat(R"({"vocab_size": 32000, "max_position_embeddings": 8192, )", config, "}");
    ASSERT_OK_AND_ASSIGN(const JsonView root, JsonView::Parse(text, "config.json"));
    ASSERT_OK_AND_ASSIGN(Checkpoint shapes, ShapesOfHfConfig(root, "config.json", /*any_type=*/true));
    ASSERT_OK_AND_ASSIGN(Checkpoint model, SynthesizeLike(std::move(shapes), {DType::kQ2_K}));
    model = WithZeros(std::move(model));
    for (const char* flags : {"scheme=tp", "scheme=single"}) EXPECT_OK(Run(flags, {}, model)) << config;
  }
}

TEST_F(TwoDevicesTest, TheCostModelCountsTheLaunchesThatAreMade) {
  const Checkpoint model = RealShapes(/*layers=*/4, DType::kQ3_K);
  ASSERT_OK(Run("scheme=tp comm=peer", {}, model));
  const ModelSpec spec = DescribeModel(model).value();
  const Machine k80 = K80Machine({1, 2});
  const Plan plan = MakePlan(spec, info_.config, k80).value();
  ASSERT_EQ(plan.kernels_per_token, 2 * token_launches_);

  // For tools/checks/issued.py, which follows these launches through the machine code.
  std::ofstream list(Environment("TANDEM_TEST_LAUNCHES"));
  const std::vector<fake::Launch> launches = machine_->LastLaunches(1, token_launches_);
  auto launch = launches.begin();
  const Program program = Lower(spec, Placement(spec, plan.arrangement), plan.capacity, *k80.footprint)[0];
  for (const Op& op : program.decode) {
    for (const KernelWork& work : k80.footprint->Kernels(op, {}, k80.dies[0])) {
      ASSERT_NE(launch, launches.end());
      list << absl::StrFormat("%s %d %d %d %.0f %s\n", launch->name, launch->blocks, launch->threads,
                              launch->shared_bytes, work.instructions,
                              absl::BytesToHexString(launch->parameters));
      ++launch;
    }
  }
  EXPECT_EQ(launch, launches.end());
}

TEST_F(TwoDevicesTest, TheK80ProfileAllowsTheDriverWhatARunDoes) {
  ASSERT_OK(Run("scheme=tp comm=peer"));
  const DieInfo assumed = K80Machine({1}).dies[0];
  EXPECT_EQ(info_.dies[0].die.multiprocessors, assumed.multiprocessors);
  EXPECT_EQ(info_.dies[0].die.overhead_bytes, assumed.overhead_bytes);
}

TEST_F(TwoDevicesTest, AHookChoosesTheLaunchShape) {
  for (const auto& [choice, threads] : {std::pair{1, 512}, {4, 256}}) {
    launch_choice_ = choice;
    ASSERT_OK(Run("scheme=tp comm=peer"));
    int products = 0;
    for (const fake::Launch& launch : machine_->LastLaunches(1, token_launches_)) {
      if (!absl::StrContains(launch.name, "matvec6Kernel")) continue;
      ++products;
      EXPECT_EQ(launch.threads, threads);
    }
    EXPECT_GT(products, 0);
  }
}

// A first launch loads the kernel, which can wait for ever for another die's that is waiting for this one.
TEST_F(TwoDevicesTest, EveryDecodeKernelFirstRunsBeforeAnyDieWaits) {
  ASSERT_OK(Run("scheme=layer draft=off"));
  for (const int device : {1, 2}) {
    bool in_prefill = false;  // Of the first long step, which no warm-up has.
    int matvecs = 0;
    for (const std::string& name : machine_->FirstLaunches(device)) {
      in_prefill |= absl::StrContains(name, "6ChooseE");
      for (const char* kernel : {"matvec", "Decode", "Attend", "Join", "FindMaxima", "Gather"})
        EXPECT_FALSE(in_prefill && absl::StrContains(name, kernel)) << name;
      matvecs += absl::StrContains(name, "matvec") ? 1 : 0;
    }
    EXPECT_TRUE(in_prefill);
    EXPECT_EQ(matvecs, 3);
  }
}

// Each has kernels of its own, with their own registers and shared memory.
TEST_F(TwoDevicesTest, EveryWeightTypeHeadSizeAndCacheFitsKepler) {
  TinyModel recipe("qwen35moe");
  recipe.experts = recipe.experts_used;
  recipe.expert_ffn = recipe.shared_ffn = 256;
  int index = 0;
  for (const DTypeInfo& info : kDTypes) {
    recipe.types = {info.type};
    recipe.head_dim = 32 << (index++ % 4);
    recipe.state_dim = std::min(recipe.head_dim, 128);
    const Checkpoint model = recipe.Build();
    for (const char* kv : {"f16", "f32", "q8_0"}) {
      EXPECT_OK(Run(absl::StrCat("scheme=single kv=", kv), {}, model)) << info.name;
    }
  }
}

TEST_F(TwoDevicesTest, RecordingKeepsEveryRule) {
  recording_ = Recording::kOn;
  for (const char* flags : {"scheme=tp comm=host", "scheme=stream comm=copy", "scheme=layer comm=nccl"}) {
    ASSERT_OK(Run(absl::StrCat(flags, " die-memory=1GiB"))) << flags;
    EXPECT_EQ(late_allocations_, 0);
    EXPECT_NE(info_.dies[0].pci_address, info_.dies[1].pci_address);
  }
}

TEST_F(TwoDevicesTest, AStalledDieThatNoneWaitsForIsNamed) {
  last_token_stalls_ = true;
  for (const Recording recording : {Recording::kOff, Recording::kOn}) {
    recording_ = recording;
    EXPECT_THAT(ErrorOf(Live("scheme=single graphs=off timeout=1")),
                AllOf(HasSubstr("(cuda:1)"), HasSubstr("--timeout"), HasSubstr("did not get past layer")));
  }
}

TEST_F(TwoDevicesTest, ADriverThatHangsEndsTheProcessWithStatusOne) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const std::string flags = "scheme=tp comm=peer graphs=off";
  ASSERT_OK(Run(flags));
  sabotage_.hung_launch = machine_->Calls("cudaLaunchKernel") + machine_->Calls("cudaLaunchKernelExC") - 10;
  driver_patience_ = absl::Seconds(2);
  EXPECT_EXIT(Live(flags + " timeout=2").IgnoreError(), testing::ExitedWithCode(1),
              "error: .*Tesla K80 .cuda:[12].");
}

TEST_F(TwoDevicesTest, ADriverThatHangsAtTheStartOrTheEndDoesSoToo) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  driver_patience_ = absl::Seconds(1);
  for (const auto& [function, who] : {std::pair{"cudaGetDeviceCount", "opening the dies"},
                                      std::pair{"cudaDeviceEnablePeerAccess", "opening the dies"},
                                      std::pair{"cudaDeviceDisablePeerAccess", "closing the dies"},
                                      std::pair{"cublasDestroy_v2", "closing the dies"}}) {
    sabotage_.hung_function = function;
    EXPECT_EXIT(Live("scheme=tp comm=peer").IgnoreError(), testing::ExitedWithCode(1),
                absl::StrCat("error: ", who, ": the driver does not answer"))
        << function;
  }
}

TEST_F(TwoDevicesTest, ManagedMemoryOnAK80GetsNoAdvice) {
  for (const char* scheme : {"tp", "stream"}) {
    ASSERT_OK(Run(absl::StrCat("memory=managed scheme=", scheme)));
    EXPECT_GT(machine_->Calls("cudaMallocManaged"), 0);
    EXPECT_EQ(machine_->Calls("cudaMemAdvise") + machine_->Calls("cudaMemPrefetchAsync"), 0);
  }
}

TEST_F(TwoDevicesTest, ManagedMemoryOnAK80CannotExceedTheDie) {
  const absl::Status status = Run("memory=managed scheme=single", {}, RealShapes(kSynthLayers, DType::kQ3_K));
  EXPECT_EQ(status.code(), absl::StatusCode::kResourceExhausted);
  EXPECT_THAT(ErrorOf(status), HasSubstr("cannot page"));
  EXPECT_EQ(machine_->Calls("cudaMallocManaged"), 0);
}

TEST_F(TwoDevicesTest, APagingCardAdvisesAndPrefetchesBeforeWeightsAreRead) {
  ASSERT_OK(Run("memory=managed scheme=tp", {Link::kBothWays, /*boards=*/1, /*paging=*/true}));
  EXPECT_TRUE(info_.migration_ms.has_value());
  const std::vector<std::vector<std::string>> histories = machine_->ManagedHistories();
  ASSERT_EQ(histories.size(), 2);
  for (const std::vector<std::string>& history : histories) {
    std::vector<std::string> steps;
    for (const std::string& step : history) {
      const bool loads = step.find("Repack") != std::string::npos || step.rfind("cudaMemcpy", 0) == 0 ||
                         step.rfind("cudaMemset", 0) == 0;
      if (!loads && (steps.empty() || steps.back() != step)) steps.push_back(step);
    }
    ASSERT_GT(steps.size(), 2);
    EXPECT_EQ(steps[0], "cudaMemAdvise");
    EXPECT_EQ(steps[1], "cudaMemPrefetchAsync");
  }
}

// A die without a link shows what the backend takes whatever the model, which the plan counts as overhead.
TEST_F(TwoDevicesTest, AllocatedBytesAgreeWithThePlan) {
  ASSERT_OK(Run("scheme=single"));
  const auto planned = [](const DieUsage& die) {
    return die.weight_bytes + die.cache_bytes + die.work_bytes;
  };
  const size_t fixed_bytes = allocated_[1] - planned(info_.dies[0]);
  EXPECT_LE(fixed_bytes, info_.dies[0].die.overhead_bytes);
  for (const char* scheme : {"tp", "stream", "layer"}) {
    for (const std::string comm : kComms) {
      SCOPED_TRACE(absl::StrCat(scheme, " ", comm));
      ASSERT_OK(Run(absl::StrCat("scheme=", scheme, " comm=", comm)));
      for (const int device : {1, 2}) {
        const DieUsage& die = info_.dies[device - 1];
        EXPECT_LE(machine_->PeakBytes(device), die.total_bytes);
        // The fake NCCL takes none of the memory that the plan allows it.
        const size_t allowance = comm.rfind("nccl", 0) == 0 ? size_t{256} << 20 : 0;
        constexpr double kFlagsAndPaddingBytes = 16 << 10;
        EXPECT_NEAR(allocated_[device] - fixed_bytes + allowance, planned(die), kFlagsAndPaddingBytes);
      }
    }
  }
}

constexpr const char* kFragileLives[] = {"scheme=tp comm=peer", "scheme=tp comm=host",
                                         "scheme=stream comm=copy", "scheme=stream comm=nccl",
                                         "scheme=tp comm=nccl-sendrecv"};

TEST_F(TwoDevicesTest, AnyAllocationMayFailWithoutBreakingARule) {
  for (const char* flags : kFragileLives) {
    sabotage_ = {};
    ASSERT_OK(Run(flags));
    for (int nth = machine_->Allocations(); nth > 0; --nth) {
      SCOPED_TRACE(absl::StrCat("allocation ", nth));
      sabotage_.failed_allocation = nth;
      EXPECT_THAT(ErrorOf(Run(flags)), HasSubstr("out of memory")) << flags;
    }
  }
}

// The other die is left with unfinished work that refers to the failed one's memory.
TEST_F(TwoDevicesTest, ADieMayFailWithoutBreakingARule) {
  for (std::string flags : kFragileLives) {
    flags += " graphs=off";
    if (flags.find("stream") != std::string::npos) flags += " stream-share=0.25";  // Nothing is timed.
    sabotage_ = {};
    ASSERT_OK(Run(flags));
    const int launches = machine_->Calls("cudaLaunchKernel") + machine_->Calls("cudaLaunchKernelExC");
    for (int nth = launches; nth > 0; nth -= launches / 8) {
      SCOPED_TRACE(absl::StrCat("launch ", nth));
      sabotage_.failed_launch = nth;
      EXPECT_THAT(ErrorOf(Run(flags)), HasSubstr("a kernel's launch")) << flags;
    }
  }
}

std::string Describe(const void* site) {
  Dl_info where = {};
  dladdr(site, &where);
  const ptrdiff_t offset = static_cast<const char*>(site) - 1 - static_cast<const char*>(where.dli_fbase);
  return absl::StrCat("addr2line -Cfe ", where.dli_fname, " 0x", absl::Hex(offset));
}

// The die's destructor selects its device for the cuBLAS handle, but so do the members that go before it.
bool IsKnownToBeRedundant(const void* site) {
  Dl_info where = {};
  dladdr(site, &where);
  return where.dli_sname != nullptr && absl::StartsWith(where.dli_sname, "_ZN6tandem4cuda3DieD");
}

TEST_F(TwoDevicesTest, RemovingAnyOneCudaSetDeviceIsCaught) {
  std::vector<std::string> lives = {"dies=auto scheme=tp", "scheme=stream memory=managed"};
  for (const char* comm : kComms) lives.push_back(absl::StrCat("scheme=tp comm=", comm));
  std::map<const void*, std::vector<std::string>> lives_by_site;
  for (const std::string& flags : lives) {
    ASSERT_OK(Run(flags));
    for (const void* site : machine_->DeviceSwitches()) lives_by_site[site].push_back(flags);
  }
  ASSERT_THAT(lives_by_site, Not(IsEmpty()));
  for (const auto& [site, its_lives] : lives_by_site) {
    if (IsKnownToBeRedundant(site)) continue;
    sabotage_.ignored_switch = site;
    const bool caught = std::any_of(its_lives.begin(), its_lives.end(), [&](const std::string& flags) {
      return !Live(flags + " timeout=2").ok() || !violations_.empty() || machine_->HasContext(0);
    });
    EXPECT_TRUE(caught) << "nothing needs the cudaSetDevice at: " << Describe(site);
  }
  RecordProperty("sites", static_cast<int>(lives_by_site.size()));
}

}  // namespace
}  // namespace tandem
