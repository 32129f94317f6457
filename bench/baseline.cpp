// Runs the programs that Ferry is compared with, and reads what they print.
#include <fmt/format.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "bench/results.hpp"

namespace ferry::bench {
namespace {

// What the command printed, or nothing if it could not be started.
std::optional<std::string> output_of(std::vector<std::string> command) {
  std::vector<char*> words;
  words.reserve(command.size() + 1);
  for (std::string& word : command) words.push_back(word.data());
  words.push_back(nullptr);

  std::array<int, 2> ends{};
  if (::pipe(ends.data()) != 0) return std::nullopt;
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  pid_t child = 0;
  const int error = ::posix_spawnp(&child, words[0], &actions, nullptr, words.data(), environ);
  ::posix_spawn_file_actions_destroy(&actions);
  ::close(ends[1]);

  std::string output;
  std::array<char, 4096> chunk{};
  for (ssize_t size = 0; (size = ::read(ends[0], chunk.data(), chunk.size())) > 0;)
    output.append(chunk.data(), size);
  ::close(ends[0]);
  if (error != 0) return std::nullopt;
  int status = 0;
  ::waitpid(child, &status, 0);
  if (status != 0) throw std::runtime_error(command[0] + " failed; --no-baseline leaves it out");
  return output;
}

std::filesystem::path beside_this_program(const char* name) {
  return std::filesystem::read_symlink("/proc/self/exe").replace_filename(name);
}

}  // namespace

std::optional<RawWire> measure_wire() {
  const std::optional<std::string> output = output_of({beside_this_program("ferry-bench-wire")});
  if (!output) return std::nullopt;
  const nlohmann::json json = nlohmann::json::parse(*output);
  return RawWire{json.at("provider"), json.at("gb_s"), json.at("one_way_us"), json.at("one_way_us_8_kib")};
}

std::vector<Line> run_baseline(const Workload& workload, std::span<char*> arguments) {
  // Open MPI's; other launchers ignore them. There is one thread so far.
  for (const char* name :
       {"OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "OMPI_MCA_rmaps_base_oversubscribe"}) {
    ::setenv(name, "1", 0);  // NOLINT(concurrency-mt-unsafe)
  }
  if (workload.node_size > 0) {
    // It cannot be told of nodes that one machine plays, so all of its pairs talk over TCP.
    const std::array<std::array<const char*, 2>, 3> over_tcp{
        {{"OMPI_MCA_pml", "ob1"}, {"OMPI_MCA_btl", "tcp,self"}, {"OMPI_MCA_btl_tcp_if_include", "lo"}}};
    for (const auto& [name, value] : over_tcp) ::setenv(name, value, 0);  // NOLINT(concurrency-mt-unsafe)
  }
  ::setenv("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe", 0);  // NOLINT(concurrency-mt-unsafe)

  const std::filesystem::path program = beside_this_program("ferry-bench-mpi");
  std::vector<std::string> command{"mpirun", "-n", std::to_string(workload.ranks), program};
  command.insert(command.end(), arguments.begin(), arguments.end());
  const std::optional<std::string> output =
      std::filesystem::exists(program) ? output_of(command) : std::nullopt;
  if (!output) {
    fmt::print(stderr, "ferry-bench: no baseline, as MPI is not installed or was not when this was built\n");
    return {};
  }
  std::vector<Line> lines;
  for (const nlohmann::json& line : nlohmann::json::parse(output->substr(output->rfind("[{")))) {
    lines.push_back({"mpi", line.at("call"), line.at("us"), line.at("least_bytes"), line.at("link_bytes")});
  }
  return lines;
}

}  // namespace ferry::bench
