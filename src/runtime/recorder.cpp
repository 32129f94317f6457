#include "runtime/recorder.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "os/files.hpp"
#include "runtime/messages.hpp"

namespace ferry::runtime {
namespace {

using Json = nlohmann::ordered_json;

Json json_of(const Timeout& failure, const TimeoutRecord& record) {
  Json missing = Json::array();
  for (const MissingRank& rank : record.missing) {
    missing.push_back({{"rank", rank.rank},
                       {"liveness", name_of(rank.liveness)},
                       {"node", rank.node},
                       {"victim", rank.victim},
                       {"activity", rank.activity},
                       {"counter", rank.counter},
                       {"expected", rank.expected},
                       {"seen", rank.seen}});
  }
  return {{"message", failure.what()},
          {"operation", record.operation},
          {"sequence", record.sequence},
          {"lane", record.lane},
          {"phase", record.phase},
          {"file", record.file},
          {"line", record.line},
          {"waited_ns", record.waited.count()},
          {"limit_ns", record.limit.count()},
          {"masked", record.masked},
          {"missing", missing}};
}

Json json_of(const core::Flight& flight, i32 lane) {
  return {{"lane", lane},
          {"era", core::era_of(flight.sequence)},
          {"sequence", core::number_of(flight.sequence)},
          {"operation", name_of(static_cast<core::Operation>(flight.operation))},
          {"tokens", flight.tokens},
          {"start_ns", flight.start_ns},
          {"waited_ns", flight.waited_ns},
          {"headed_ns", flight.headed_ns},
          {"end_ns", flight.end_ns}};
}

}  // namespace

template <class T>
std::vector<T> Recorder::read(void* from, std::size_t count) const {
  static_assert(std::is_trivially_copyable_v<T> && sizeof(T) % sizeof(u64) == 0);
  std::vector<u64> words(count * sizeof(T) / sizeof(u64));
  backend_->peek(words, static_cast<u64*>(from));
  std::vector<T> values(count);
  std::memcpy(static_cast<void*>(values.data()), words.data(), std::span(words).size_bytes());
  return values;
}

std::vector<Traffic> Recorder::traffic() const {
  static_assert(sizeof(Traffic) == sizeof(core::LinkCounters));
  return read<Traffic>(first_.traffic, first_.ranks);
}

// What matters most comes first, in case the file is cut short.
std::filesystem::path Recorder::dump(const std::filesystem::path& directory, const Timeout* failure) const {
  const std::string group = fmt::format("{:016x}", group_);
  const TimeoutRecord* const record = failure != nullptr ? failure->record() : nullptr;
  Json json{{"format", "ferry flight recorder"},
            {"version", 1},
            {"group", group},
            {"rank", first_.rank},
            {"ranks", first_.ranks},
            {"pid", ::getpid()},
            {"failure", record != nullptr ? json_of(*failure, *record) : Json()}};
  for (const Traffic& peer : traffic()) json["waited_ns"].push_back(peer.waited_ns);

  std::vector<u64> picks = read<u64>(first_.expert_picks, kMaxExperts);
  while (!picks.empty() && picks.back() == 0) picks.pop_back();
  json["expert_picks"] = picks;

  Json& calls = json["calls"] = Json::array();
  for (i32 lane = 0; lane < first_.count; ++lane) {
    std::vector<core::Flight> flights = read<core::Flight>(&first_.state[lane].log, core::FlightLog::kCalls);
    std::ranges::sort(flights, {}, &core::Flight::sequence);
    for (const core::Flight& flight : flights) {
      if (flight.sequence != 0) calls.push_back(json_of(flight, lane));
    }
  }
  std::filesystem::path path =
      std::filesystem::absolute(directory / fmt::format("ferry-{}-rank-{}.json", group, first_.rank));
  os::write_file(path, json.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n', os::Readers::anyone);
  return path;
}

}  // namespace ferry::runtime
