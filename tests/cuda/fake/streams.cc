// The runtime's streams, events and graphs.
#include "tests/cuda/fake/state.h"

namespace tandem::fake {
namespace {

struct Event : Handle {
  static constexpr char kKind[] = "event";
  Clock clock;
  bool captured = false;  // Then `clock` counts the nodes of `capture`, which expires at its end.
  std::weak_ptr<Capture> capture;
  bool stalled = false;
};

// Waiting for another die's event is how dies are ordered, so any device may be current.
cudaError_t AwaitEvent(const char* name, cudaEvent_t opaque, bool polls) {
  Call call(name);
  call.ForbidDuringCapture();
  const Event* event = call.Find<Event>(opaque);
  if (event == nullptr) return cudaSuccess;
  if (polls && event->stalled) return cudaErrorNotReady;
  if (event->captured) {
    call.Report(Fault::kCapture, "the event was last recorded in a graph");
  } else {
    Finish(event->clock);
  }
  return cudaSuccess;
}

Stream& StreamToAwait(Call& call, cudaStream_t opaque) {
  call.ForbidDuringCapture();
  Stream& stream = call.UseStream(opaque);
  if (stream.capture) call.Report(Fault::kCapture, "the stream is capturing a graph");
  return stream;
}

[[maybe_unused]] cudaError_t RefuseEdges(const char* name) {
  Call(name).Report(Fault::kBeyondKepler, "a K80's graphs have only one kind of edge");
  return Call::Fail(cudaErrorNotSupported);
}

}  // namespace

extern "C" {

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  Call call(__func__);
  call.UseDevice();
  call.Create<Stream>(stream, Call::CurrentDevice());
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) { return Call(__func__).Destroy<Stream>(stream); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Call call(__func__);
  Finish(StreamToAwait(call, stream).clock);
  return cudaSuccess;
}

// The first query after new work finds it unfinished.
cudaError_t cudaStreamQuery(cudaStream_t opaque) {
  Call call(__func__);
  Stream& stream = StreamToAwait(call, opaque);
  if (stream.stalled) return cudaErrorNotReady;
  if (FirstUnfinished(stream.clock) != nullptr && !std::exchange(stream.polled, true)) {
    return cudaErrorNotReady;
  }
  Finish(stream.clock);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  Call call(__func__);
  call.UseDevice();
  call.Create<Event>(event, Call::CurrentDevice());
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { return Call(__func__).Destroy<Event>(event); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return AwaitEvent(__func__, event, /*polls=*/false); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return AwaitEvent(__func__, event, /*polls=*/true); }

cudaError_t cudaEventRecord(cudaEvent_t opaque, cudaStream_t queue) {
  Call call(__func__);
  Stream& stream = call.UseStream(queue);
  Event* event = call.Find<Event>(opaque);
  if (event == nullptr) return cudaSuccess;
  call.RequireSameDevice(*event, stream);
  event->captured = stream.capture != nullptr;
  event->capture = stream.capture;
  event->stalled = stream.stalled;
  event->clock = stream.capture ? stream.capture->members[&stream] : stream.clock;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t queue, cudaEvent_t opaque, unsigned /*flags*/) {
  Call call(__func__);
  Stream& stream = call.UseStream(queue);
  const Event* event = call.Find<Event>(opaque);
  if (event == nullptr) return cudaSuccess;
  const std::shared_ptr<Capture> capture = event->capture.lock();
  if (!event->captured && !stream.capture) {
    Merge(stream.clock, event->clock);
  } else if (capture == nullptr || (stream.capture && stream.capture != capture)) {
    call.Report(Fault::kCapture, "the event and the stream are not part of the same capture");
  } else if (stream.device != event->device) {
    call.Report(Fault::kCapture, "the graph would span two dies");
  } else {
    stream.capture = capture;
    Merge(capture->members[&stream], event->clock);
  }
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t queue, cudaStreamCaptureMode mode) {
  Call call(__func__);
  Stream& stream = call.UseStream(queue);
  if (stream.capture) return Call::Fail(cudaErrorIllegalState);
  if (mode == cudaStreamCaptureModeGlobal) {
    call.Report(Fault::kCapture, "a global capture is broken by what other dies' threads do");
  }
  stream.capture = std::make_shared<Capture>();
  stream.capture->origin = &stream;
  stream.capture->thread = std::this_thread::get_id();
  stream.capture->members[&stream] = {};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t queue, cudaGraph_t* graph) {
  Call call(__func__);
  Stream& stream = call.UseStream(queue);
  const std::shared_ptr<Capture> capture = stream.capture;
  if (capture == nullptr || capture->origin != &stream) return Call::Fail(cudaErrorIllegalState);
  for (auto& [member, clock] : capture->members) {
    if (capture->members[&stream][member] < clock[member]) {
      call.Report(Fault::kCapture, "a second stream has not joined the first again");
    }
    member->capture = nullptr;
  }
  call.Create<Graph>(graph, stream.device).work = std::move(capture->work);
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t opaque,
                                          unsigned long long /*flags*/) {
  Call call(__func__);
  const Graph* graph = call.Use<Graph>(opaque);
  if (graph == nullptr) return Call::Fail(cudaErrorInvalidValue);
  call.Create<Graph>(executable, graph->device).work = graph->work;
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return Call(__func__).Destroy<Graph>(graph); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return Call(__func__).Destroy<Graph>(graph); }

cudaError_t cudaGraphUpload(cudaGraphExec_t executable, cudaStream_t stream) {
  Call call(__func__);
  if (const Graph* graph = call.Find<Graph>(executable)) {
    call.RequireSameDevice(*graph, call.UseStream(stream));
  }
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t queue) {
  Call call(__func__);
  Stream& stream = call.UseStream(queue);
  const Graph* graph = call.Find<Graph>(executable);
  if (graph == nullptr) return cudaSuccess;
  call.RequireSameDevice(*graph, stream);
  if (stream.capture) call.Report(Fault::kCapture, "it cannot be captured");
  for (const Work& work : graph->work) call.state().Execute(stream, work);
  return cudaSuccess;
}

#if CUDART_VERSION >= 13000
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t /*stream*/, cudaStreamCaptureStatus* /*status*/,
                                     unsigned long long* /*id*/, cudaGraph_t* /*graph*/,
                                     const cudaGraphNode_t** /*nodes*/, const cudaGraphEdgeData** /*edges*/,
                                     size_t* /*count*/) {
  return RefuseEdges(__func__);
}

cudaError_t cudaGraphGetEdges(cudaGraph_t /*graph*/, cudaGraphNode_t* /*from*/, cudaGraphNode_t* /*to*/,
                              cudaGraphEdgeData* /*edges*/, size_t* /*count*/) {
  return RefuseEdges(__func__);
}

cudaError_t cudaGraphAddDependencies(cudaGraph_t /*graph*/, const cudaGraphNode_t* /*from*/,
                                     const cudaGraphNode_t* /*to*/, const cudaGraphEdgeData* /*edges*/,
                                     size_t /*count*/) {
  return RefuseEdges(__func__);
}

cudaError_t cudaGraphRemoveDependencies(cudaGraph_t /*graph*/, const cudaGraphNode_t* /*from*/,
                                        const cudaGraphNode_t* /*to*/, const cudaGraphEdgeData* /*edges*/,
                                        size_t /*count*/) {
  return RefuseEdges(__func__);
}
#endif

}  // extern "C"
}  // namespace tandem::fake
