// The fake catches each kind of mistake, and lets the nearest correct program pass.
#include <cublas_v2.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <cstring>
#include <optional>
#include <thread>

#include "tests/cuda/fake/machine.h"
#include "tests/cuda/fake/nccl.h"
#include "tests/cuda/specimens.h"

namespace tandem::fake {
namespace {

using Faults = std::set<Fault>;

constexpr size_t kFloats = 64;
constexpr size_t kBytes = kFloats * sizeof(float);

// Dies 1 and 2 each have a stream, an event and a buffer. Die 1 is current.
class FakeTest : public testing::Test {
 protected:
  void SetUp() override {
    if (!HasMachineCode()) GTEST_SKIP() << "this build holds only PTX";
    Start({});
  }

  void Start(const Hardware& hardware) {
    machine_.emplace(hardware);
    for (const int die : {2, 1}) {
      cudaSetDevice(die);
      cudaStreamCreateWithFlags(&stream_[die], cudaStreamNonBlocking);
      cudaEventCreateWithFlags(&event_[die], cudaEventDisableTiming);
      cudaMalloc(reinterpret_cast<void**>(&buffer_[die]), kBytes);
    }
  }

  Faults Stop() {
    for (const int die : {2, 1}) {
      cudaSetDevice(die);
      cudaFree(buffer_[die]);
      cudaEventDestroy(event_[die]);
      cudaStreamDestroy(stream_[die]);
    }
    return Kinds(machine_->Shutdown());
  }

  static Faults Kinds(const std::vector<Violation>& violations) {
    Faults faults;
    for (const Violation& violation : violations) faults.insert(violation.fault);
    return faults;
  }

  // The faults since the last look.
  testing::AssertionResult Caught(const Faults& expected) {
    const std::vector<Violation> violations = machine_->TakeViolations();
    if (Kinds(violations) == expected) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the violations were " << testing::PrintToString(violations);
  }
  testing::AssertionResult Caught(Fault fault) { return Caught(Faults{fault}); }
  testing::AssertionResult Clean() { return Caught(Faults{}); }

  void Launch(int die, float* pointer = nullptr) {
    specimens::Parcel parcel;
    parcel.last = pointer;
    specimens::Plain(1, 32, stream_[die], parcel);
  }

  void Copy(int die, void* to, const void* from, size_t bytes = kBytes) {
    cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_[die]);
  }

  void BeginCapture() { cudaStreamBeginCapture(stream_[1], cudaStreamCaptureModeThreadLocal); }

  cudaGraphExec_t EndCapture() {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    cudaStreamEndCapture(stream_[1], &graph);
    cudaGraphInstantiateWithFlags(&executable, graph, 0);
    cudaGraphDestroy(graph);
    return executable;
  }

  static void Multiply(cublasHandle_t blas, float* a, float* c, int size = 8) {
    const float one = 1;
    cublasSgemm_v2(blas, CUBLAS_OP_T, CUBLAS_OP_N, size, size, size, &one, a, size, c, size, &one, c, size);
  }

  void StartNccl() {
    const int devices[] = {1, 2};
    ASSERT_EQ(ncclCommInitAll(&comm_[1], 2, devices), 0);
  }

