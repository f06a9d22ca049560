#include "comm/mpi/launcher.h"

#include <dlfcn.h>
#include <sched.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace tandem {

// Open MPI's, MPICH's and Slurm's. The last is also set where mpirun has used Slurm to start its daemons.
int LaunchedRanks() {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    const char* value = std::getenv(name);
    if (int ranks = 0; value != nullptr && absl::SimpleAtoi(value, &ranks)) return ranks;
  }
  return 1;
}

std::string BootId() {
  std::string id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
  return id;
}

void UndoDefaultBinding() {
  if (std::getenv("OMPI_MCA_orte_bound_at_launch") == nullptr) return;
  for (const char* choice :
       {"OMPI_MCA_hwloc_base_binding_policy", "OMPI_MCA_hwloc_base_cpu_set", "OMPI_MCA_hwloc_base_cpu_list",
        "OMPI_MCA_rmaps_base_mapping_policy", "OMPI_MCA_orte_rankfile"}) {
    if (std::getenv(choice) != nullptr) return;
  }
  cpu_set_t all;
  std::memset(&all, 0xFF, sizeof(all));
  sched_setaffinity(0, sizeof(all), &all);  // The kernel leaves out what a control group forbids.
}

absl::StatusOr<std::unique_ptr<MpiCalls>> LoadMpi() {
  namespace fs = std::filesystem;
  std::error_code ignored;
  const fs::path folder = fs::read_symlink("/proc/self/exe", ignored).parent_path();
  for (const char* place : {"libtandem_mpi.so", "../lib/tandem/libtandem_mpi.so"}) {
    if (!fs::exists(folder / place, ignored)) continue;
    void* module =
        dlopen((folder / place).c_str(), RTLD_NOW | RTLD_GLOBAL);  // MPI's plugins need its symbols.
    void* make = module != nullptr ? dlsym(module, "TandemNewMpiCalls") : nullptr;
    if (make != nullptr)
      return std::unique_ptr<MpiCalls>(reinterpret_cast<decltype(&TandemNewMpiCalls)>(make)());
    return absl::UnavailableError(
        absl::StrCat(dlerror(), "; install the MPI that tandem was built with on every machine"));
  }
  return absl::UnavailableError(
      "this build has no MPI, so it cannot run as several ranks; start one process, or install MPI (on "
      "Debian, "
      "libopenmpi-dev) and build again");
}

}  // namespace tandem
