// The baseline on the CPU: sort the picks by expert, MPI_Alltoallv the rows, and back again.
//
// It is given every advantage: its buffers are made once, and the receiver does not regroup by expert.
#include <fmt/format.h>
#include <mpi.h>

#include <cstring>
#include <nlohmann/json.hpp>
#include <numeric>

#include "bench/results.hpp"
#include "harness/dispatch_check.hpp"
#include "harness/numbers.hpp"

namespace ferry::bench {
namespace {

#ifdef __x86_64__
#define VECTORIZED __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#else
#define VECTORIZED
#endif

VECTORIZED void add_bfloat16(float* total, const std::uint16_t* row, int count) {
  for (int i = 0; i < count; ++i) total[i] += harness::value_of(row[i], Type::bfloat16);
}

VECTORIZED void round_bfloat16(std::uint16_t* out, const float* total, int count) {
  for (int i = 0; i < count; ++i)
    out[i] = static_cast<std::uint16_t>(harness::bits_of(total[i], Type::bfloat16));
}

// The counts and offsets of one side of an exchange, in rows.
struct Side {
  explicit Side(int ranks) : counts(ranks), offsets(ranks) {}
  int settle() {
    std::exclusive_scan(counts.begin(), counts.end(), offsets.begin(), 0);
    return offsets.back() + counts.back();
  }
  std::vector<int> counts;
  std::vector<int> offsets;
};

void exchange(const std::vector<std::byte>& from, const Side& sending, std::vector<std::byte>& to,
              const Side& receiving, int row_bytes) {
  MPI_Datatype row{};
  MPI_Type_contiguous(row_bytes, MPI_BYTE, &row);
  MPI_Type_commit(&row);
  MPI_Alltoallv(from.data(), sending.counts.data(), sending.offsets.data(), row, to.data(),
                receiving.counts.data(), receiving.offsets.data(), row, MPI_COMM_WORLD);
  MPI_Type_free(&row);
}

class Baseline {
 public:
  Baseline(const harness::Scenario& scenario, int rank)
      : scenario_(scenario),
        model_(scenario, rank),
        rank_(rank),
        ids_(scenario.ids[rank]),
        row_bytes_(scenario.row_bytes() + scenario.scale_bytes()),
        mine_(scenario.ranks()),
        theirs_(scenario.ranks()),
        places_(ids_.size()),
        sorted_(ids_.size() * row_bytes_),
        returned_(ids_.size() * scenario.sum_bytes()),
        sums_(static_cast<std::size_t>(scenario.tokens(rank)) * scenario.sum_bytes()) {
    for (int token = 0; token < scenario.tokens(rank); ++token) {
      for (const auto part : {model_.row(rank, token), model_.scales(rank, token)})
        tokens_.insert(tokens_.end(), part.begin(), part.end());
    }
  }

  void dispatch() {
    std::vector<int> next(scenario_.experts);
    std::fill(mine_.counts.begin(), mine_.counts.end(), 0);
    for (const std::int64_t id : ids_) {
      if (id < 0) continue;
      ++next[id];
      ++mine_.counts[model_.owner(id)];
    }
    std::exclusive_scan(next.begin(), next.end(), next.begin(), 0);
    for (std::size_t pick = 0; pick < ids_.size(); ++pick) {
      if (ids_[pick] < 0) continue;
      places_[pick] = next[ids_[pick]]++;
      std::memcpy(&sorted_[places_[pick] * row_bytes_], &tokens_[pick / scenario_.picks * row_bytes_],
                  row_bytes_);
    }
    MPI_Alltoall(mine_.counts.data(), 1, MPI_INT, theirs_.counts.data(), 1, MPI_INT, MPI_COMM_WORLD);
    mine_.settle();
    received_.resize(theirs_.settle() * row_bytes_);
    exchange(sorted_, mine_, received_, theirs_, static_cast<int>(row_bytes_));
  }

  void combine() {
    const std::size_t bytes = scenario_.sum_bytes();
    const int columns = scenario_.sum_columns();
    exchange(results_, theirs_, returned_, mine_, scenario_.sum_bytes());
    std::vector<float> total(columns);
    for (std::size_t token = 0; token * bytes < sums_.size(); ++token) {
      std::fill(total.begin(), total.end(), 0.0F);
      for (int k = 0; k < scenario_.picks; ++k) {
        const std::size_t pick = token * scenario_.picks + k;
        if (ids_[pick] < 0) continue;
        add_bfloat16(total.data(), reinterpret_cast<std::uint16_t*>(&returned_[places_[pick] * bytes]),
                     columns);
      }
      round_bfloat16(reinterpret_cast<std::uint16_t*>(&sums_[token * bytes]), total.data(), columns);
    }
  }