  std::optional<Machine> machine_;
  cudaStream_t stream_[3] = {};
  cudaEvent_t event_[3] = {};
  float* buffer_[3] = {};
  void* comm_[3] = {};
};

TEST_F(FakeTest, WorkNeedsItsDeviceToBeCurrent) {
  Launch(1, buffer_[1]);
  EXPECT_TRUE(Clean());
  Launch(2, buffer_[2]);
  EXPECT_TRUE(Caught(Fault::kWrongDevice));
  cudaMemsetAsync(buffer_[2], 0, kBytes, stream_[2]);
  EXPECT_TRUE(Caught(Fault::kWrongDevice));
  cudaStreamSynchronize(stream_[2]);
  EXPECT_TRUE(Caught(Fault::kWrongDevice));
  cudaEventDestroy(event_[2]);
  EXPECT_TRUE(Caught(Fault::kWrongDevice));
  cudaFree(buffer_[2]);
  EXPECT_TRUE(Caught(Fault::kWrongDevice));
}

TEST_F(FakeTest, ANewThreadStartsOnTheDisplayCard) {
  EXPECT_FALSE(machine_->HasContext(0));
  void* memory = nullptr;
  std::thread([&] { cudaMalloc(&memory, 1); }).join();
  EXPECT_TRUE(Caught(Fault::kWrongDevice));
  EXPECT_TRUE(machine_->HasContext(0));
  Launch(1);
  EXPECT_TRUE(Clean());
}

TEST_F(FakeTest, AttributesAndConstantsBelongToOneDie) {
  const std::function<void(int)> setters[] = {[](int) { specimens::Load(); },
                                              [](int) { specimens::SetAttribute(); },
                                              [&](int die) { specimens::SetConstant(stream_[die]); }};
  for (const auto& set : setters) {
    cudaSetDevice(1);
    set(1);
    Launch(1);
    EXPECT_TRUE(Clean());
    cudaSetDevice(2);
    Launch(2);
    EXPECT_TRUE(Caught(Fault::kNotSetHere));
    set(2);
    Launch(2);
    EXPECT_TRUE(Clean());
  }
}

TEST_F(FakeTest, AnotherDiesEventCanBeAwaitedButNotRecorded) {
  cudaStreamWaitEvent(stream_[1], event_[2], 0);
  cudaEventSynchronize(event_[2]);
  EXPECT_TRUE(Clean());
  cudaEventRecord(event_[2], stream_[1]);
  EXPECT_TRUE(Caught(Fault::kForeignHandle));
}

TEST_F(FakeTest, GraphsAndLibraryHandlesStayOnTheirDie) {
  BeginCapture();
  cudaGraphExec_t graph = EndCapture();
  cublasHandle_t blas = nullptr;
  cublasCreate_v2(&blas);
  cublasSetStream_v2(blas, stream_[1]);
  StartNccl();
  EXPECT_TRUE(Clean());

  cudaSetDevice(2);
  cudaGraphLaunch(graph, stream_[2]);
  EXPECT_TRUE(Caught(Fault::kForeignHandle));
  Multiply(blas, buffer_[1], buffer_[1]);
  EXPECT_TRUE(Caught(Fault::kWrongDevice));
  cublasSetStream_v2(blas, stream_[2]);
  EXPECT_TRUE(Caught(Fault::kForeignHandle));
  ncclAllReduce(buffer_[2], buffer_[2], kFloats, kNcclFloat, 0, comm_[1], stream_[2]);
  EXPECT_TRUE(Caught(Fault::kForeignHandle));
}

TEST_F(FakeTest, PeerPointersNeedAccessInTheirDirection) {
  cublasHandle_t blas = nullptr;
  cublasCreate_v2(&blas);
  cublasSetStream_v2(blas, stream_[1]);
  const std::function<void()> uses[] = {[&] { Launch(1, buffer_[2] + 5); },
                                        [&] { Copy(1, buffer_[1], buffer_[2]); },
                                        [&] { Multiply(blas, buffer_[2], buffer_[1]); }};
  cudaSetDevice(2);
  ASSERT_EQ(cudaDeviceEnablePeerAccess(1, 0), cudaSuccess);
  cudaSetDevice(1);
  for (const auto& use : uses) {
    use();
    EXPECT_TRUE(Caught(Fault::kNoPeerAccess));
  }
  ASSERT_EQ(cudaDeviceEnablePeerAccess(2, 0), cudaSuccess);
  for (const auto& use : uses) use();
  EXPECT_TRUE(Clean());
}

TEST_F(FakeTest, AnOldPointerInPaddingIsNotAPointer) {
  specimens::Parcel parcel;
  std::memcpy(static_cast<void*>(&parcel), &buffer_[2], sizeof(float*));
  parcel.kind = 0;
  specimens::Plain(1, 32, stream_[1], parcel);
  EXPECT_TRUE(Clean());
}

TEST_F(FakeTest, PeerCopiesArriveUnlessTheLinkLies) {
  for (const Link link : {Link::kBothWays, Link::kOneWay, Link::kNone, Link::kLying}) {
    Start({link});
    int forth = 0;
    int back = 0;
    cudaDeviceCanAccessPeer(&forth, 1, 2);
    cudaDeviceCanAccessPeer(&back, 2, 1);
    EXPECT_EQ(forth == 1, link != Link::kNone);
    EXPECT_EQ(back == 1, link == Link::kBothWays || link == Link::kLying);
    EXPECT_EQ(cudaDeviceEnablePeerAccess(2, 0) == cudaSuccess, forth == 1);

    float value = 7;
    Copy(1, buffer_[1], &value, sizeof(value));
    cudaMemcpyPeerAsync(buffer_[2], 2, buffer_[1], 1, kBytes, stream_[1]);
    cudaSetDevice(2);
    Copy(2, &value, buffer_[2], sizeof(value));
    EXPECT_EQ(value, link == Link::kLying ? 0 : 7);
    EXPECT_TRUE(Clean());
  }
}

TEST_F(FakeTest, FreedMemoryIsCaughtInGraphsToo) {
  BeginCapture();
  Launch(1, buffer_[1]);
  cudaGraphExec_t graph = EndCapture();
  cudaGraphLaunch(graph, stream_[1]);
  cudaFree(buffer_[1]);
  EXPECT_TRUE(Clean());
  cudaGraphLaunch(graph, stream_[1]);
  EXPECT_TRUE(Caught(Fault::kFreed));
  cudaMemsetAsync(buffer_[1], 0, kBytes, stream_[1]);
  EXPECT_TRUE(Caught(Fault::kFreed));
  cudaFree(buffer_[1]);
  EXPECT_TRUE(Caught(Fault::kFreed));
  cudaStreamDestroy(stream_[1]);
  Launch(1);
  EXPECT_TRUE(Caught(Fault::kFreed));
}

TEST_F(FakeTest, CopiesAndProductsStayInTheirAllocations) {
  cudaMemsetAsync(buffer_[1] + 1, 0, kBytes, stream_[1]);
  EXPECT_TRUE(Caught(Fault::kOutOfBounds));
  cublasHandle_t blas = nullptr;
  cublasCreate_v2(&blas);
  Multiply(blas, buffer_[1], buffer_[1], 8);
  EXPECT_TRUE(Clean());
  Multiply(blas, buffer_[1], buffer_[1], 9);
  EXPECT_TRUE(Caught(Fault::kOutOfBounds));
}

TEST_F(FakeTest, MemoryIsFreedOnlyAfterOtherDiesHaveFinishedWithIt) {
  for (const bool ordered : {false, true}) {
    Start({});
    cudaDeviceEnablePeerAccess(2, 0);
    Launch(1, buffer_[2]);
    cudaEventRecord(event_[1], stream_[1]);
    cudaSetDevice(2);
    if (ordered) cudaStreamWaitEvent(stream_[2], event_[1], 0);
    cudaFree(buffer_[2]);
    EXPECT_TRUE(ordered ? Clean() : Caught(Fault::kStillInUse));
  }
}

TEST_F(FakeTest, PeerAccessIsDisabledOnlyAfterItsLastUse) {
  for (const bool waits : {false, true}) {
    cudaDeviceEnablePeerAccess(2, 0);
    Launch(1, buffer_[2]);
    EXPECT_EQ(cudaStreamQuery(stream_[1]), cudaErrorNotReady);
    if (waits) cudaStreamSynchronize(stream_[1]);
    cudaDeviceDisablePeerAccess(2);
    EXPECT_TRUE(waits ? Clean() : Caught(Fault::kStillInUse));
  }
}

TEST_F(FakeTest, ShutdownFindsWhatIsLeft) {
  EXPECT_EQ(Stop(), Faults{});
  void* memory = nullptr;
  cudaStream_t stream = nullptr;
  cudaEvent_t event = nullptr;
  cublasHandle_t blas = nullptr;
  const std::function<void()> leaks[] = {[&] { cudaDeviceEnablePeerAccess(2, 0); },
                                         [&] { cudaMalloc(&memory, 1); },
                                         [&] { cudaHostAlloc(&memory, 1, 0); },
                                         [&] { cudaStreamCreateWithFlags(&stream, 0); },
                                         [&] { cudaEventCreateWithFlags(&event, 0); },
                                         [&] { BeginCapture(), EndCapture(); },
                                         [&] { cublasCreate_v2(&blas); },
                                         [&] { StartNccl(); }};
  for (const auto& leak : leaks) {
    Start({});
    leak();
    EXPECT_EQ(Stop(), Faults{Fault::kLeak}) << "leak " << &leak - leaks;
  }
}

TEST_F(FakeTest, CaptureForbidsWaitsAllocationAndPeerCopies) {
  void* memory = nullptr;
  const std::function<void()> calls[] = {
      [&] { cudaMemcpyPeerAsync(buffer_[2], 2, buffer_[1], 1, kBytes, stream_[1]); },
      [&] { cudaStreamSynchronize(stream_[1]); },
      [&] { cudaStreamQuery(stream_[1]); },
      [&] { cudaEventSynchronize(event_[1]); },
      [&] { cudaStreamWaitEvent(stream_[1], event_[2], 0); },
      [&] { std::thread([] { cudaSetDevice(1), cudaDeviceSynchronize(); }).join(); },
      [&] { cudaMalloc(&memory, 1); },
      [&] { cudaFree(memory); },
      [&] { cudaHostAlloc(&memory, 1, 0); }};
  for (const auto& call : calls) {
    BeginCapture();
    call();
    EndCapture();
    EXPECT_TRUE(Caught(Fault::kCapture)) << "call " << &call - calls;
  }
}

TEST_F(FakeTest, ASecondStreamMustRejoinItsCapture) {
  cudaStream_t side = nullptr;
  cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking);
  for (const bool rejoins : {false, true}) {
    BeginCapture();
    cudaEventRecord(event_[1], stream_[1]);
    cudaStreamWaitEvent(side, event_[1], 0);
    cudaMemsetAsync(buffer_[1], 0, kBytes, side);
    cudaEventRecord(event_[1], side);
    if (rejoins) cudaStreamWaitEvent(stream_[1], event_[1], 0);
    EndCapture();
    EXPECT_TRUE(rejoins ? Clean() : Caught(Fault::kCapture));
  }
}

