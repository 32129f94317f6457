// The results as a table, and as JSON.
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "bench/results.hpp"

namespace ferry::bench {
namespace {

double mebibytes(std::size_t bytes) { return static_cast<double>(bytes) / (1U << 20U); }
double gigabytes_per_second(const Line& line) {
  return static_cast<double>(line.least_bytes) / line.microseconds / 1e3;
}
double wire_gigabytes_per_second(const Line& line) {
  return static_cast<double>(line.wire_bytes) / line.microseconds / 1e3;
}
double share_of_ceiling(const Line& line, const Results& results) {
  return gigabytes_per_second(line) * 1e9 / results.copy_bytes_per_second;
}

// How many times as fast as the MPI baseline's line for the same call.
std::optional<double> speedup(const Line& line, const Results& results) {
  for (const Line& other : results.lines) {
    if (other.layout == "mpi" && line.layout != "mpi" && line.call.starts_with(other.call)) {
      return other.microseconds / line.microseconds;
    }
  }
  return std::nullopt;
}

}  // namespace

std::string as_table(const Workload& w, const Results& results) {
  const bool gpu = results.gpus > 0;
  std::string text = fmt::format(
      "{}: {} ranks x {} tokens, hidden {}, {} experts, top-{}{}{}\n{}{}, {} {} a rank, copy ceiling {:.1f} "
      "GB/s\n"
      "a rank has {:.0f} MiB of staging and up to {:.0f} MiB of pool; every element matched the "
      "reference\n\n",
      w.recording.empty() ? w.preset : w.recording + (w.layer.empty() ? "" : ", " + w.layer), w.ranks,
      w.tokens, w.hidden, w.experts, w.picks, w.skew > 1 ? fmt::format(", skew {:g}", w.skew) : "",
      w.graph ? ", as a graph" : "", gpu ? fmt::format("{} x ", results.gpus) : "", results.hardware,
      results.sms, gpu ? "SMs" : "threads", results.copy_bytes_per_second / 1e9,
      mebibytes(results.memory.staging), mebibytes(results.memory.pool_mapped));
  const bool compared = results.lines.back().layout == "mpi";
  text += fmt::format("{:<9} {:<22} {:>10} {:>8} {:>8} {:>9}{}\n", "layout", "call", "us", "GB/s", "ceiling",
                      "link MB", compared ? "  over MPI" : "");
  for (const Line& line : results.lines) {
    const std::optional<double> ratio = speedup(line, results);
    text += fmt::format("{:<9} {:<22} {:>10.1f} {:>8.1f} {:>7.0f}% {:>9.1f}{}\n", line.layout, line.call,
                        line.microseconds, gigabytes_per_second(line), 100 * share_of_ceiling(line, results),
                        static_cast<double>(line.link_bytes) / 1e6,
                        ratio ? fmt::format("{:>9.2f}x", *ratio) : "");
  }
  if (const std::optional<RawWire>& raw = results.wire) {
    text += fmt::format(
        "\nlibfabric's {} by itself: {:.2f} GB/s both ways together, {:.1f} us one way, and {:.1f} with 8 "
        "KiB\n",
        raw->provider, raw->gigabytes_per_second, raw->one_way_microseconds,
        raw->one_way_microseconds_of_8_kib);
  }
  for (const Line& line : results.lines) {
    if (line.wire_bytes == 0) continue;
    text += fmt::format("{:<9} {:<22} {:>8.2f} GB/s between nodes\n", line.layout, line.call,
                        wire_gigabytes_per_second(line));
  }
  return text;
}

std::string as_json(const Workload& w, const Results& results) {
  nlohmann::ordered_json json{{"preset", w.preset},
                              {"recording", w.recording},
                              {"layer", w.layer},
                              {"ranks", w.ranks},
                              {"tokens", w.tokens},
                              {"hidden", w.hidden},
                              {"experts", w.experts},
                              {"topk", w.picks},
                              {"groups", w.groups},
                              {"top_groups", w.top_groups},
                              {"skew", w.skew},
                              {"graph", w.graph},
                              {"hardware", results.hardware},
                              {"gpus", results.gpus},
                              {"sms", results.sms},
                              {"copy_ceiling_gb_s", results.copy_bytes_per_second / 1e9},
                              {"staging_bytes", results.memory.staging},
                              {"pool_bytes", results.memory.pool_mapped}};
  if (const std::optional<RawWire>& raw = results.wire)
    json["libfabric"] = {{"provider", raw->provider},
                         {"gb_s", raw->gigabytes_per_second},
                         {"one_way_us", raw->one_way_microseconds},
                         {"one_way_us_8_kib", raw->one_way_microseconds_of_8_kib}};
  for (const Line& line : results.lines) {
    nlohmann::ordered_json entry{{"layout", line.layout},
                                 {"call", line.call},
                                 {"us", line.microseconds},
                                 {"gb_s", gigabytes_per_second(line)},
                                 {"share_of_ceiling", share_of_ceiling(line, results)},
                                 {"least_bytes", line.least_bytes},
                                 {"link_bytes", line.link_bytes},
                                 {"wire_bytes", line.wire_bytes}};
    if (const std::optional<double> ratio = speedup(line, results)) entry["over_mpi"] = *ratio;
    json["results"].push_back(std::move(entry));
  }
  return json.dump(2) + "\n";
}

}  // namespace ferry::bench
