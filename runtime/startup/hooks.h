// Ways into an engine, for the program, and for tests that watch it or make it fail. All may be left empty.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/time/time.h"
#include "comm/iommu.h"
#include "comm/transport.h"
#include "kernels/backend.h"

namespace tandem {

class World;

struct Hooks {
  // The processes that share the model, if there are several. It must outlive the engine.
  World* world = nullptr;

  // In place of the machine's Host::thread_speed.
  std::optional<double> host_thread_speed;

  // Called on the die's thread before each op is queued; for an op in a graph, only when it is captured.
  std::function<void(int die, const Op& op, const Step& step)> before_op;

  // Replaces each end of a new transport, before its trial.
  std::function<std::unique_ptr<Transport>(Comm comm, int die, std::unique_ptr<Transport> end)>
      wrap_transport;

  // False over a stand-in for CUDA that runs no kernels. Start-up makes all the same calls, but does not
  // look at what kernels should have written.
  bool kernels_run = true;

  // Called for each die before anything runs on it.
  std::function<void(int die, Backend& backend)> opened;

  // What a call into the driver may take, beyond any wait for a die, before the process is ended.
  absl::Duration driver_patience = absl::Minutes(1);

  // As those of CudaOptions.
  int launch_choice = 0;
  bool watchdog = false;

  // False if the user did not name the scheme, as for the default arms of `ab`. It then cannot overrule an
  // IOMMU.
  bool scheme_is_asked_for = true;

  // Where the system describes its PCI devices.
  std::string pci_devices = kPciDevices;
};

}  // namespace tandem
