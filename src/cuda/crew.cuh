// A block as a crew of the protocol, and a warp as an agent. See core/frame.hpp.
#pragma once

#include "core/relay_roles.hpp"
#include "cuda/mover.cuh"
#include "cuda/plan.cuh"
#include "cuda/threads.cuh"

namespace ferry::gpu {

template <bool kBulk>
class Agent : public Warp {
 public:
  using Idler = gpu::Idler;
  static constexpr i32 kStepsATurn = 1;
  static constexpr core::Reuse kReadBack = core::Reuse::soon;

  __device__ Agent(Team team, i32 legs) : desk_(team.desk(), legs, team.streams()), mover_(team) {}

  [[nodiscard]] __device__ i32 batch() const { return mover_.team().batch(); }
  [[nodiscard]] __device__ const core::Desk& desk() const { return desk_; }
  __device__ Mover<kBulk>& mover() { return mover_; }
  __device__ static void meter(u64& counter, u64 more) { core::add_relaxed(counter, more); }

 private:
  core::Desk desk_;
  Mover<kBulk> mover_;
};

template <i32 kThreads, bool kBulk>
class Crew : public Threads<kThreads> {
 public:
  using Threads<kThreads>::block;
  using Threads<kThreads>::blocks;
  using Threads<kThreads>::tables;

  __device__ explicit Crew(const Geometry& geometry) : geometry_(geometry) {}

  template <class Call, class Job>
  __device__ __forceinline__ static void by_clerks(const Call& /*call*/, Job job) {
    Threads<kClerks<Call>, kThreads - kClerks<Call>> clerks;
    if (!is_clerk<Call>()) return;
    job(clerks);
    Warp::converge();
  }

  __device__ static void drain() { Mover<kBulk>::flush(); }

  [[nodiscard]] __device__ bool only_sends() const { return warp_id() < first_to_remain(); }
  [[nodiscard]] __device__ bool any_that_remains(bool yes) const {
    return ptx::any_in_team(kLastTeamBarrier, remaining(), yes);
  }

  __device__ void tell(core::News news, core::Agreement found) const {
    if (threadIdx.x == kThreads - 1) told(news) = found;
    ptx::arrive_in_team(barrier_of(news), remaining());
    if (news == core::News::rows && holds_own_rows())
      ptx::arrive_in_team(kHoldersBarrier, holders_and_clerks());
  }

  [[nodiscard]] __device__ bool holds_own_rows() const { return FERRY_CAN_HOLD && geometry_.holds_own_rows; }

  // A barrier of their own keeps the receivers from waiting for these senders.
  template <class Job>
  __device__ __forceinline__ void by_holders(const core::DispatchCall& call, Job job) {
    Warp::converge();
    if (!holds_own_rows() || !only_sends()) return;
    ptx::sync_team(kHoldersBarrier, holders_and_clerks());
    if (Warp::vote(told(core::News::rows).outcome != core::Outcome::ok) != 0) return;
    in_teams(call, shift(core::Duty::send).senders, true, [&](Agent<kBulk>& agent, core::Post post) {
      if (post.index < call.header.tokens) job(agent, post.index);
    });
  }

  __device__ __forceinline__ core::Agreement hear(core::News news) {
    const bool clerk = is_clerk<core::DispatchCall>();
    // The clerks learn in return that the senders have left the workspace.
    if (news == core::News::queues)
      clerk ? ptx::sync_team(kReplyBarrier, remaining()) : ptx::arrive_in_team(kReplyBarrier, remaining());
    if (!clerk && !heard_all_) ptx::sync_team(barrier_of(news), remaining());
    heard_all_ = news == core::News::rows;
    return told(news);
  }

  // Starts the first picks on their way, and the block's first tokens for when the headers are in.
  __device__ static void look_ahead(const core::DispatchCall& call) {
    constexpr i32 kTokens = 8;
    if (call.steps.open && call.fresh() && block() == 0 && Threads<kThreads>::thread() < call.header.tokens)
      Warp::prefetch_word(call.reader.ids.address(threadIdx.x));
    const i32 token = (kThreads / kWarp - 2 - warp_id()) * blocks() + block();
    if (!call.steps.open || token < 0 || token >= min(call.header.tokens, kTokens * blocks())) return;
    Mover<kBulk>::bring_to_cache(call.rows.address(token), call.format.source_of(0).size);
    if (call.scales)
      Warp::prefetch_word(
          call.scales.address(token, (call.format.scales_of(0).size - 1) * lane_id() / (kWarp - 1)));
    if (call.weights) Warp::prefetch_word(call.weights.address(token));
  }

