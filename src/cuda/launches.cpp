#include "cuda/launches.hpp"

#include <algorithm>

#include "cuda/driver.hpp"
#include "cuda/geometry.hpp"
#include "cuda/kernels.hpp"
#include "cuda/lean.hpp"

namespace ferry::gpu {
namespace {

// Whether bulk copies and 16-byte loads can take rows of `bytes` in these arrays.
template <class... Arrays>
bool aligned(i64 bytes, const Arrays&... arrays) {
  return (bytes | ... | (reinterpret_cast<std::intptr_t>(arrays.data) | arrays.row_stride)) %
             core::kRowAlignment ==
         0;
}

Kernels kernels_for(const core::Lane& lane, bool bulk, bool lean) {
  if (!bulk || lane.masks()) return {dispatch_kernel(bulk), combine_kernel(bulk)};
  return lean ? lean_kernels() : unmasked_kernels();
}

// Rings, outputs and rows on offer are aligned if the size of a row is.
Kernel kernel_for(const core::DispatchCall& call, const Geometry& geometry, bool bulk, bool lean) {
  const core::Shape& shape = call.header.shape;
  bulk = bulk && aligned(shape.row_bytes | shape.source_bytes(), call.rows);
  if ((call.may_list_rows || geometry.holds_own_rows) && bulk && lean) return thrifty_kernel();
  return kernels_for(call.lane, bulk, lean).dispatch;
}
Kernel kernel_for(const core::CombineCall& call, const Geometry& /*geometry*/, bool bulk, bool lean) {
  bulk = bulk && aligned(call.header.shape.row_bytes, call.rows, call.out, call.biases[0], call.biases[1]);
  return kernels_for(call.lane, bulk, lean).combine;
}
Kernel kernel_for(const core::BareCall& /*call*/, const Geometry& /*geometry*/, bool /*bulk*/,
                  bool /*lean*/) {
  return bare_kernel();
}
Kernel kernel_for(const core::ScatterCall& call) {
  return scatter_kernel(aligned(call.row_bytes, call.rows, call.out));
}
Kernel kernel_for(const core::SlabCall& call) {
  return slab_kernel(aligned(call.row_bytes, call.rows, call.out));
}
Kernel kernel_for(const core::GatherCall& call) {
  return gather_kernel(aligned(call.row_bytes, call.rows, call.out, call.addends));
}

// An early start takes SMs as they fall free, and so splits the pairs. That costs a call that streams more
// than it saves.
bool starts_early(const core::Call& call) { return call.header.ahead; }
bool starts_early(const core::BareCall& /*call*/) { return false; }

// Two neighboring SMs share an instruction cache, which holds the loops of one kernel and not of two. But
// pairs crowd into a few parts of the chip, where each SM can write less. So the blocks of a small grid go
// singly, and spread.
bool gains_from_pairs(const backend::Target& target) {
  return target.sms > 1 && 2 * target.sms > target.filling_sms;
}

struct Plan {
  Kernel kernel;
  i64 blocks;
  Geometry geometry;
  bool starts_early = false;  // and then waits for the launch before
  bool in_pairs = false;
};

Plan plan_of(const core::CountCall& call) {
  return {count_kernel(), 1, {.shared_bytes = core::table_bytes(call)}};
}

Plan plan_of(const core::RollCall& /*call*/) { return {roll_kernel(), 1, {}}; }

Plan plan_of(const core::PlaceCall& call) {
  const i32 wanted = std::max(call.picks.count(), call.label_count) / kPlacerThreads;
  return {
      place_kernel(), std::clamp(wanted, 1, core::kMaxStretches), {.shared_bytes = core::table_bytes(call)}};
}

template <std::derived_from<core::RowCall> Call>
Plan plan_of(const Call& call) {
  constexpr i32 kWarps = kPorterThreads / kWarp;
  return {kernel_for(call),
          ceil_div<i64>(i64{call.items} * ceil_div(call.row_bytes, kPieceBytes), kWarps),
          {.shared_bytes = kWarps * core::terms_of(call) * i32{sizeof(core::Term)}}};
}

// If all rows fit in the registers of the grid at once.
std::optional<Plan> plan_at_once(const core::ScatterCall& call, i32 sms) {
  const i32 tokens = ceil_div(call.items, sms);
  if (tokens == 0 || i64{tokens} * ceil_div(call.row_bytes, kPieceBytes) > kPlacerThreads / kWarp ||
      call.place.tallies != nullptr || !aligned(call.row_bytes, call.rows, call.out)) {
    return std::nullopt;
  }
  const i32 tables = core::table_bytes(call.place);
  return Plan{scatter_at_once_kernel(),
              ceil_div(call.items, tokens),
              {.table_bytes = tables,
               .shared_bytes = tables + tokens * call.place.picks.picks * i32{sizeof(i32)},
               .block_tokens = tokens}};
}

void enqueue(Plan plan, const void* call, Stream stream) {
  if (plan.blocks == 0) return;
  std::array<cudaLaunchAttribute, 2> manners{};
  u32 count = 0;
  if (plan.starts_early) {
    manners.at(count++) = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                           .val = {.programmaticStreamSerializationAllowed = 1}};
  }
  if (plan.in_pairs)
    manners.at(count++) = {.id = cudaLaunchAttributeClusterDimension, .val = {.clusterDim = {2, 1, 1}}};
  const cudaLaunchConfig_t config{.gridDim = dim3(plan.blocks),
                                  .blockDim = dim3(plan.kernel.threads),
                                  .dynamicSmemBytes = static_cast<std::size_t>(plan.geometry.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(stream),
                                  .attrs = manners.data(),
                                  .numAttrs = count};
  std::array<void*, 2> arguments{const_cast<void*>(call), &plan.geometry};
  check(cudaLaunchKernelExC(&config, plan.kernel.function, arguments.data()), "launch a kernel");
}

}  // namespace

Launcher::Launcher(const cudaDeviceProp& properties, bool force_vector_copies)
    : sms_(properties.multiProcessorCount) {
  constexpr i32 kStaticSharedBytes = 1024;  // for `Crew::told`, and the permutes' scan
  shared_bytes_ = static_cast<i32>(properties.sharedMemPerBlockOptin) - kStaticSharedBytes;
  const auto load = [&](std::initializer_list<Kernel> kernels) {
    for (const Kernel kernel : kernels) {
      check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes_),
            "load Ferry's kernels");
    }
  };
  load({bare_kernel(), count_kernel(), roll_kernel(), tally_kernel(), place_kernel(),
        scatter_at_once_kernel(), thrifty_kernel()});
  for (const Kernels& both : {lean_kernels(), unmasked_kernels()}) load({both.dispatch, both.combine});
  for (const bool fast : {true, false})
    load({dispatch_kernel(fast), combine_kernel(fast), scatter_kernel(fast), slab_kernel(fast),
          gather_kernel(fast)});
  // It is the code that counts: a new GPU may be running what was compiled for an old one.
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, dispatch_kernel(true).function), "load Ferry's kernels");
  has_clusters_ = attributes.ptxVersion >= 90 && properties.clusterLaunch != 0;
  hopper_ = attributes.ptxVersion >= 90 && !force_vector_copies;
}