  // Checks a round trip, and leaves the experts' rows for later combines.
  void check() {
    dispatch();
    // Rows arrive by source, then expert, then token.
    std::vector<std::tuple<int, std::int64_t, int, int>> order;
    for (const harness::Model::Arrival& arrival : model_.arrivals(0)) {
      for (int k = 0; k < scenario_.picks; ++k) {
        if (arrival.rows[k] >= 0)
          order.emplace_back(arrival.source, scenario_.id(arrival.source, arrival.token, k), arrival.token,
                             k);
      }
    }
    std::sort(order.begin(), order.end());
    for (std::int64_t row = 0; const auto& [source, expert, token, k] : order) {
      const auto found = std::span(received_).subspan(row * row_bytes_, row_bytes_);
      harness::expect_bytes(found.first(scenario_.row_bytes()), model_.row(source, token), "row", row);
      harness::expect_bytes(found.subspan(scenario_.row_bytes()), model_.scales(source, token),
                            "the scales of row", row++);
      const auto result = model_.result(source, token, k);
      results_.insert(results_.end(), result.begin(), result.end());
    }
    combine();
    for (std::int64_t token = 0; token < scenario_.tokens(rank_); ++token) {
      harness::expect_bytes(std::span(sums_).subspan(token * scenario_.sum_bytes(), scenario_.sum_bytes()),
                            model_.sum(static_cast<int>(token)), "the sum of token", token);
    }
  }

  // Rows read or written at the least, and rows that go to another rank.
  [[nodiscard]] std::array<std::int64_t, 2> rows() const {
    const std::int64_t picks = std::reduce(mine_.counts.begin(), mine_.counts.end());
    std::array<std::int64_t, 2> rows{scenario_.tokens(rank_) + picks, picks - mine_.counts[rank_]};
    MPI_Allreduce(MPI_IN_PLACE, rows.data(), 2, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
    return rows;
  }

 private:
  const harness::Scenario& scenario_;
  harness::Model model_;
  int rank_;
  const std::vector<std::int64_t>& ids_;
  std::size_t row_bytes_;
  Side mine_;
  Side theirs_;
  std::vector<std::size_t> places_;
  std::vector<std::byte> tokens_, sorted_, received_, results_, returned_, sums_;
};

double microseconds(const Workload& workload, const std::function<void()>& call) {
  std::vector<double> samples;
  for (int run = 0; run < workload.runs; ++run) {
    call();
    const double start = MPI_Wtime();
    for (int i = 0; i < workload.calls; ++i) call();
    double seconds = MPI_Wtime() - start;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    samples.push_back(1e6 * seconds / workload.calls);
  }
  return median(samples);
}

void run(const Workload& workload, int rank) {
  harness::Scenario scenario = scenario_of(workload);
  scenario.layout = Layout::expanded;
  scenario.round_once = true;
  Baseline baseline(scenario, rank);
  baseline.check();

  const std::array<std::int64_t, 2> rows = baseline.rows();
  nlohmann::json lines;
  const auto record = [&](const char* name, std::int64_t row_bytes, const std::function<void()>& call) {
    lines.push_back({{"call", name},
                     {"us", microseconds(workload, call)},
                     {"least_bytes", rows[0] * row_bytes},
                     {"link_bytes", rows[1] * row_bytes}});
  };
  const std::int64_t out = scenario.row_bytes() + scenario.scale_bytes();
  record("dispatch", out, [&] { baseline.dispatch(); });
  record("combine", scenario.sum_bytes(), [&] { baseline.combine(); });
  record("round trip", out + scenario.sum_bytes(), [&] {
    baseline.dispatch();
    baseline.combine();
  });
  if (rank == 0) fmt::print("{}\n", lines.dump());
}

}  // namespace
}  // namespace ferry::bench

int main(int argc, char** argv) try {
  const auto parsed = ferry::bench::parse(argc, argv);  // before MPI starts, since it may fork
  if (const int* const status = std::get_if<int>(&parsed)) return *status;
  MPI_Init(nullptr, nullptr);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  ferry::bench::run(std::get<ferry::bench::Workload>(parsed), rank);
  MPI_Finalize();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "ferry-bench-mpi: %s\n", error.what());
  return 1;
}
