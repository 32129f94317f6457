// Numbers a rank's picks, one after another.
#pragma once

#include <algorithm>
#include <vector>

#include "core/dispatch.hpp"

namespace ferry::cpu {

// Returns the first bad pick.
inline i32 plan(const core::DispatchCall& call, const core::Frame& frame) {
  const core::PickReader& reader = call.reader;
  std::vector<i32> words(call.keys());
  const core::Counts counts{words.data(), call.lane.ranks};
  std::vector<i32> last_token(counts.ranks, -1);  // that picks each rank
  i32 bad_pick = core::kNoBadPick;
  for (i32 token = 0; token < call.header.tokens; ++token) {
    const i32 first = token * reader.picks;
    // Backwards, the first pick to name a rank is the token's last there.
    for (i32 k = reader.picks - 1; k >= 0; --k) {
      const i64 id = reader.id(token, k);
      if (reader.is_bad(id)) bad_pick = std::min(bad_pick, first + k);
      core::Pick pick = reader.locate(id);
      pick.last = pick.valid() && std::exchange(last_token[pick.rank], token) != token ? 1 : 0;
      call.plan[first + k] = pick;
    }
    for (i32 k = 0; k < reader.picks; ++k) {
      core::Pick& pick = call.plan[first + k];
      if (pick.valid()) counts.number(pick);
      if (!call.lane.relays()) continue;
      const i32 gateway = core::gateway_of(call, pick, token, k);
      call.crossings[first + k] =
          gateway == core::kNoRank ? -1 : counts.tokens_via(gateway, reader.experts)++;
    }
  }
  for (const i32 key : core::below(call.keys())) core::record_count(call, frame, key, words[key]);
  return bad_pick;
}

}  // namespace ferry::cpu
