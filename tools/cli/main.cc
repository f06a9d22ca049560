// The program's entry: sets up the process, parses the command line and turns errors into exit statuses.
#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <filesystem>
#include <memory>
#include <new>
#include <sstream>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "comm/link_child.h"
#include "comm/nccl_output.h"
#include "kernels/base/option.h"
#include "kernels/base/watchdog.h"
#include "models/formats/temporary_name.h"
#include "runtime/startup/dies.h"
#include "tools/cli/command.h"
#include "tools/cli/console.h"
#include "tools/cli/ranks.h"

namespace tandem {
namespace {

std::vector<std::unique_ptr<Command>> AllCommands() {
  std::vector<std::unique_ptr<Command>> commands;
  commands.push_back(MakeRunCommand());
  commands.push_back(MakeServeCommand());
  commands.push_back(MakeAbCommand());
  commands.push_back(MakeProbeCommand());
  commands.push_back(MakeDoctorCommand());
  commands.push_back(MakeReportCommand());
  commands.push_back(MakeBenchCommand());
  commands.push_back(MakePlanCommand());
  commands.push_back(MakeScoreCommand());
  commands.push_back(MakeTokenizeCommand());
  commands.push_back(MakeConvertCommand());
  commands.push_back(MakeSynthCommand());
  return commands;
}

// Names the exception in flight, if there is one, without allocating.
void ReportException() {
  try {
    if (std::current_exception()) throw;
    PrintLastWords("error: an internal fault, please report it\n");
  } catch (const std::bad_alloc&) {
    PrintLastWords("error: out of host memory; close other programs, or try a smaller model or --ctx\n");
  } catch (const std::exception& error) {
    PrintLastWords("error: an internal fault, please report it: ");
    PrintLastWords(error.what());
    PrintLastWords("\n");
  } catch (...) {
    PrintLastWords("error: an internal fault of unknown kind, please report it\n");
  }
}

// The portable package's ncurses cannot read the system's descriptions of terminals, so it comes with its
// own. This changes the environment, and so must run before any other thread.
void UseBundledTerminfo() {
  namespace fs = std::filesystem;
  std::error_code error;
  const fs::path program = fs::read_symlink("/proc/self/exe", error);
  const fs::path folder = program.parent_path() / "../lib/tandem/terminfo";
  if (!error && fs::is_directory(folder, error)) setenv("TERMINFO_DIRS", folder.c_str(), /*replace=*/1);
}

void PrepareProcess() {
  // A closed standard stream must go on failing, not become the next file that is opened.
  for (int fd = 0; fd <= STDERR_FILENO; ++fd) {
    if (fcntl(fd, F_GETFD) < 0) open("/dev/null", fd == STDIN_FILENO ? O_WRONLY : O_RDONLY);
  }
  // With these ignored, the write fails and is reported.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  std::signal(SIGBUS, [](int) {
    PrintLastWords("\nerror: a model file shrank or became unreadable while in use; try again\n");
    TemporaryName::RemoveAll();
    _exit(1);
  });
  // For exceptions on other threads, which main cannot catch.
  std::set_terminate([] {
    ReportException();
    TemporaryName::RemoveAll();
    _exit(1);
  });

  UseBundledTerminfo();
  TemporaryName::RemoveOnSignals();
  DivertOutputWhileNcclStarts(true);
  Watchdog::SetHandler(Watchdog::EndProcess);
  SetOptionPrefix("--");
  StartLog();
}

std::string Examples(const std::vector<std::string>& lines) {
  return absl::StrCat("Examples:\n  ", absl::StrJoin(lines, "\n  "));
}

// A command, and the parser's record of what was given for it.
class Subcommand {
 public:
  Subcommand(CLI::App& program, std::unique_ptr<Command> command) : command_(std::move(command)) {
    const Command::About about = command_->about();
    parser_ = program.add_subcommand(about.name, about.summary)->group("Commands");
    parser_->footer(Examples(about.examples));
    command_->Declare(flags_);
    for (const Flag& flag : flags_.all()) {
      const bool is_switch = !flag.positional() && flag.value_name.empty();
      CLI::Option* option = is_switch ? parser_->add_flag(flag.names)->disable_flag_override()
                                      : parser_->add_option(flag.names)->type_name(flag.value_name);
      if (flag.repeatable) option->take_all();
      if (flag.repeatable && flag.positional()) option->expected(1, -1)->allow_extra_args();
      options_.push_back(option->description(flag.help)->group(flag.group)->required(flag.required));
    }
  }

  bool chosen() const { return parser_->parsed(); }

