// How a command declares itself and its flags. Only main.cc knows the parser, which is slow to compile.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace tandem {

// An error that ends the program with status 2, where all others give 1.
absl::Status UsageError(std::string_view message);
bool IsUsageError(const absl::Status& status);

// All of `text` as one decimal number from `low` to `high`.
absl::StatusOr<int64_t> ParseInteger(std::string_view text, int64_t low, int64_t high);
absl::StatusOr<double> ParseReal(std::string_view text, double low, double high);

// The same for a list such as "1,2,3". White space, and brackets around the whole, are allowed.
absl::StatusOr<std::vector<int>> ParseIntegers(std::string_view text, int low, int high);

struct Flag {
  using Setter = std::function<absl::Status(std::string_view value)>;

  std::string names;       // "-p,--prompt", or "MODEL" for a required positional argument.
  std::string value_name;  // For the help. Empty for a switch or a positional argument.
  std::string help;
  std::string group;  // Its heading in the help.
  Setter set;         // Called for each occurrence. Any error is wrong usage.
  bool required = false;
  bool repeatable = false;

  bool positional() const { return names.front() != '-'; }
};

// A target keeps its value unless its flag is given. A returned Flag is valid until the next call.
class Flags {
 public:
  // The flags declared from here on are listed under `heading`.
  void Group(std::string heading) { group_ = std::move(heading); }

  Flag& Argument(std::string name, std::string help, std::string* target);
  Flag& Arguments(std::string name, std::string help, std::vector<std::string>* target);  // One or more.
  Flag& Switch(std::string names, std::string help, bool* target);
  Flag& Text(std::string names, std::string value_name, std::string help, std::optional<std::string>* target);
  Flag& Path(std::string names, std::string help, std::string* target);  // Never set to empty.
  Flag& Integer(std::string names, std::string help, int low, int high, int* target);
  Flag& Integers(std::string names, std::string help, int low, int high, std::vector<int>* target);
  Flag& TokenCount(std::string names, std::string help, int low, int high, int* target);  // Also as 32k.
  Flag& TokenCounts(std::string names, std::string help, int low, int high, std::vector<int>* target);
  Flag& Real(std::string names, std::string help, double low, double high, double* target);
  Flag& Custom(std::string names, std::string value_name, std::string help, Flag::Setter set);

  const std::vector<Flag>& all() const { return flags_; }

 private:
  std::string group_ = "Options";
  std::vector<Flag> flags_;
};

struct ModelFlags;

class Command {
 public:
  struct About {
    std::string name;
    std::string summary;
    std::vector<std::string> examples;  // Whole command lines.
  };

  virtual ~Command() = default;

  virtual About about() const = 0;

  // Ties flags to members, which hold the given values by the time of Run.
  virtual void Declare(Flags& flags) = 0;

  // Results go through Print (console.h); logs through spdlog.
  virtual absl::Status Run() = 0;

  // The model that several ranks may share, if the command can run as those.
  virtual const ModelFlags* shared_model() const { return nullptr; }
};

// Each is defined in the file of its name, and listed in main.cc.
std::unique_ptr<Command> MakeRunCommand();
std::unique_ptr<Command> MakeServeCommand();
std::unique_ptr<Command> MakeAbCommand();
std::unique_ptr<Command> MakeProbeCommand();
std::unique_ptr<Command> MakeDoctorCommand();
std::unique_ptr<Command> MakeReportCommand();
std::unique_ptr<Command> MakeBenchCommand();
std::unique_ptr<Command> MakePlanCommand();
std::unique_ptr<Command> MakeScoreCommand();
std::unique_ptr<Command> MakeTokenizeCommand();
std::unique_ptr<Command> MakeConvertCommand();
std::unique_ptr<Command> MakeSynthCommand();

// The help for a MODEL argument.
inline constexpr char kModelHelp[] = "A GGUF file, a Hugging Face folder, or hf:OWNER/NAME[:QUANT]";

}  // namespace tandem