TEST_F(FakeTest, LaunchesStayWithinKeplersLimits) {
  const size_t shared_left = (48 << 10) - specimens::kBoundedSharedBytes;
  cudaStream_t stream = stream_[1];
  const std::function<void(int)> launches[] = {
      [&](int over) { specimens::Plain(1, 1024 + over, stream, {}); },
      [&](int over) { specimens::Plain(1, dim3(1, 1, 64 + over), stream, {}); },
      [&](int over) { specimens::Plain(1 - over, 1, stream, {}); },
      [&](int over) { specimens::Plain(0x7FFFFFFFU + over, 1, stream, {}); },
      [&](int over) { specimens::Plain(dim3(1, 65535 + over), 1, stream, {}); },
      [&](int over) { specimens::Plain(dim3(1, 1, 65535 + over), 1, stream, {}); },
      [&](int over) { specimens::Bounded(specimens::kBoundedThreads + over, 0, stream); },
      [&](int over) { specimens::Bounded(1, shared_left + over, stream); },
      [&](int over) { specimens::Greedy(over == 0 ? 256 : 1024, stream); }};
  for (const auto& launch : launches) {
    launch(0);
    EXPECT_TRUE(Clean()) << "launch " << &launch - launches;
    launch(1);
    EXPECT_TRUE(Caught(Fault::kBeyondKepler)) << "launch " << &launch - launches;
  }
#if CUDART_VERSION >= 13000
  specimens::WithLargeParameter(stream, buffer_[2]);
  EXPECT_TRUE(Caught(Faults{Fault::kBeyondKepler, Fault::kNoPeerAccess}));
  specimens::WithLaunchAttribute(stream);
  EXPECT_TRUE(Caught(Fault::kBeyondKepler));
#endif
}

