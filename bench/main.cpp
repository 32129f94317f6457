#include <fmt/format.h>

#include "bench/results.hpp"

int main(int argc, char** argv) try {
  using namespace ferry;
  const auto parsed = bench::parse(argc, argv);
  if (const int* const status = std::get_if<int>(&parsed)) return *status;
  const auto& workload = std::get<bench::Workload>(parsed);

  std::vector<bench::Line> baseline;
  if (workload.baseline) baseline = bench::run_baseline(workload, std::span(argv, argc).subspan(1));
  const auto wire = workload.raw_wire ? bench::measure_wire() : std::nullopt;

  const harness::Scenario scenario = bench::scenario_of(workload);
  const auto run = [&](const Membership& membership) {
    bench::Results results = bench::measure(workload, scenario, membership);
    results.wire = wire;
    results.lines.insert(results.lines.end(), baseline.begin(), baseline.end());
    if (membership.rank == 0)
      fmt::print("{}", (workload.json ? bench::as_json : bench::as_table)(workload, results));
    return true;
  };
  const bool ok = workload.rendezvous.empty()
                      ? harness::launch(workload.ranks, workload.spawn, run)
                      : run(rendezvous(workload.rendezvous, workload.rank, workload.ranks));
  return ok ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "ferry-bench: %s\n", error.what());
  return 1;
}