void Launcher::launch(backend::AnyCall call, const backend::Target& target) const {
  const auto launch = [&](const auto* which) {
    const bool in_pairs = has_clusters_ && gains_from_pairs(target);
    // An odd block out could leave another rank's last pair without room.
    const i32 blocks = in_pairs ? target.sms / 2 * 2 : target.sms;
    const Geometry geometry =
        geometry_of(*which, {blocks, target.filling_sms, shared_bytes_, kCallThreads / kWarp});
    const Kernel kernel = kernel_for(*which, geometry, hopper_, is_lean(*which, geometry, blocks));
    enqueue({kernel, blocks, geometry, hopper_ && starts_early(*which), in_pairs}, which, target.stream);
  };
  std::visit(launch, call);
}

void Launcher::launch(backend::LocalCall call, Stream stream) const {
  if (const auto* const* const which = std::get_if<const core::ScatterCall*>(&call))
    return scatter(**which, stream);
  std::visit([&](const auto* which) { enqueue(plan_of(*which), which, stream); }, call);
}

void Launcher::scatter(const core::ScatterCall& call, Stream stream) const {
  if (const std::optional<Plan> plan = plan_at_once(call, sms_)) return enqueue(*plan, &call, stream);
  Plan place = plan_of(call.place);
  if (call.place.tallies != nullptr) {
    enqueue({tally_kernel(), place.blocks, place.geometry}, &call.place, stream);
    place.starts_early = hopper_;
  }
  enqueue(place, &call.place, stream);
  Plan move = plan_of(call);
  move.starts_early = hopper_;
  enqueue(move, &call, stream);
}

}  // namespace ferry::gpu
