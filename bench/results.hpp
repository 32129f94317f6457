// What a run measured.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "bench/workload.hpp"

namespace ferry::bench {

// Bytes are those of all ranks together, for one call.
struct Line {
  std::string layout;
  std::string call;
  double microseconds = 0;
  std::int64_t least_bytes = 0;  // each input read once, and each output written once
  std::int64_t link_bytes = 0;   // rows and scales that went from one rank to another
  std::int64_t wire_bytes = 0;   // those of them that went to another node
};

// What libfabric does by itself, with both sides writing.
struct RawWire {
  std::string provider;
  double gigabytes_per_second = 0;
  double one_way_microseconds = 0;
  double one_way_microseconds_of_8_kib = 0;
};

struct Results {
  std::string hardware;
  int gpus = 0;
  int sms = 0;
  double copy_bytes_per_second = 0;  // read plus written, with all ranks copying at once
  MemoryUse memory;                  // the most of any rank
  std::vector<Line> lines;
  std::optional<RawWire> wire;
};

inline double median(std::vector<double> samples) {
  std::sort(samples.begin(), samples.end());
  return samples[samples.size() / 2];
}

// Collective. Throws if any element is wrong.
Results measure(const Workload& workload, const harness::Scenario& scenario, const Membership& membership);

// The MPI baseline's lines, run with this program's own arguments. None if MPI is not installed.
std::vector<Line> run_baseline(const Workload& workload, std::span<char*> arguments);

// Nothing if its program is not beside this one.
std::optional<RawWire> measure_wire();

std::string as_table(const Workload& workload, const Results& results);
std::string as_json(const Workload& workload, const Results& results);

}  // namespace ferry::bench
