#include <remat/cli/command_line.h>

#include <remat/base/atomic_file.h>

#include <absl/flags/parse.h>
#include <absl/flags/reflection.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <iostream>
#include <map>

#include <remat/cli/budget_flag.h>

namespace remat::cli {
namespace {

void print_help(const Usage& usage) {
  const auto file_name = [](const std::string& path) { return std::filesystem::path(path).filename(); };
  std::map<std::string, std::string> lines;
  for (const auto& [name, flag] : absl::GetAllFlags()) {
    const std::filesystem::path source = file_name(flag->Filename());
    if (source != file_name(usage.source_file) && source != file_name(usage.shared_source_file)) continue;
    const std::string fallback = flag->DefaultValue();
    const bool shown = !fallback.empty() && fallback != "false";
    lines[absl::StrReplaceAll(name, {{"_", "-"}})] = flag->Help() + (shown ? " (default: " + fallback + ")" : "");
  }
  lines["help"] = "show this text";
  std::cout << usage.synopsis << "\n\n";
  for (const auto& [name, help] : lines) std::cout << absl::StrFormat("  --%-18s%s\n", name, help);
}

std::string message_of(const std::exception& error) {
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) return "the host is out of memory";
  const bool is_about_budget =
      dynamic_cast<const OutOfMemory*>(&error) != nullptr || dynamic_cast<const DoesNotFit*>(&error) != nullptr;
  const std::string budget = flag_if_any("budget");
  const std::string question = is_about_budget ? unit_question(budget) : "";
  return error.what() + (question.empty() ? "" : "\n--budget " + budget + " counts bytes" + question);
}

}  // namespace

int run_program(int argc, char** argv, const Usage& usage,
                const std::function<int(const std::vector<std::string>&)>& body) {
  std::signal(SIGXFSZ, SIG_IGN);  // a file size limit then fails the write, like a full disk
  std::vector<char*> arguments(argv, argv + argc);
  for (char* argument : arguments) {
    const std::string_view text = argument;
    if (text == "--help" || text == "-h") {
      print_help(usage);
      return 0;
    }
    if (text.starts_with("--")) std::replace(argument + 2, argument + std::min(text.find('='), text.size()), '-', '_');
  }
  const std::vector<char*> rest = absl::ParseCommandLine(argc, arguments.data());
  try {
    if (rest.size() - 1 > usage.positional_arguments) {
      throw std::runtime_error(std::string("unexpected argument \"") + rest.back() + "\"; see --help");
    }
    if (rest.size() - 1 < usage.positional_arguments) throw std::runtime_error("an argument is missing; see --help");
    return body({rest.begin() + 1, rest.end()});
  } catch (const std::exception& error) {
    std::cout.flush();
    std::cerr << "error: " << message_of(error) << '\n';
    return 1;
  }
}

std::string flag_if_any(const char* name) {
  const absl::CommandLineFlag* flag = absl::FindCommandLineFlag(name);
  return flag == nullptr ? "" : flag->CurrentValue();
}

void write_file(const std::string& path, const std::string& text) {
  internal::AtomicFile file(path);
  file.write(text);
  file.commit();
}

}  // namespace remat::cli
