// tandem doctor: checks this machine, and names the remedy for what is wrong.
#include "tools/measure/doctor/doctor.h"

#include <spdlog/spdlog.h>

#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/base/status.h"
#include "kernels/base/watchdog.h"
#include "tools/cli/command.h"
#include "tools/cli/report_outputs.h"
#include "tools/measure/report/provenance.h"

namespace tandem {
namespace {

using doctor::Finding;
using doctor::Verdict;

constexpr EngineOption kDoctorOptions[] = {
    {"dies", "auto (all GPUs like those that a run takes, else cpu:2); cuda:0,1, split:0[:SMS] or cpu:N"},
    {"comm", "auto checks every transport; host only that one, and leaves peer access alone"},
    {"kernels", "auto; kepler, volta or turing checks that card's code path, on a newer GPU"},
    {"nccl-lib", "The libnccl.so.2 to check"},
    {"timeout", "Seconds that one step of a check may take. Default: 30"}};

std::string LinesOf(const Finding& finding) {
  std::string text =
      absl::StrFormat("%-12s%s: %s\n", ToString(finding.verdict), finding.check, finding.detail);
  if (!finding.remedy.empty()) absl::StrAppendFormat(&text, "%-12sremedy: %s\n", "", finding.remedy);
  return text;
}

doctor::Facts ReadFactsInTime() {
  const Watchdog watchdog(absl::Minutes(2), "driver", Watchdog::kDriverHung);
  return doctor::ReadFacts();
}

class DoctorCommand final : public Command {
 public:
  About about() const override {
    return {"doctor",
            "Check the driver, the cards, every kernel and every transport, and name the remedies",
            {"tandem doctor", "tandem doctor --dies cuda:0,1 --json doctor.json"}};
  }

  void Declare(Flags& flags) override {
    flags.Path("--json", "Save the findings; - is standard output", &json_path_);
    flags.Group("Engine");
    for (const EngineOption& option : kDoctorOptions) {
      flags.Custom("--" + std::string(option.name), "VALUE", std::string(option.help),
                   [this, option](std::string_view value) { return SetOption(config_, option.name, value); });
    }
  }

  absl::Status Run() override {
    if (const absl::Status status = Validate(config_); !status.ok())
      return UsageError(std::string{status.message()});
    if (config_.comm != Comm::kAuto && config_.comm != Comm::kHost)
      return UsageError("doctor takes --comm auto, which checks every transport, or --comm host");
    ASSIGN_OR_RETURN(Destination json, Destination::Open(json_path_, {}));
    spdlog::set_level(spdlog::level::err);  // Dozens of engines start, and the findings say what they would.
    const auto show = [&](const Finding& finding) { return json.PrintBeside(LinesOf(finding)); };
    ASSIGN_OR_RETURN(const doctor::Examination examination,
                     doctor::Examine(ReadFactsInTime(), *OpenSensors(), config_, show));

    const std::string dies = examination.selection.kind ? ToString(examination.selection) : "no die";
    const std::string where = absl::StrCat(
        "kernels checked on ", dies,
        examination.selection.kind == DieKind::kPartition ? ", a partition of one GPU" : "",
        config_.kernels != KernelSet::kAuto ? " with --kernels " + std::string(ToString(config_.kernels))
                                            : "");
    nlohmann::ordered_json report = StartReport("tandem.doctor", where, examination.dies);
    int counts[4] = {};
    std::string first_failure;
    for (const Finding& finding : examination.findings) {
      ++counts[static_cast<int>(finding.verdict)];
      if (finding.verdict == Verdict::kFailed && first_failure.empty()) first_failure = finding.check;
      nlohmann::ordered_json entry = {
          {"check", finding.check}, {"result", ToString(finding.verdict)}, {"detail", finding.detail}};
      if (!finding.remedy.empty()) entry["remedy"] = finding.remedy;
      report["checks"].push_back(std::move(entry));
    }
    RETURN_IF_ERROR(Save(ReportText(report), json));
    RETURN_IF_ERROR(
        json.PrintBeside(absl::StrFormat("\n%d ok, %d warning(s), %d failed, %d not checked; %s\n", counts[0],
                                         counts[1], counts[2], counts[3], where)));
    if (first_failure.empty()) return absl::OkStatus();
    return absl::FailedPreconditionError(
        absl::StrCat("this machine failed a check; begin with the remedy for '", first_failure, "'"));
  }

 private:
  RunConfig config_;
  std::string json_path_;
};

}  // namespace

std::unique_ptr<Command> MakeDoctorCommand() { return std::make_unique<DoctorCommand>(); }

}  // namespace tandem
