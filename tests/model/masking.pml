/* One lane of a group that masks (src/core/masking.hpp, src/runtime/rejoin.cpp), for Spin.
 *
 * Three ranks make two calls, rejoin, and make a third. Each sends two messages to the next, through one slot. Rank 2
 * may refuse a call, and may die at any step. Rank 0's deadline may pass whenever it waits for rank 2, which covers
 * every pause; rank 1's never does. Defining WITHOUT_<rule> takes that rule out, and the search must then fail. */

#define RANKS 3
#define LOST 2
#define LAST_OF_ERA 2
#define REJOINED 3 /* the sequence number that the second era starts from */
#define LAST 4
#define PAIR(owner, peer) ((owner) * RANKS + (peer))
#define NEXT ((me + 1) % RANKS)
#define BEFORE ((me + 2) % RANKS)
#define ERA (call > REJOINED -> 2 : 1)
#define FLAG(message) (call * 2 + (message))

/* The windows. The first index is the owner, and the second the one rank that writes the entry. */
byte headed[RANKS * RANKS], finished[RANKS * RANKS], refused[RANKS * RANKS];
bool header_bad[RANKS];  /* rank 2's */
byte marks[RANKS * RANKS]; /* the era in which the writer has masked rank 2 */
byte ring[RANKS], filled[RANKS], freed[RANKS];
/* Each rank's own mask, and what its watchdog knows. */
bool masked[RANKS], dead;
bool stays_out; /* rank 2 has learned that it is masked, and does not rejoin */

#define is_masked(rank) ((rank) == LOST && masked[me])
#define told (marks[PAIR(me, 0)] >= ERA || marks[PAIR(me, 1)] >= ERA)
#ifdef WITHOUT_FOLLOWING
#define follows false
#else
#define follows (marks[PAIR(me, 1 - me)] == ERA)
#endif
#ifdef WITHOUT_LEAVING
#define left_out false
#else
#define left_out (me == LOST && told)
#endif
#ifdef WITHOUT_CALLING_OFF
#define called_off false
#else
#define has_refused(rank) (!is_masked(rank) && refused[PAIR(me, rank)] == call)
#define called_off (has_refused(NEXT) || has_refused(BEFORE))
#endif
#define moved_on (finished[PAIR(me, LOST)] >= REJOINED && call < REJOINED)
#define gives_up (me != LOST && !masked[me] && ((me == 0 && (call < REJOINED || stays_out)) || dead || moved_on || follows))

inline mask() {
  masked[me] = true;
  marks[PAIR(1 - me, me)] = ERA;
  marks[PAIR(LOST, me)] = ERA
}

#define await(flags, peer, value) \
  do \
  :: flags[PAIR(me, peer)] >= value || is_masked(peer) -> break \
  :: flags[PAIR(me, peer)] < value && peer == LOST && gives_up -> mask() \
  :: flags[PAIR(me, peer)] < value && left_out -> goto rejoin \
  od

#ifdef WITHOUT_SILENCE
#define hears(rank) true
#else
#define hears(rank) !is_masked(rank)
#endif
#define announce(flags, peer) if :: atomic { hears(peer) -> flags[PAIR(peer, me)] = call } :: else fi

inline publish(peer) {
  if
  :: atomic { !is_masked(peer) -> header_bad[peer] = (me == LOST -> bad : header_bad[peer]); headed[PAIR(peer, me)] = call }
  :: else
  fi
}

#define owed (sent < 2 && hears(NEXT))
#define due (taken < 2 && !is_masked(BEFORE))
#define has_credit (sent == 0 || is_masked(NEXT) || freed[me] == FLAG(0))
#define has_arrived (filled[me] == FLAG(taken))
#define stuck ((!owed || !has_credit) && (!due || !has_arrived))

inline exchange() {
  do
  :: owed && has_credit -> ring[NEXT] = FLAG(sent); atomic { filled[NEXT] = FLAG(sent); sent++ }
  :: atomic { due && has_arrived -> assert(ring[me] == FLAG(taken)); freed[BEFORE] = FLAG(taken); taken++ }
  :: !owed && !due -> break
  :: stuck && ((owed && NEXT == LOST) || (due && BEFORE == LOST)) && gives_up -> mask()
  :: stuck && (owed || due) && called_off -> bad = true; break
  :: stuck && (owed || due) && left_out -> goto rejoin
  od
}

inline make_call() {
  if
  :: me == LOST && call == 1 -> bad = true
  :: true
  fi;
#ifdef WITHOUT_ERA_WAIT
  if
  :: call < REJOINED -> await(finished, NEXT, call - 1); await(finished, BEFORE, call - 1)
  :: else
  fi;
#else
  await(finished, NEXT, call - 1); await(finished, BEFORE, call - 1);
#endif
  publish(NEXT); publish(BEFORE);
  if
  :: !bad ->
    await(headed, NEXT, call); await(headed, BEFORE, call);
    atomic { present = me != LOST && !masked[me]; bad = present && header_bad[me] };
    if
    :: !bad -> exchange()
    :: else
    fi;
    /* The rows of a rank that was lost midway are found from its header. */
    assert(!present || headed[PAIR(me, LOST)] == call);
    if
    :: bad -> announce(refused, NEXT); announce(refused, BEFORE)
    :: else
    fi
  :: else
  fi;
  announce(finished, NEXT); announce(finished, BEFORE)
}

active [RANKS] proctype rank() {
  byte me = _pid, call = 1, sent, taken;
  bool bad, present;
  {
    skip;
again:
    make_call();
    if
    :: call == LAST -> goto done
    :: call == LAST_OF_ERA -> goto rejoin
    :: else -> goto next
    fi;
rejoin:
    if
    :: me == LOST && told -> stays_out = true; goto done
    :: true
    fi;
    atomic { call = REJOINED; masked[me] = false; finished[PAIR(NEXT, me)] = call };
    finished[PAIR(BEFORE, me)] = call;
next:
    atomic { call++; sent = 0; taken = 0; bad = false; present = false };
    goto again
  } unless { me == LOST && dead };
done:
  /* Whatever happened before, ranks that all came back have all taken part. */
  assert(dead || stays_out || (!masked[me] && !bad && taken == 2))
}

active proctype fate() {
  if
  :: dead = true
  :: skip
  fi
}
