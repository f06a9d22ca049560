// An engine's whole life on the fake's K80 dies.
#pragma once

#include <spdlog/sinks/ostream_sink.h>
#include <spdlog/spdlog.h>

#include <map>
#include <optional>
#include <sstream>
#include <thread>

#include "comm/cuda/transports.h"
#include "comm/link_child.h"
#include "comm/nccl_output.h"
#include "runtime/engine.h"
#include "runtime/startup/dies.h"
#include "runtime/startup/startup.h"
#include "tests/cuda/fake/machine.h"
#include "tests/runtime/flags.h"
#include "tests/support/environment.h"
#include "tests/support/status_matchers.h"
#include "tools/convert/synth.h"
#include "tools/convert/tiny_model.h"

namespace tandem {

inline constexpr int kPromptTokens = 600;  // More than a chunk, and more than a piece of --comm host.

inline const Checkpoint& Tiny() {
  static const Checkpoint model = [] {
    TinyModel recipe("qwen35moe");
    recipe.mtp = true;
    recipe.types = {DType::kQ8_0, DType::kF32, DType::kQ4_0};
    return recipe.Build();
  }();
  return model;
}

// No kernel reads the weights, so every row is the same zeros.
inline Checkpoint WithZeros(Checkpoint model) {
  static const std::vector<uint8_t> zeros(64 << 10);
  for (Tensor& tensor : model.tensors) {
    if (tensor.rows > 1) tensor.row = [](int64_t /*index*/, uint8_t* /*scratch*/) { return zeros.data(); };
  }
  return model;
}

// The 35B's shapes.
inline Checkpoint RealShapes(int layers, DType type) { return WithZeros(SynthesizeModel(layers, type)); }

// A new thread has the display card current, so no call can profit from the one before it.
inline absl::Status OnNewThread(absl::FunctionRef<absl::Status()> job) {
  absl::Status status;
  std::thread([&] { status = job(); }).join();
  return status;
}

class TwoDevicesTest : public testing::Test {
 protected:
  TwoDevicesTest() {
    const auto sink = std::make_shared<spdlog::sinks::ostream_sink_mt>(log_);
    spdlog::set_default_logger(std::make_shared<spdlog::logger>("test", sink));
  }
  ~TwoDevicesTest() override {
    spdlog::set_default_logger(previous_logger_);
    SetLinkTestCommand({});
    DivertOutputWhileNcclStarts(false);
  }

  void SetUp() override {
    if (!fake::HasMachineCode()) GTEST_SKIP() << "this build holds only PTX";
  }

  // An engine's whole life on a new machine. Its error is returned, and the fake's findings are kept.
  absl::Status Live(const std::string& flags, const fake::Hardware& hardware = {},
                    const Checkpoint& model = Tiny()) {
    RunConfig config = ConfigOf("dies=cuda:1,2 ctx=1024 " + flags);
    config.sequences = 2;
    config.recording = recording_;
    log_.str("");
    machine_.emplace(hardware, sabotage_);
    Hooks hooks;
    hooks.kernels_run = false;
    hooks.driver_patience = driver_patience_;
    hooks.launch_choice = launch_choice_;
    hooks.pci_devices = pci_devices_;
    hooks.scheme_is_asked_for = scheme_is_asked_for_;
    std::unique_ptr<Engine> engine;
    absl::Status status = OnNewThread([&]() -> absl::Status {
      ASSIGN_OR_RETURN(engine, StartEngine(model, config, {}, hooks));
      return absl::OkStatus();
    });
    if (status.ok()) status = Use(*engine);
    std::thread([&] { engine.reset(); }).join();
    violations_ = machine_->Shutdown();
    return status;
  }

  // Live, for a life in which the fake must find nothing, whether the engine starts or not.
  absl::Status Run(const std::string& flags, const fake::Hardware& hardware = {},
                   const Checkpoint& model = Tiny()) {
    absl::Status status = Live(flags, hardware, model);
    EXPECT_THAT(violations_, testing::IsEmpty()) << flags;
    EXPECT_FALSE(machine_->HasContext(0)) << flags;
    return status;
  }

  std::optional<fake::Machine> machine_;
  fake::Sabotage sabotage_;
  bool last_token_stalls_ = false;
  Recording recording_ = Recording::kOff;
  int launch_choice_ = 0;
  bool scheme_is_asked_for_ = true;
  std::string pci_devices_ = kPciDevices;
  absl::Duration driver_patience_ = Hooks().driver_patience;
  std::ostringstream log_;

  // Of the last life.
  std::vector<fake::Violation> violations_;
  EngineInfo info_;
  std::map<int, size_t> allocated_;  // By ordinal, after start-up.
  int token_launches_ = 0;           // On the first die.
  int late_allocations_ = 0;
  int late_lost_copies_ = 0;

  absl::Status Use(Engine& engine) {
    info_ = engine.info();
    for (const int device : info_.config.dies.devices) allocated_[device] = machine_->AllocatedBytes(device);
    const int early_allocations = machine_->Allocations();
    const int early_lost_copies = machine_->LostCopies();

    const std::vector<Token> prompt = RandomTokens(kPromptTokens, info_.vocabulary, 1);
    const auto ignore = [](absl::Span<const float> /*logits*/) { return absl::OkStatus(); };
    RETURN_IF_ERROR(OnNewThread([&] { return engine.Prefill(0, prompt, 1).status(); }));
    RETURN_IF_ERROR(OnNewThread([&] { return engine.PrefillAll(1, {1, 2, 3}, ignore); }));
    RETURN_IF_ERROR(OnNewThread([&] { return engine.Prefill(1, {4}, Engine::kAllLogits).status(); }));
    for (const int candidates : {1, Engine::kAllLogits, Engine::kMaxCandidates}) {
      RETURN_IF_ERROR(OnNewThread([&] { return engine.Decode({{0, 5}}, candidates).status(); }));
      RETURN_IF_ERROR(OnNewThread([&] { return engine.Decode({{1, 6}, {0, 7}}, candidates).status(); }));
    }
    for (int drafts = 1; drafts < engine.most_draft_rows(); drafts += 2) {
      if (info_.config.draft == Draft::kMtp)
        RETURN_IF_ERROR(OnNewThread([&] {
          return engine
              .PredictDrafts(
                  {0, absl::MakeSpan(prompt).first(1), Engine::Predict::kAfterLast, Engine::kAllLogits}, 2)
              .status();
        }));
      Engine::Run run = {0, absl::MakeSpan(prompt).first(1 + drafts)};
      run.drafts = drafts;
      run.candidates = drafts == 3 ? Engine::kAllLogits : 40;
      RETURN_IF_ERROR(OnNewThread(
          [&] { return engine.Step({run}, [](size_t, const Prediction&) { return absl::OkStatus(); }); }));
      RETURN_IF_ERROR(OnNewThread([&] { return engine.Accept(0, drafts % 3 == 0 ? drafts : drafts / 2); }));
    }
    const int launches = machine_->Launches(1);
    if (last_token_stalls_) machine_->StallNextLaunch();
    RETURN_IF_ERROR(OnNewThread([&] { return engine.Decode({{0, 5}}, 1).status(); }));
    token_launches_ = machine_->Launches(1) - launches;
    late_allocations_ = machine_->Allocations() - early_allocations;
    late_lost_copies_ = machine_->LostCopies() - early_lost_copies;
    return absl::OkStatus();
  }

 private:
  const std::shared_ptr<spdlog::logger> previous_logger_ = spdlog::default_logger();
};

}  // namespace tandem
