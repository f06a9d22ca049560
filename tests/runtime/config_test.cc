// The engine's flags, the combinations that exist, and the dies that `--dies` then means.
#include "runtime/config.h"

#include <filesystem>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "runtime/plan/gpu_choice.h"
#include "runtime/startup/dies.h"
#include "tests/models/formats/scratch_folder.h"
#include "tests/runtime/flags.h"
#include "tests/support/status_matchers.h"
#include "tools/convert/tiny_model.h"

namespace tandem {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

TEST(ConfigTest, ParsesValuesInAnyCase) {
  const RunConfig config = ConfigOf(
      "scheme=Stream comm=NCCL-sendrecv kv=Q8_0 memory=Managed tp-size=4 layer-split=3,0,0.5 "
      "stream-share=.25");
  EXPECT_EQ(config.scheme, Scheme::kStream);
  EXPECT_EQ(config.comm, Comm::kNcclSendRecv);
  EXPECT_EQ(config.kv, DType::kQ8_0);
  EXPECT_EQ(config.memory, MemoryKind::kManaged);
  EXPECT_EQ(config.tp_size, 4);
  EXPECT_THAT(config.layer_split, ElementsAre(3, 0, 0.5));
  EXPECT_EQ(config.stream_share, 0.25);
  EXPECT_FALSE(ConfigOf("stream-share=1 stream-share=auto").stream_share);
  EXPECT_EQ(ConfigOf("die-memory=11441MiB").die_memory, size_t{11441} << 20);
  EXPECT_EQ(ConfigOf("die-memory=1.5gib").die_memory, size_t{3} << 29);
  EXPECT_EQ(ConfigOf("die-memory=12GB").die_memory, 12'000'000'000);
  EXPECT_EQ(ConfigOf("die-memory=77B").die_memory, 77);
}

TEST(ConfigTest, BadValuesAreRefusedAndChangeNothing) {
  const std::pair<const char*, std::vector<const char*>> bad[] = {
      {"scheme", {"", "pp", "none"}},
      {"comm", {"none", "sendrecv"}},
      {"memory", {"unified"}},
      {"tp-size", {"0", "17", "2.5"}},
      {"stream-share", {"", "-0.1", "1.01", "nan", "50%"}},
      {"layer-split",
       {"", "0,0", "1,", "1,-1", "1,nan", "1,inf", "1e308,1e308", "1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1"}},
      {"die-memory", {"", "8", "GiB", "0MiB", "-1GiB", "8XB", "nanGiB", "infGiB", "1e30GiB", "8,5GiB"}}};
  for (const auto& [name, values] : bad) {
    for (const char* value : values) {
      RunConfig config = ConfigOf("layer-split=2,1 die-memory=1KiB stream-share=0.5");
      EXPECT_THAT(ErrorOf(SetOption(config, name, value)),
                  HasSubstr(absl::StrCat("--", name, " cannot be '", value, "'; give ")));
      EXPECT_TRUE(config.layer_split.size() == 2 && config.die_memory == 1024 && config.stream_share == 0.5);
    }
  }
}

TEST(ConfigTest, AcceptsWhatExists) {
  for (const char* flags :
       {"", "dies=cpu:2 scheme=stream comm=host graphs=off", "dies=cpu:3 scheme=layer layer-split=1,0,2",
        "dies=cpu:16 tp-size=4 layer-split=1,1,1,1", "dies=cpu:3 scheme=tp", "dies=cpu:4 layer-split=3,1",
        "dies=cpu:4 layer-split=1,1,1,1", "dies=cpu:2 stream-share=0 layer-split=1,1", "layer-split=1,2,3",
        "chunk=1", "draft=mtp chunk=2", "draft-tokens=3 chunk=4",
        "dies=split:0 comm=copy graphs=fragments memory=managed", "dies=cuda:0 scheme=single comm=nccl"}) {
    EXPECT_OK(Validate(ConfigOf(flags))) << flags;
  }
}

TEST(ConfigTest, RefusesTheRestWithTheReason) {
  const std::pair<const char*, const char*> refusals[] = {
      {"dies=cpu:2 comm=nccl", "CPU dies have --comm peer and host"},
      {"dies=cpu:2 comm=nccl-sendrecv", "nccl-sendrecv needs GPUs"},
      {"dies=cpu:2 comm=copy", "copy needs GPUs"},
      {"dies=cpu:2 graphs=fragments", "CPU dies have --graphs off"},
      {"dies=cpu:2 memory=managed", "managed needs GPUs"},
      {"dies=cpu:3 threads=2", "each CPU die needs a thread"},
      {"dies=cuda:1,1", "twice"},
      {"comm=copy graphs=whole", "cannot go with --graphs whole"},
      {"dies=cpu:3 scheme=stream", "exactly two dies, not 3"},
      {"dies=cuda:0 stream-share=0.5", "exactly two dies, not 1"},
      {"dies=cuda:0 scheme=layer", "layer needs two dies or more"},
      {"dies=cpu:1 scheme=tp", "tp needs two dies or more"},
      {"dies=cpu:6 tp-size=4", "does not divide 6"},
      {"dies=cpu:2 tp-size=4", "does not divide 2"},
      {"draft=off draft-tokens=3", "--draft-tokens has no effect under --draft off"},
      {"draft=mtp chunk=1", "--draft mtp needs steps of 2 tokens, but --chunk is 1"},
      {"draft-tokens=4 chunk=4", "--draft-tokens 4 needs steps of 5 tokens, but --chunk is 4"},
      {"scheme=layer tp-size=2", "belongs to --scheme tp"},
      {"scheme=tp stream-share=0.5", "belongs to --scheme stream"},
      {"tp-size=2 stream-share=0.5", "leave one out"},
      {"dies=cpu:3 scheme=layer layer-split=3,1", "has 3, not 2"},
      {"dies=cpu:2 scheme=tp layer-split=3,1", "has 1, not 2"},
      {"dies=cpu:4 layer-split=1,1,1", "one share per stage"},
      {"scheme=stream layer-split=1,1,1", "one stage or two"},
      {"dies=cpu:1 layer-split=1,1", "single has one stage"}};
  for (const auto& [flags, reason] : refusals) {
    EXPECT_THAT(ErrorOf(Validate(ConfigOf(flags))), HasSubstr(reason)) << flags;
  }
}

class GpuChoiceTest : public ScratchFolderTest {
 protected:
  // Adds a GPU to a made-up sysfs, on port `port` of the switch `plx` under the host bridge `root`; or, if
  // `plx` is 0, right on a root port. The driver says nothing about its board.
  GpuInfo& Add(int root, int plx, int port, size_t bytes = size_t{12} << 30) {
    const int ordinal = static_cast<int>(gpus_.size());
    std::string path =
        absl::StrFormat("devices/pci0000:%02x/0000:%02x:%02x.0", root, root, plx > 0 ? plx : 16 + port);
    if (plx > 0) absl::StrAppendFormat(&path, "/0000:%02x:00.0/0000:%02x:%02x.0", plx, plx + 32, port);
    const std::string address = absl::StrFormat("0000:%02x:00.0", 0xA0 + ordinal);
    std::filesystem::create_directories(Path(path + "/" + address));
    std::filesystem::create_directory_symlink(path + "/" + address, Path(address));
    // CUDA spells addresses in capitals, and the kernel does not.
    gpus_.push_back({ordinal, "Tesla K80", 37, bytes, -1 - ordinal,
                     absl::StrFormat("0000:%02X:00.0", 0xA0 + ordinal), true});
    return gpus_.back();
  }

  std::vector<int> Order(const std::vector<int>& ordinals) const {
    std::vector<GpuInfo> listed;
    listed.reserve(ordinals.size());
    for (const int ordinal : ordinals) listed.push_back(gpus_[ordinal]);
    return OrderByTopology(listed, folder());
  }

  absl::StatusOr<GpuChoice> Choose(const char* flags) const {
    static const ModelSpec spec = [] {
      TinyModel model("llama");
      model.layers = 16, model.width = model.ffn = 32;
      return DescribeModel(model.Build()).value();
    }();
    return ChooseGpus(gpus_, spec, ConfigOf(flags), folder());
  }

  std::vector<GpuInfo> gpus_;
};

TEST_F(GpuChoiceTest, DiesOfOneSwitchAdjoinAndThenThoseOfOneHostBridge) {
  for (const int port : {8, 16}) {
    Add(0, 1, port);
    Add(0x80, 2, port);
    Add(0, 3, port);
  }
  EXPECT_THAT(Order({0, 1, 2, 3, 4, 5}), ElementsAre(0, 3, 2, 5, 1, 4));
  EXPECT_THAT(Order({4, 1, 5, 2}), ElementsAre(4, 1, 5, 2));
  EXPECT_THAT(Order({0, 1, 4, 2}), ElementsAre(1, 4, 0, 2));
}

TEST_F(GpuChoiceTest, WithoutSysfsTheDriversBoardsDecide) {
  for (const int board : {7, 9, 7, 9})
    gpus_.push_back({static_cast<int>(gpus_.size()), "Tesla K80", 37, 1, board, "0000:FF:00.0", true});
  EXPECT_THAT(Order({3, 2, 1, 0}), ElementsAre(3, 1, 2, 0));
}

TEST_F(GpuChoiceTest, RootPortsAreNoSwitch) {
  Add(0, 0, 1);
  Add(0, 0, 2);
  Add(0, 1, 8);
  Add(0, 1, 16);
  EXPECT_THAT(Order({0, 2, 1}), ElementsAre(0, 2, 1));
  EXPECT_THAT(Order({0, 2, 3}), ElementsAre(2, 3, 0));
}

TEST_F(GpuChoiceTest, AutoTakesOneBoardAndNamesTheRest) {
  Add(0, 0, 1, size_t{1} << 30).name = "Display";
  Add(0, 0, 2);
  Add(0, 1, 8);
  Add(0, 1, 16);
  GpuInfo& newer = Add(0, 0, 3, size_t{80} << 30);
  newer.name = "Newer", newer.has_code = false;
  ASSERT_OK_AND_ASSIGN(const GpuChoice choice, Choose(""));
  EXPECT_THAT(choice.devices, ElementsAre(2, 3));
  EXPECT_EQ(
      choice.reason,
      "2 x Tesla K80; left out cuda:0, Display: a different GPU; left out cuda:1, Tesla K80: not needed; "
      "left out cuda:4, Newer: this build has no code for it");
  EXPECT_THAT(Choose("scheme=single")->devices, ElementsAre(2));
  gpus_ = {gpus_.back()};
  EXPECT_THAT(ErrorOf(Choose("")), HasSubstr("no code for the Newer"));
}

TEST_F(GpuChoiceTest, AutoTakesAsFewAsHoldTheModelAndSuitTheFlags) {
  for (int die = 0; die < 20; ++die) Add(0, 1 + die / 2, 8 + die % 2);
  // A layer caches 512 bytes a token. At 3.2 million a die holds 7 of the 16 layers, and at 4.4 million 5.
  EXPECT_EQ(Choose("scheme=layer ctx=4400000")->devices.size(), 4);
  EXPECT_EQ(Choose("scheme=layer ctx=3200000 kv=q8_0")->devices.size(), 2);
  EXPECT_EQ(Choose("scheme=layer ctx=3200000")->devices.size(), 3);
  EXPECT_EQ(Choose("tp-size=2 ctx=3200000")->devices.size(), 4);
  EXPECT_EQ(Choose("scheme=stream ctx=3200000")->devices.size(), 2);
  EXPECT_EQ(Choose("scheme=layer layer-split=1,1,1,1,1")->devices.size(), 5);
  EXPECT_EQ(Choose("scheme=layer die-memory=1MiB")->devices.size(), 16);
}

TEST(OpenDiesTest, CpuDiesShareTheThreadsAndCanBePlannedFor) {
  const ModelSpec spec = DescribeModel(TinyModel("llama").Build()).value();
  RunConfig config = ConfigOf("dies=cpu:3 threads=4");
  ASSERT_OK_AND_ASSIGN(const Dies dies, OpenDies(spec, config));
  ASSERT_EQ(dies.machine.dies.size(), 3);
  EXPECT_THAT(dies.machine.dies[0].name, HasSubstr("2 threads"));
  EXPECT_THAT(dies.machine.dies[2].name, HasSubstr("1 thread)"));
  ASSERT_OK_AND_ASSIGN(const Plan plan, MakePlan(spec, config, dies.machine));
  EXPECT_OK(plan.fit);
  EXPECT_THAT(plan.comms, ElementsAre(Comm::kPeer));
}

TEST(OptionValuesTest, GiveEveryFlagBack) {
  const std::string flags =
      "dies=split:0:8 scheme=tp comm=nccl-sendrecv graphs=off tp-size=2 layer-split=3,0.5 "
      "stream-share=0.123456789 "
      "math=exact kernels=kepler kv=q8_0 ctx=99 chunk=7 draft=lookup draft-tokens=3 memory=managed "
      "die-memory=11441MiB host-experts=5 threads=3 "
      "timeout=1.5 "
      "nccl-lib=/Opt/libNCCL.so";
  const auto text = [](const RunConfig& config) {
    std::string words;
    for (const auto& [name, value] : OptionValues(config))
      words.append(" ").append(name).append("=").append(value);
    return words.substr(1);
  };
  EXPECT_EQ(OptionValues(ConfigOf(flags)).size(), EngineOptions().size());
  EXPECT_EQ(text(ConfigOf(flags)), flags);
  EXPECT_EQ(text(ConfigOf(text(RunConfig()))), text(RunConfig()));
}

TEST(OptionValuesTest, CpuDiesRefuseWhatOnlyGpusHave) {
  for (const std::string flag : {"kernels=KEPLER", "nccl-lib=x.so"}) {
    EXPECT_THAT(ErrorOf(Validate(ConfigOf("dies=cpu:2 " + flag))), testing::HasSubstr("needs GPUs"));
  }
}

}  // namespace
}  // namespace tandem
