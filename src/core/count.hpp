// Counts where a rank's tokens would go. One crew runs it.
#pragma once

#include "core/frame.hpp"

namespace ferry::core {

template <class Crew>
FERRY_HD void run(Crew& crew, const CountCall& call) {
  const PickReader& reader = call.reader;
  auto* const tokens_of = reinterpret_cast<i32*>(crew.tables());
  i32* const picks_of = tokens_of + call.ranks;
  for (const i32 i : by_thread(crew, call.ranks + reader.experts)) tokens_of[i] = 0;
  if (call.mask) fill(among_threads(crew), call.mask.data, byte{0}, i64{call.tokens} * call.ranks);
  crew.sync();

  for (const i32 index : by_thread(crew, call.tokens * reader.picks)) {
    const i32 token = index / reader.picks;
    const i32 k = index - token * reader.picks;
    const Pick pick = reader.locate(reader.id(token, k));
    if (!pick.valid()) continue;
    crew.count(picks_of[reader.id(token, k)]);
    if (reader.reaches(pick.rank, token, k + 1)) continue;
    crew.count(tokens_of[pick.rank]);
    if (call.mask) call.mask.at<u8>(token, pick.rank) = 1;
  }
  crew.sync();

  for (const i32 rank : by_thread(crew, call.tokens_of_ranks ? call.ranks : 0))
    call.tokens_of_ranks.at<i32>(rank) = tokens_of[rank];
  for (const i32 id : by_thread(crew, call.picks_of_experts ? reader.experts : 0))
    call.picks_of_experts.at<i32>(id) = picks_of[id];
}

}  // namespace ferry::core
