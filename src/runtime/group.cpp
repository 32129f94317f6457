// The public classes, as thin handles on the engine.
#include "ferry/group.hpp"

#include "runtime/calls.hpp"
#include "runtime/messages.hpp"
#include "runtime/roll.hpp"
#include "runtime/routes.hpp"

namespace ferry {

using runtime::Mode;

Pending::Pending() = default;
Pending::Pending(std::unique_ptr<runtime::Receive> receive) : receive_(std::move(receive)) {}
Pending::Pending(Pending&& other) noexcept = default;

Pending& Pending::operator=(Pending&& other) noexcept {
  const Pending earlier(std::exchange(receive_, std::move(other.receive_)));
  return *this;
}

Pending::~Pending() {
  try {
    if (receive_) static_cast<void>(receive_->run(std::nullopt));
  } catch (...) {  // NOLINT(bugprone-empty-catch): the group is closed or reset, or its device has failed
  }
}

void Pending::receive(std::optional<Stream> stream) {
  if (const auto receive = std::move(receive_)) receive->run(stream)->watchdog().throw_next();
}

Group::Group(Membership membership, GroupOptions options) {
  const bool replaces = membership.replaces;
  engine_ =
      std::make_shared<runtime::Engine>(std::move(membership), std::move(options), backend::make_backend);
  try {
    if (replaces) rejoin(std::array{rank()});
  } catch (...) {
    engine_->withdraw();
    throw;
  }
}

Group& Group::operator=(Group&& other) noexcept = default;
Group::~Group() = default;

Received Group::dispatch(const Tokens& tokens, const Routing& routing, const Launch& launch,
                         const Outputs& outputs) {
  return runtime::dispatch(engine(), tokens, routing, launch, outputs, Mode::whole).received;
}

Received Group::redispatch(const Tokens& tokens, const Route& route, const Launch& launch,
                           const Outputs& outputs) {
  return runtime::redispatch(engine(), tokens, route, launch, outputs, Mode::whole).received;
}

void Group::combine(const ExpertRows& rows, const Route& route, const Sum& sum, const Launch& launch) {
  runtime::combine(engine(), rows, route, sum, launch, Mode::whole);
}

Sent Group::send_dispatch(const Tokens& tokens, const Routing& routing, const Launch& launch,
                          const Outputs& outputs) {
  return runtime::dispatch(engine(), tokens, routing, launch, outputs, Mode::split);
}

Sent Group::send_redispatch(const Tokens& tokens, const Route& route, const Launch& launch,
                            const Outputs& outputs) {
  return runtime::redispatch(engine(), tokens, route, launch, outputs, Mode::split);
}

Pending Group::send_combine(const ExpertRows& rows, const Route& route, const Sum& sum,
                            const Launch& launch) {
  return runtime::combine(engine(), rows, route, sum, launch, Mode::split);
}

void Group::barrier(const Launch& launch) {
  runtime::Turn turn(engine(), core::Operation::barrier, launch, Mode::whole);
  core::BareCall call{.lane = turn.lane()};
  turn.take([&] {
    call.waits = turn.waits();
    return turn.complete(call, nullptr);
  });
}

void Group::refuse(std::string_view reason, const Launch& launch) {
  runtime::Turn turn(engine(), core::Operation::unknown, launch, Mode::whole);
  std::rethrow_exception(turn.publish_refusal(runtime::Objection("{}", reason)));
}

Pending Group::refuse_send(std::string_view reason, const Launch& launch) {
  return runtime::Turn(engine(), core::Operation::unknown, launch, Mode::split)
      .refuse(runtime::Objection("{}", reason));
}

void Group::count(const Routing& routing, const PickCounts& counts, Stream stream) {
  runtime::count(engine(), routing, counts, stream);
}

Array Group::allocate(Type type, std::int64_t rows, std::int64_t columns, Stream stream) {
  i64 bytes = 0;
  if (rows < 0 || columns < 0 || size_of(type) == 0 || __builtin_mul_overflow(rows, columns, &bytes) ||
      __builtin_mul_overflow(bytes, size_of(type), &bytes)) {
    runtime::throw_invalid(rank(), fmt::format("cannot allocate an array of [{}, {}]", rows, columns));
  }
  std::shared_ptr<void> storage =
      bytes == 0 ? nullptr : engine().pool().allocate(bytes, engine().backend().timeline(stream));
  return {{storage.get(), type, rows, columns}, std::move(storage)};
}

Placement Group::place(std::span<const int> owners) { return runtime::make_placement(engine(), owners); }

void Group::set_timeout(std::chrono::milliseconds timeout) { engine().set_timeout(timeout); }
std::filesystem::path Group::dump(const std::filesystem::path& directory) {
  return engine().watchdog().dump(directory);
}
void Group::check() { engine().watchdog().throw_next(); }
void Group::reset() { engine().masks() ? runtime::rejoin_all(engine()) : engine().reset(); }
void Group::close() noexcept { engine_.reset(); }

std::vector<Member> Group::members() const { return runtime::members(engine()); }
void Group::mask(int rank, Stream stream) { runtime::mask(engine(), rank, stream); }
void Group::list_masked(const View& flags, Stream stream) { runtime::list_masked(engine(), flags, stream); }
void Group::flag_lost_tokens(const Route& route, const View& flags, Stream stream) {
  runtime::flag_lost_tokens(engine(), route, flags, stream);
}
void Group::rejoin(std::span<const int> ranks, bool wait) { runtime::rejoin(engine(), ranks, wait); }

int Group::rank() const { return engine().rank(); }
int Group::ranks() const { return engine().ranks(); }
Link Group::link() const { return engine().link(); }
std::vector<int> Group::nodes() const { return engine().roster().nodes(); }
std::optional<NetworkCard> Group::network_card() const { return engine().network_card(); }
int Group::default_sms() const { return engine().default_sms(); }
int Group::max_sms() const { return engine().capacity().fair_share; }
MemoryUse Group::memory() const { return engine().memory(); }
std::vector<Traffic> Group::traffic() const { return engine().watchdog().recorder().traffic(); }

runtime::Engine& Group::engine() const {
  if (!engine_) throw InvalidArgument("ferry: the group is closed");
  return *engine_;
}

}  // namespace ferry
