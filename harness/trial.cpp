#include "harness/trial.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include "harness/dispatch_check.hpp"

namespace ferry::harness {
namespace {

constexpr std::byte kNan{0xff};

}  // namespace

Trial::Trial(Scenario scenario, Group& group, Machine& machine)
    : scenario_(std::move(scenario)),
      group_(group),
      machine_(machine),
      rank_(group.rank()),
      model_(make_model()) {
  tokens_.rows = upload_rows(scenario_.row_type, scenario_.tokens(rank_), scenario_.hidden,
                             [&](int token) { return model_->row(rank_, token); });
  if (scenario_.scales > 0) upload_scales();
  if (scenario_.weights)
    tokens_.weights = upload_by_pick([&](int token, int k) { return model_->weight(rank_, token, k); });
  upload_picks();
  routing_.experts = scenario_.id_type == Type::byte ? 0 : scenario_.experts;
  if (!scenario_.owners.empty()) routing_.placement = group.place(scenario_.owners);
  routing_.layout = scenario_.layout;
  routing_.alignment = scenario_.alignment;
  routing_.max_tokens = scenario_.max_tokens;
  routing_.max_rows = scenario_.max_rows;
  routing_.sync = scenario_.sync;
  outputs_ = {.zero_padding = scenario_.zero_padding, .scale_order = scenario_.scale_order};
  prepare_sum();
}

std::unique_ptr<Model> Trial::make_model() const {
  return std::make_unique<Model>(scenario_, rank_,
                                 scenario_.once_a_node ? group_.nodes() : std::vector<int>());
}

template <class T>
View Trial::upload(const std::vector<T>& values, Type type, std::int64_t rows, std::int64_t columns) {
  return inputs_.emplace_back(machine_.upload(values, type, rows, columns));
}

View Trial::upload_rows(Type type, int rows, int columns,
                        const std::function<std::span<const std::byte>(int)>& row) {
  const std::int64_t stride = columns + scenario_.row_gap;
  std::vector<std::byte> bytes(rows * stride * size_of(type), kNan);
  for (int i = 0; i < rows; ++i) {
    const std::span<const std::byte> source = row(i);
    std::copy(source.begin(), source.end(), bytes.begin() + i * stride * size_of(type));
  }
  View view = upload(bytes, type, rows, stride);
  view.columns = columns;
  return view;
}

View Trial::upload_by_pick(const std::function<float(int, int)>& value) {
  std::vector<float> values;
  for (int token = 0; token < scenario_.tokens(rank_); ++token) {
    for (int k = 0; k < scenario_.picks; ++k) values.push_back(value(token, k));
  }
  return upload(values, Type::float32, scenario_.tokens(rank_), scenario_.picks);
}

void Trial::upload_scales() {
  const int tokens = scenario_.tokens(rank_);
  const Type type = scenario_.scale_type;
  if (scenario_.scale_order == ScaleOrder::row_major) {
    tokens_.scales =
        upload_rows(type, tokens, scenario_.scales, [&](int token) { return model_->scales(rank_, token); });
    return;
  }
  std::vector<std::byte> bytes;
  for (std::size_t column = 0; column < static_cast<std::size_t>(scenario_.scales); ++column) {
    for (int token = 0; token < tokens; ++token) {
      const auto element = model_->scales(rank_, token).subspan(column * size_of(type), size_of(type));
      bytes.insert(bytes.end(), element.begin(), element.end());
    }
  }
  tokens_.scales = {
      upload(bytes, type, scenario_.scales, tokens).data, type, tokens, scenario_.scales, 1, tokens};
}

void Trial::upload_picks() {
  const std::vector<std::int64_t>& ids = scenario_.ids[rank_];
  std::vector<std::byte> bytes;
  for (const std::int64_t id : ids) {
    const std::int64_t value = scenario_.id_type == Type::byte ? static_cast<std::int64_t>(id >= 0) : id;
    const auto low_bytes = std::as_bytes(std::span(&value, 1)).first(size_of(scenario_.id_type));
    bytes.insert(bytes.end(), low_bytes.begin(), low_bytes.end());
  }
  routing_.picks = upload(bytes, scenario_.id_type, scenario_.tokens(rank_), scenario_.picks);
}

void Trial::prepare_sum() {
  const int tokens = scenario_.tokens(rank_);
  const int columns = scenario_.sum_columns();
  sum_.out = inputs_.emplace_back(machine_.array(scenario_.sum_type, tokens, columns + scenario_.row_gap));
  sum_.out.columns = columns;
  for (int which = 0; which < scenario_.biases; ++which) {
    sum_.biases.at(which) = upload_rows(scenario_.sum_type, tokens, columns,
                                        [&](int token) { return model_->bias(token, which); });
  }
  if (scenario_.weighting == Weighting::at_source) {
    sum_.weights = upload_by_pick([&](int token, int k) { return model_->result_weight(rank_, token, k); });
  }
  if (scenario_.pick_values)
    sum_.pick_values = inputs_.emplace_back(machine_.array(Type::float32, tokens, scenario_.picks));
  sum_.round_once = scenario_.round_once;
  spoil_sum();
}

void Trial::expect(int rank, Fate fate) {
  if (std::exchange(scenario_.fates[rank], fate) != fate) model_ = make_model();
}

void Trial::check(const Received& received) const { check_dispatch(scenario_, *model_, machine_, received); }

void Trial::run_experts(const Route& route, bool in_pool) {
  const bool compact = scenario_.layout == Layout::compact;
  const std::int64_t value_columns = compact ? scenario_.picks : 1;
  const std::int64_t row_bytes = scenario_.sum_bytes();
  std::vector<std::span<const std::byte>> rows(route.rows);
  std::vector<float> weights(route.rows, std::numeric_limits<float>::quiet_NaN());
  std::vector<float> values(route.rows * value_columns, std::numeric_limits<float>::quiet_NaN());
  for (const Model::Arrival& arrival : model_->arrivals(route.slab_rows)) {
    for (int k = 0; k < scenario_.picks; ++k) {
      const int row = arrival.rows[k];
      if (row < 0) continue;
      rows.at(row) = model_->result(arrival.source, arrival.token, k);
      weights[row] = model_->result_weight(arrival.source, arrival.token, k);
      values[row * value_columns + (compact ? k : 0)] = model_->pick_value(arrival.source, arrival.token, k);
    }
  }

  const Type type = scenario_.sum_type;
  const int columns = scenario_.sum_columns();
  results_ = {in_pool ? group_.allocate(type, route.rows, columns, machine_.stream())
                      : machine_.array(type, route.rows, columns)};
  auto* const base = static_cast<std::byte*>(results_[0].data);
  machine_.fill(base, kNan, route.rows * row_bytes);
  // Most of a worst-case output is unused, so only the runs of real rows are uploaded.
  constexpr std::size_t kRunBytes = std::size_t{16} << 20;
  std::vector<std::byte> run;
  for (std::int64_t row = 0; row < route.rows; ++row) {
    run.insert(run.end(), rows[row].begin(), rows[row].end());
    if (!run.empty() && (row + 1 == route.rows || rows[row + 1].empty() || run.size() > kRunBytes)) {
      machine_.write(base + (row + 1) * row_bytes - run.size(), run);
      run.clear();
    }
  }

  expert_rows_ = {.rows = results_[0]};
  if (scenario_.weighting == Weighting::at_expert) {
    expert_rows_.weights = results_.emplace_back(machine_.upload(weights, Type::float32, route.rows, 1));
  }
  if (scenario_.pick_values) {
    expert_rows_.pick_values =
        results_.emplace_back(machine_.upload(values, Type::float32, route.rows, value_columns));
  }
}

void Trial::check_sum() {
  const int tokens = scenario_.tokens(rank_);
  const std::int64_t stride = sum_.out.row_stride * size_of(scenario_.sum_type);
  const std::span<const std::byte> out = machine_.read(sum_.out.data, tokens * stride);
  for (int token = 0; token < tokens; ++token) {
    std::vector<std::byte> expected = model_->sum(token, true);
    if (!std::ranges::equal(expected, out.subspan(token * stride, expected.size())))
      expected = model_->sum(token);
    expected.resize(stride, kNan);  // the gap is not Ferry's to write
    expect_bytes(out.subspan(token * stride, stride), expected, "the sum of token", token);
  }
  if (sum_.pick_values) {
    std::vector<float> expected;
    for (int token = 0; token < tokens; ++token) {
      for (int k = 0; k < scenario_.picks; ++k) {
        expected.push_back(
            model_->answered(scenario_.id(rank_, token, k)) ? model_->pick_value(rank_, token, k) : 0);
      }
    }
    expect_equal(machine_.download<float>(*sum_.pick_values), expected, "pick_values");
  }
  spoil_sum();
}

void Trial::spoil_sum() {
  for (const View& view : {sum_.out, sum_.pick_values.value_or(View{})}) {
    machine_.fill(view.data, kNan, view.rows * view.row_stride * size_of(view.type));
  }
}

Received Trial::round_trip(const Launch& launch, bool experts_in_pool) {
  Received received = group_.dispatch(tokens_, routing_, launch, outputs());
  try {
    check(received);
    run_experts(received.route, experts_in_pool);
    group_.combine(expert_rows_, received.route, sum_, launch);
    check_sum();
  } catch (const Mismatch&) {
    group_.check();  // A call that failed leaves wrong data, and its own error says why.
    throw;
  }
  group_.check();
  return received;
}

}  // namespace ferry::harness