  absl::Status Run() const {
    for (size_t i = 0; i < options_.size(); ++i) {
      const Flag& flag = flags_.all()[i];
      const std::string name = options_[i]->get_name();
      if (options_[i]->count() > 1 && !flag.repeatable) return UsageError(name + " is given more than once");
      for (const std::string& value : options_[i]->results()) {
        const absl::Status status = flag.set(value);
        if (status.ok()) continue;
        const std::string message(status.message());
        return UsageError(message.find(name) == std::string::npos ? absl::StrCat(name, ": ", message)
                                                                  : message);
      }
    }
    return RunOnRanks(*command_);
  }

 private:
  std::unique_ptr<Command> command_;
  Flags flags_;
  CLI::App* parser_;
  std::vector<CLI::Option*> options_;  // One for each of flags_.
};

// The arguments as CLI11 takes them: last first, and with "--flag=" split in two, since it would take the
// next argument for that flag's value.
std::vector<std::string> ReverseArguments(int argc, char** argv, const CLI::App& command) {
  const auto takes_value = [&](const std::string& name) {
    const CLI::Option* option = name[0] == '-' ? command.get_option_no_throw(name) : nullptr;
    return option != nullptr && option->get_expected_min() > 0;
  };
  std::vector<std::string> arguments;
  for (int i = 1; i < argc; ++i) {
    const std::string argument = argv[i];
    const std::string name = argument.substr(0, argument.find('='));
    arguments.push_back(argument);
    if (!takes_value(name)) continue;
    if (argument == name && i + 1 < argc) {
      arguments.emplace_back(argv[++i]);
    } else if (argument == name + "=") {
      arguments.back() = name;
      arguments.emplace_back();
    }
  }
  std::reverse(arguments.begin(), arguments.end());
  return arguments;
}

// Sets `help` to the command line that explains a wrong usage.
absl::Status Dispatch(int argc, char** argv, std::string& help) {
  CLI::App program("Runs one language model across the dies of a Tesla K80, other NVIDIA GPUs or the CPU.",
                   "tandem");
  program.set_version_flag("--version", "tandem " TANDEM_VERSION, "Print the version and exit");
  program.require_subcommand(0, 1);
  program.get_formatter()->label("SUBCOMMAND", "COMMAND");
  program.get_formatter()->label("Positionals", "Arguments");

  std::vector<Subcommand> subcommands;
  std::vector<std::string> names;
  std::vector<std::string> examples;
  for (std::unique_ptr<Command>& command : AllCommands()) {
    names.push_back(command->about().name);
    examples.push_back(command->about().examples.at(0));
    subcommands.emplace_back(program, std::move(command));
  }
  program.footer(Examples(examples) + "\n\n'tandem COMMAND --help' lists a command's flags.");

  const std::string first = argc > 1 ? argv[1] : "";
  const std::string choices = "; the commands are " + absl::StrJoin(names, ", ");
  const CLI::App* command = &program;
  if (std::find(names.begin(), names.end(), first) != names.end()) {
    command = program.get_subcommand(first);
    help = "tandem " + first + " --help";
  } else if (!first.empty() && first.front() != '-') {
    return UsageError("'" + first + "' is not a command" + choices);
  }

  try {
    program.parse(ReverseArguments(argc, argv, *command));
  } catch (const CLI::Success& request) {  // For the help or the version.
    std::ostringstream text;
    program.exit(request, text, text);
    return Print(text.str());
  } catch (const CLI::ParseError& error) {
    return UsageError(error.what());
  }
  // A server must go on while nobody reads its log. Other commands keep their two streams in step.
  if (first == "serve") PrintAsideInBackground();
  for (const Subcommand& subcommand : subcommands) {
    if (subcommand.chosen()) return subcommand.Run();
  }
  return UsageError("no command is given" + choices);
}

int Main(int argc, char** argv) {
  PrepareProcess();
  constexpr char kTestLink[] = "--test-link";
  if (argc == 3 && std::string_view(argv[1]) == kTestLink) return Print(AnswerLinkTest(argv[2])).ok() ? 0 : 1;
  SetLinkTestCommand({"/proc/self/exe", kTestLink});
  std::string help = "tandem --help";
  absl::Status status = Dispatch(argc, argv, help);
  if (status.ok()) status = FinishRanks();
  if (status.ok()) return 0;
  spdlog::error("{}", std::string{status.message()});
  if (!IsUsageError(status)) return 1;
  PrintAside("See '" + help + "'.\n");
  return 2;
}

}  // namespace
}  // namespace tandem

int main(int argc, char** argv) {
  int status = 1;
  try {
    status = tandem::Main(argc, argv);
    tandem::FinishPrintingAside();
    std::fflush(nullptr);
    // Never destroyed: CUDA's own clean-up comes after this function.
    [[maybe_unused]] static const auto* const watchdog =
        new tandem::Watchdog(absl::Minutes(1), "exiting", tandem::Watchdog::kDriverHung);
  } catch (...) {
    tandem::FinishPrintingAside();
    tandem::ReportException();
  }
  if (status != 0) tandem::AbortRanks(status);
  return status;
}
