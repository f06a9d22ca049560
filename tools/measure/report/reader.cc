#include "tools/measure/report/reader.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/base/status.h"
#include "models/formats/messages.h"
#include "models/text/text_file.h"
#include "tools/measure/report/views.h"

namespace tandem {
namespace {

struct Format {
  const char* name;
  int version;  // The newest that the view reads.
  void (*view)(const Field& report, Document& document);
};

constexpr Format kFormats[] = {
    {"tandem.run", 1, ViewRun},   {"tandem.ab", 1, ViewAb},       {"tandem.bench", 1, ViewBench},
    {"tandem.plan", 1, ViewPlan}, {"tandem.probe", 1, ViewProbe}, {"tandem.doctor", 1, ViewDoctor},
};

constexpr char kPartitionWarning[] =
    "Partitions: these dies are parts of one GPU. They share its memory and have no link between them, so "
    "the figures say nothing about two real dies.";
constexpr char kCpuWarning[] =
    "CPU dies: these dies are threads of the host. They share its memory and have no link between them, so "
    "the figures say nothing about two real dies.";
constexpr char kCpuRanksWarning[] =
    "CPU dies: these dies are threads of their hosts, so the figures say nothing about GPUs.";

std::vector<Field> AllDies(const Field& report) {
  std::vector<Field> dies = report["dies"].Items();
  for (const Field& arm : report["arms"].Items()) {
    for (const Field& die : arm["dies"].Items()) dies.push_back(die);
  }
  return dies;
}

std::vector<std::string> Warnings(const Field& report) {
  const std::vector<Field> dies = AllDies(report);
  const auto has = [&](const char* kind) {
    return std::any_of(dies.begin(), dies.end(),
                       [&](const Field& die) { return die["kind"].TextOr("") == kind; });
  };
  std::vector<std::string> warnings;
  if (has("partition")) warnings.emplace_back(kPartitionWarning);
  if (has("cpu")) warnings.emplace_back(report["ranks"].present() ? kCpuRanksWarning : kCpuWarning);
  if (warnings.empty() && report["cross_device"].present() && !report["cross_device"].Bool()) {
    warnings.emplace_back("These dies are partitions or CPU dies, with no link between them.");
  }
  for (const Field& warning : report["warnings"].Items()) warnings.push_back(warning.Text());
  return warnings;
}

std::string Subtitle(const Field& report) {
  const std::string source = report["model"]["source"].TextOr("");
  const std::string summary = report["hardware"]["summary"].TextOr("");
  return absl::StrCat(source, source.empty() || summary.empty() ? "" : " · ", summary);
}

std::string DescribeModelField(const Field& model) {
  std::vector<std::string> parts;
  if (model["architecture"].present()) parts.push_back(model["architecture"].Text());
  if (const auto count = model["parameters"].OptionalNumber()) {
    parts.push_back(*count < 1e9 ? Figure(*count / 1e6) + " M parameters"
                                 : Figure(*count / 1e9) + " B parameters");
  }
  for (const auto& [type, bytes] : model["bytes_by_type"].Members()) {
    parts.push_back(absl::StrCat(HumanBytes(static_cast<uint64_t>(bytes.Number())), " of ", type));
  }
  return absl::StrJoin(parts, ", ");
}

Section SetUp(const Field& report) {
  std::vector<Fact> facts;
  const auto add = [&](const std::string& label, const std::string& value) {
    if (!value.empty()) facts.push_back({label, value});
  };
  add("Model", report["model"]["source"].TextOr(""));
  add("Weights", DescribeModelField(report["model"]));
  add("Settings", DescribeSettings(report["config"]));
  add("Route", report["route"].Shown());
  const std::vector<Field> dies = report["dies"].Items();
  for (size_t die = 0; die < dies.size(); ++die) add(absl::StrCat("Die ", die), dies[die]["name"].TextOr(""));
  add("Host", report["hardware"]["cpu"].TextOr(""));
  add("Host processors", report["hardware"]["processors"].Shown());
  add("Program version", report["program_version"].TextOr(""));
  return {"Set-up", "", std::move(facts), /*page_only=*/true};
}

absl::StatusOr<const Format*> FindFormat(const JsonView& root) {
  const std::optional<std::string> name = root["format"].Text();
  std::vector<std::string> known;
  for (const Format& format : kFormats) {
    known.emplace_back(format.name);
    if (name != format.name) continue;
    const std::optional<int64_t> version = root["version"].Int();
    if (!version || *version < 1)
      return absl::InvalidArgumentError("has no valid \"version\"; measure again");
    if (*version <= format.version) return &format;
    return absl::InvalidArgumentError(absl::StrCat("is version ", *version, " of ", format.name,
                                                   ", and this program reads up to version ", format.version,
                                                   "; open it with a newer tandem"));
  }
  return absl::InvalidArgumentError(
      absl::StrCat(name ? "has the format " + Quoted(*name) : "has no \"format\"",
                   ", so it is no report that this program knows (", absl::StrJoin(known, ", "),
                   "); give a file that --report or --json wrote"));
}

using FormatViewer = absl::FunctionRef<absl::Status(const Format&, const Field& report, Document&)>;

// An error is the rest of a sentence about the file.
absl::StatusOr<Document> Read(std::string_view bytes, FormatViewer view) {
  const auto refuse = [](absl::string_view fault) {
    return absl::InvalidArgumentError(
        absl::StrCat(fault, "; give a whole file that --report or --json wrote"));
  };
  if (bytes.empty()) return refuse("is empty");
  if (bytes.size() > kMaxReportBytes) return refuse("is over the limit of " + HumanBytes(kMaxReportBytes));
  const absl::StatusOr<std::string> text = NormalizeText(bytes);
  if (!text.ok()) return refuse("is not text in UTF-8, or in UTF-16 or UTF-32 with a byte-order mark");
  const absl::StatusOr<JsonView> root = JsonView::ParseAnySize(*text);
  if (!root.ok()) return refuse(root.status().message());
  const absl::StatusOr<const Format*> format = FindFormat(*root);
  if (!format.ok()) return format.status();

  absl::Status fault;
  const Field report(*root, &fault);
  Document document;
  document.subtitle = Subtitle(report);
  document.warnings = Warnings(report);
  RETURN_IF_ERROR(view(**format, report, document));
  document.sections.push_back(SetUp(report));
  if (!fault.ok()) return refuse(absl::StrCat("is damaged: ", fault.message()));
  return document;
}

absl::StatusOr<Document> ReadFrom(std::string_view bytes, const std::string& source, FormatViewer view) {
  absl::StatusOr<Document> document = Read(bytes, view);
  if (document.ok()) return document;
  return absl::InvalidArgumentError(absl::StrCat(source, " ", document.status().message()));
}

}  // namespace

std::string DescribeSettings(const Field& config) {
  std::vector<std::string> settings;
  for (const auto& [name, value] : config.Members()) settings.push_back(name + "=" + value.Shown());
  return absl::StrJoin(settings, " ");
}

absl::StatusOr<Document> ReadReport(std::string_view bytes, const std::string& source) {
  return ReadFrom(bytes, source, [](const Format& format, const Field& report, Document& document) {
    format.view(report, document);
    return absl::OkStatus();
  });
}

absl::StatusOr<Document> ReadRunReport(std::string_view bytes, const std::string& source,
                                       absl::FunctionRef<void(const Field& report)> read) {
  return ReadFrom(bytes, source, [&](const Format& format, const Field& report, Document&) {
    if (format.view != ViewRun) {
      return absl::InvalidArgumentError(
          absl::StrCat("is a ", format.name, " report, and only runs are summarised; give it alone"));
    }
    read(report);
    return absl::OkStatus();
  });
}

}  // namespace tandem