  __device__ __forceinline__ core::Planned plan(const core::DispatchCall& call, const core::Frame& frame) {
    return Planner<Crew>(*this, call, geometry_, workspace()).run(frame);
  }

  [[nodiscard]] __device__ core::Staff staff(core::Duty duty) const {
    return {shift(duty).senders.count * blocks(), shift(duty).receivers.count * blocks(),
            shift(duty).relays.count * blocks()};
  }

  template <template <class> class Sender, class Call>
  __device__ __forceinline__ void send_ahead(const Call& call, const core::Frame& frame) {
    in_teams(call, shift(core::Duty::send).senders, true, [&](Agent<kBulk>& agent, core::Post post) {
      core::play(agent, frame, Sender<Agent<kBulk>>(agent, call, frame, post));
    });
  }

  template <template <class> class Sender, template <class> class Receiver, class Call, class Go>
  __device__ __forceinline__ void work(const Call& call, const core::Frame& frame, core::Duty duty, Go go) {
    const Shift& all = shift(duty);
    const bool sends = warp_id() < all.receivers.first_warp;
    const bool relays = call.lane.relays() && warp_id() >= all.relays.first_warp;
    const Teams& others = relays ? all.relays : all.receivers;
    in_teams(call, sends ? all.senders : others, sends, [&](Agent<kBulk>& agent, core::Post post) {
      const auto play = [&](auto&&... roles) {
        if (go()) core::play(agent, frame, roles...);
      };
      if (sends) return play(Sender<Agent<kBulk>>(agent, call, frame, post));
      if (!relays) return play(Receiver<Agent<kBulk>>(agent, call, frame, post));
      play(core::Guide(agent, call, frame, post), core::Gateway(agent, call, frame, post));
    });
  }

 private:
  // The last warps, since the first have the senders of a small batch. A dispatch's also add up the counts.
  template <class Call>
  static constexpr i32 kClerks = std::is_same_v<Call, core::DispatchCall> ? kThreads / 2 : kCombineClerks;
  template <class Call>
  __device__ static bool is_clerk() {
    return warp_id() >= (kThreads - kClerks<Call>) / kWarp;
  }

  // A dispatch's teams take no barriers, which leaves these free.
  static constexpr i32 kReplyBarrier = 1;
  static constexpr i32 kHoldersBarrier = 4;
  __device__ static i32 barrier_of(core::News news) { return 2 + static_cast<i32>(news); }
  __device__ static core::Agreement& told(core::News news) {
    __shared__ core::Agreement agreements[2];
    return agreements[static_cast<i32>(news)];
  }

  // The first warp of each team runs `job(agent, post)`, and the others help it to sum.
  template <class Call, class Job>
  __device__ __forceinline__ void in_teams(const Call& call, const Teams& teams, bool sends, Job job) {
    constexpr bool kSums = std::is_same_v<Call, core::CombineCall>;
    const u32 place = warp_id() - teams.first_warp;
    const auto index = static_cast<i32>(kSums ? place / teams.warps : place);
    const auto helper = static_cast<i32>(kSums ? place - index * teams.warps : 0);
    const Team team(workspace() + teams.first_byte + index * teams.bytes, teams, teams.first_barrier + index);
    if (index < teams.count && helper > 0) {
      team.help(helper * kWarp + lane_id());
    } else if (index < teams.count && block() >= teams.first_block) {
      Agent<kBulk> agent(team, call.legs());
      job(agent, post_of(teams, index, sends != kSums));
      agent.mover().retire();
      if (kSums) team.dismiss();
    }
  }

  // Neighboring posts lie on different SMs, so that a small batch spreads over all of them. The two sides of
  // the call start from opposite ends.
  __device__ static core::Post post_of(const Teams& teams, i32 index, bool token_side) {
    const i32 spread = blocks() - teams.first_block;
    return {index * spread + (token_side ? block() - teams.first_block : blocks() - 1 - block()),
            teams.count * spread};
  }

  [[nodiscard]] __device__ const Shift& shift(core::Duty duty) const {
    return geometry_.shifts[static_cast<i32>(duty)];
  }
  [[nodiscard]] __device__ i32 first_to_remain() const {
    return shift(core::Duty::receive).receivers.first_warp;
  }
  [[nodiscard]] __device__ i32 remaining() const { return kThreads - first_to_remain() * kWarp; }
  [[nodiscard]] __device__ i32 holders_and_clerks() const {
    return first_to_remain() * kWarp + kClerks<core::DispatchCall>;
  }
  [[nodiscard]] __device__ byte* workspace() const { return tables() + geometry_.table_bytes; }

  const Geometry& geometry_;
  bool heard_all_ = false;
};

}  // namespace ferry::gpu
