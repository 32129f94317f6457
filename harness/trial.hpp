// One rank's part in a scenario: puts the arguments on the device, and compares every element of the results
// with the model. The caller makes the calls, so it may split them, capture them or time them.
#pragma once

#include "harness/machine.hpp"
#include "harness/model.hpp"

namespace ferry::harness {

class Trial {
 public:
  Trial(Scenario scenario, Group& group, Machine& machine);
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;

  [[nodiscard]] const Scenario& scenario() const { return scenario_; }
  [[nodiscard]] const Model& model() const { return *model_; }
  // Changes what the checks expect from now on.
  void expect(int rank, Fate fate);

  [[nodiscard]] const Tokens& tokens() const { return tokens_; }
  [[nodiscard]] const Routing& routing() const { return routing_; }
  [[nodiscard]] Outputs& outputs() { return outputs_; }
  // Throws `Mismatch` at the first wrong element.
  void check(const Received& received) const;

  // Makes what the experts return along `route`, in the pool or in ordinary memory. Unused rows hold NaN.
  void run_experts(const Route& route, bool in_pool);
  [[nodiscard]] const ExpertRows& expert_rows() const { return expert_rows_; }
  [[nodiscard]] const Sum& sum() const { return sum_; }
  // Also spoils the output, so that the next combine has to write it again.
  void check_sum();

  // A checked dispatch, and then a checked combine.
  Received round_trip(const Launch& launch, bool experts_in_pool = false);

 private:
  [[nodiscard]] std::unique_ptr<Model> make_model() const;
  // Rows that `row(index)` gives, with the scenario's gap between them.
  View upload_rows(Type type, int rows, int columns,
                   const std::function<std::span<const std::byte>(int)>& row);
  template <class T>
  View upload(const std::vector<T>& values, Type type, std::int64_t rows, std::int64_t columns);
  View upload_by_pick(const std::function<float(int token, int k)>& value);
  void upload_scales();
  void upload_picks();
  void prepare_sum();
  void spoil_sum();

  Scenario scenario_;
  Group& group_;
  Machine& machine_;
  int rank_;
  std::unique_ptr<Model> model_;
  std::vector<Array> inputs_;
  std::vector<Array> results_;
  Tokens tokens_;
  Routing routing_;
  Outputs outputs_;
  ExpertRows expert_rows_;
  Sum sum_;
};

}  // namespace ferry::harness