TEST_F(FakeTest, OnlyAPagingCardTakesAdviceOrMoreThanItHolds) {
  for (const bool paging : {false, true}) {
    Start({Link::kBothWays, 1, paging});
    void* memory = nullptr;
    EXPECT_EQ(cudaMalloc(&memory, size_t{17} << 30), cudaErrorMemoryAllocation);
    EXPECT_EQ(cudaMallocManaged(&memory, size_t{17} << 30) == cudaSuccess, paging);
    ASSERT_EQ(cudaMallocManaged(&memory, kBytes), cudaSuccess);
    cudaMemAdvise(memory, kBytes, cudaMemAdviseSetReadMostly, {});
    EXPECT_TRUE(paging ? Clean() : Caught(Fault::kBeyondKepler));
    cudaSetDevice(2);
    Launch(2, static_cast<float*>(memory));
    EXPECT_TRUE(paging ? Clean() : Caught(Fault::kNoPeerAccess));
  }
}

TEST_F(FakeTest, NcclRanksMustAgree) {
  for (const size_t received : {kFloats, kFloats - 1, size_t{0}}) {
    Start({});
    StartNccl();
    ncclSend(buffer_[1], kFloats, kNcclFloat, 1, comm_[1], stream_[1]);
    cudaSetDevice(2);
    if (received > 0) ncclRecv(buffer_[2], received, kNcclFloat, 0, comm_[2], stream_[2]);
    for (const int die : {1, 2}) ncclCommAbort(comm_[die]);
    EXPECT_EQ(Stop(), received == kFloats ? Faults{} : Faults{Fault::kUnmatched});
  }
}

TEST_F(FakeTest, ACommunicatorOutlivesItsGraphs) {
  StartNccl();
  BeginCapture();
  ncclAllReduce(buffer_[1], buffer_[1], kFloats, kNcclFloat, 0, comm_[1], stream_[1]);
  EndCapture();
  ncclCommAbort(comm_[2]);
  EXPECT_TRUE(Clean());
  ncclCommAbort(comm_[1]);
  EXPECT_TRUE(Caught(Fault::kStillInUse));
}

TEST_F(FakeTest, NcclMustBeKeptOffALyingLink) {
  Start({Link::kLying});
  StartNccl();
  EXPECT_TRUE(Caught(Fault::kBrokenLinkUsed));
  setenv("NCCL_P2P_DISABLE", "1", 1);
  StartNccl();
  EXPECT_TRUE(Clean());
}

}  // namespace
}  // namespace tandem::fake
