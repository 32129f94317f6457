#include "harness/dispatch_check.hpp"

#include <algorithm>
#include <numeric>

namespace ferry::harness {
namespace {

// What each row of the output must hold.
struct Content {
  enum class Kind : std::uint8_t { unused, padding, emptied, token };
  Kind kind = Kind::unused;
  int source = 0;
  int token = 0;
  int k = 0;
};

class DispatchCheck {
 public:
  DispatchCheck(const Scenario& scenario, const Model& model, Machine& machine, const Received& received)
      : scenario_(scenario),
        model_(model),
        machine_(machine),
        received_(received),
        route_(received.route),
        compact_(scenario.layout == Layout::compact),
        starts_(model.expert_starts(route_.slab_rows)),
        arrivals_(model.arrivals(route_.slab_rows)) {}

  void run() {
    check_counts();
    check_origins();
    list_contents();
    check_rows();
    if (scenario_.scales > 0) check_scales();
    check_labels();
  }

 private:
  void check_counts() {
    const std::vector<int>& counts = model_.expert_counts();
    expect_equal(machine_.download<int>(route_.expert_counts()), counts, "expert_counts");
    std::vector<int> ends(counts.size());
    for (std::size_t e = 0; e < counts.size(); ++e)
      ends[e] = compact_ ? starts_[e + 1] : starts_[e] + counts[e];
    expect_equal(machine_.download<int>(route_.expert_ends()), ends, "expert_ends");

    std::vector<int> rank_ends(scenario_.ranks());
    for (const Model::Arrival& arrival : arrivals_) ++rank_ends[arrival.source];
    std::partial_sum(rank_ends.begin(), rank_ends.end(), rank_ends.begin());
    expect_equal(machine_.download<int>(route_.rank_ends()), rank_ends, "rank_ends");

    const std::int64_t used = compact_ ? std::ssize(arrivals_) : starts_.back();
    const bool exact = scenario_.max_tokens == 0 || scenario_.sync;
    if (received_.rows.rows != route_.rows || route_.rows < used || (exact && route_.rows != used)) {
      throw Mismatch(fmt::format("the output has {} rows for {}", received_.rows.rows, used));
    }
  }

  void check_origins() {
    const std::size_t width = scenario_.picks + 2;
    auto max_tokens = static_cast<int>(scenario_.max_tokens);
    for (int rank = 0; rank < scenario_.ranks(); ++rank)
      max_tokens = std::max(max_tokens, scenario_.fate(rank) == Fate::absent ? 0 : scenario_.tokens(rank));
    std::vector<int> found = machine_.download<int>(route_.origins);
    std::vector<int> expected;
    for (const Model::Arrival& arrival : arrivals_) {
      const bool emptied = scenario_.fate(arrival.source) == Fate::midway;
      expected.push_back(arrival.source * max_tokens + (emptied ? 0 : arrival.token));
      expected.push_back(found.at(expected.size()));  // Ferry's own
      for (const int row : arrival.rows) expected.push_back(emptied ? -1 : row);
    }
    found.resize(arrivals_.size() * width);
    expect_equal(found, expected, "origins");
  }

  void list_contents() {
    contents_.resize(route_.rows);
    const std::vector<int>& counts = model_.expert_counts();
    for (std::size_t e = 0; !compact_ && e < counts.size(); ++e) {
      for (int row = counts[e]; row % scenario_.alignment != 0 && starts_[e] + row < starts_[e + 1]; ++row) {
        contents_.at(starts_[e] + row).kind = Content::Kind::padding;
      }
    }
    for (const Model::Arrival& arrival : arrivals_) {
      const auto kind =
          scenario_.fate(arrival.source) == Fate::present ? Content::Kind::token : Content::Kind::emptied;
      for (int k = 0; k < scenario_.picks; ++k) {
        if (arrival.rows[k] >= 0) contents_.at(arrival.rows[k]) = {kind, arrival.source, arrival.token, k};
      }
    }
  }

  [[nodiscard]] bool specified(std::int64_t row) const {
    const Content::Kind kind = contents_[row].kind;
    return kind == Content::Kind::padding ? scenario_.zero_padding : kind != Content::Kind::unused;
  }

