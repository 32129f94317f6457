// The host's side of each call. A whole call returns an empty `Pending`.
#pragma once

#include "runtime/turn.hpp"

namespace ferry::runtime {

Sent dispatch(Engine& engine, const Tokens& tokens, const Routing& routing, const Launch& launch,
              const Outputs& outputs, Mode mode);

Sent redispatch(Engine& engine, const Tokens& tokens, const Route& route, const Launch& launch,
                const Outputs& outputs, Mode mode);

Pending combine(Engine& engine, const ExpertRows& rows, const Route& route, const Sum& sum,
                const Launch& launch, Mode mode);

void count(Engine& engine, const Routing& routing, const PickCounts& counts, Stream stream);

}  // namespace ferry::runtime