  void check_rows() {
    const std::int64_t bytes = scenario_.row_bytes();
    const std::int64_t batch = std::max<std::int64_t>(1, (std::int64_t{8} << 20) / bytes);
    const std::vector<std::byte> zeros(bytes);
    for (std::int64_t first = 0; first < route_.rows;) {
      std::int64_t end = first;
      while (end < route_.rows && end - first < batch && specified(end)) ++end;
      const auto run = machine_.read(static_cast<const std::byte*>(received_.rows.data) + first * bytes,
                                     (end - first) * bytes);
      for (std::int64_t row = first; row < end; ++row) {
        const Content& content = contents_[row];
        const bool real = content.kind == Content::Kind::token;
        expect_bytes(run.subspan((row - first) * bytes, bytes),
                     real ? model_.row(content.source, content.token) : zeros, "row", row);
      }
      for (first = end; first < route_.rows && !specified(first);) ++first;
    }
  }

  // Where element `column` of a row's scales is stored.
  [[nodiscard]] std::int64_t scale_index(std::int64_t row, std::int64_t column) const {
    if (scenario_.scale_order == ScaleOrder::row_major) return row * scenario_.scales + column;
    const std::int64_t run = scenario_.layout == Layout::slabs ? route_.slab_rows : route_.rows;
    const std::int64_t slab = row / run;
    const std::int64_t place = row % run;
    if (scenario_.scale_order == ScaleOrder::column_major)
      return (slab * scenario_.scales + column) * ((run + 3) / 4 * 4) + place;
    const std::int64_t tile = slab * ((run + 127) / 128) + place / 128;
    return (tile * scenario_.scales + column) * 128 + place % 32 * 4 + place % 128 / 32;
  }

  void check_scales() {
    const std::int64_t size = size_of(scenario_.scale_type);
    const std::vector<std::byte> all = machine_.download<std::byte>(received_.scales);
    const std::vector<std::byte> zeros(scenario_.scale_bytes());
    std::vector<std::byte> found(scenario_.scale_bytes());
    for (std::int64_t row = 0; row < route_.rows; ++row) {
      if (!specified(row)) continue;
      for (std::int64_t i = 0; i < std::ssize(found); ++i)
        found[i] = all.at(scale_index(row, i / size) * size + i % size);
      const Content& content = contents_[row];
      const bool real = content.kind == Content::Kind::token;
      expect_bytes(found, real ? model_.scales(content.source, content.token) : zeros, "the scales of row",
                   row);
    }
  }

  void check_labels() {
    const bool slabs = scenario_.layout == Layout::slabs;
    std::vector<float> found_weights = machine_.download<float>(received_.weights);
    std::vector<std::int64_t> experts;
    std::vector<float> weights;
    for (const Content& content : contents_) {
      for (int column = 0; column < (compact_ ? scenario_.picks : 1); ++column) {
        const int k = compact_ ? column : content.k;
        const bool real = content.kind == Content::Kind::token;
        experts.push_back(real ? model_.local_id(scenario_.id(content.source, content.token, k)) : -1);
        if (!scenario_.weights) continue;
        if (slabs && content.kind == Content::Kind::unused) found_weights.at(weights.size()) = 0;
        weights.push_back(experts.back() < 0 ? 0 : model_.weight(content.source, content.token, k));
      }
    }
    expect_equal(found_weights, weights, "weights");
    if (slabs) return;
    if (compact_ && scenario_.id_type == Type::int64) {
      return expect_equal(machine_.download<std::int64_t>(received_.experts), experts, "experts");
    }
    expect_equal(machine_.download<int>(received_.experts), {experts.begin(), experts.end()}, "experts");
  }

  const Scenario& scenario_;
  const Model& model_;
  Machine& machine_;
  const Received& received_;
  const Route& route_;
  bool compact_;
  std::vector<int> starts_;
  std::vector<Model::Arrival> arrivals_;
  std::vector<Content> contents_;
};

}  // namespace

void expect_bytes(std::span<const std::byte> found, std::span<const std::byte> expected,
                  std::string_view what, std::int64_t index) {
  if (found.size() == expected.size() && std::memcmp(found.data(), expected.data(), found.size()) == 0)
    return;
  const auto at =
      std::mismatch(found.begin(), found.end(), expected.begin(), expected.end()).first - found.begin();
  throw Mismatch(fmt::format("{} {} is wrong from byte {} of {}", what, index, at, expected.size()));
}

void check_dispatch(const Scenario& scenario, const Model& model, Machine& machine,
                    const Received& received) {
  DispatchCheck(scenario, model, machine, received).run();
}

}  // namespace ferry::harness
