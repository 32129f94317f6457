/* One lane of the protocol in src/core, for Spin: headers, refusals, rings with credits, and rows that are pulled.
 *
 * Memory is sequentially consistent here, so this checks the waits and not the fences. Defining WITHOUT_<wait>
 * takes that wait out, and the search must then find an error. RANKS, CALLS, MESSAGES and SLOTS set its size, for 2 or 3 ranks.
 * A sender sets the flags of BATCH messages together. Here it keeps a batch for each peer; the code has one for all.
 * LIGHT_CALLS adds those, and a header for odd calls. */

#define PAIR(owner, peer) ((owner) * RANKS + (peer))
#define SLOT(owner, peer, message) (PAIR(owner, peer) * SLOTS + (message) % SLOTS)
#if defined(LIGHT_CALLS) && !defined(WITHOUT_ODD_HEADERS)
#define NOTICE(owner, peer) (2 * PAIR(owner, peer) + call % 2)
#else
#define NOTICE(owner, peer) (2 * PAIR(owner, peer))
#endif
#ifdef WITHOUT_HALVES
#define FIRST(way) 0
#else
#define FIRST(way) ((way) == LIGHT -> call % 2 * (SLOTS / 2) : 0)
#endif
#define OUT(to, message) SLOT(to, me, FIRST(way) + (message))
#define IN(from) SLOT(me, from, FIRST(header_way[NOTICE(me, from)]) + taken[from])
#define FLAG(message) (call * 8 + (message) / SLOTS)
#define CONTENT(message) (call * 8 + (message))

#define WHOLE 0   /* streams its rows once it has seen the headers */
#define AHEAD 1   /* stages what fits before that */
#define PULLED 2  /* lets its peers read its rows in place */
#define REFUSES 3 /* publishes why, and waits for no header */
#define LIGHT 4   /* stages what fits in half of the ring */
#ifdef LIGHT_CALLS
#define LAST_WAY LIGHT
#else
#define LAST_WAY REFUSES
#endif

/* The windows. The first index is the owner, and the second the one rank that writes the entry. */
byte headed[RANKS * RANKS], finished[RANKS * RANKS];
byte header_call[2 * RANKS * RANKS], header_way[2 * RANKS * RANKS];
byte ring[RANKS * RANKS * SLOTS], filled[RANKS * RANKS * SLOTS], freed[RANKS * RANKS * SLOTS];
/* The call whose rows a rank's caller has left in its pool. */
byte rows[RANKS];
/* Not of the protocol: what the first rank to decide made of each call, 1 for accepted and 2 for refused. */
byte verdict[CALLS + 1];

#define messages_of(way) ((way) == AHEAD -> SLOTS : ((way) == WHOLE -> MESSAGES : ((way) == LIGHT -> SLOTS / 2 : 0)))
#define held(to) (sent[to] - flagged[to])
#define each_peer for (peer : 0 .. RANKS - 1)

#define reached(flags, peer, value) ((peer) % RANKS == me || flags[PAIR(me, (peer) % RANKS)] >= (value))
#define await_all(flags, value) (reached(flags, me + 1, value) && reached(flags, me + 2, value))

inline decide(outcome) {
  atomic { assert(verdict[call] == 0 || verdict[call] == outcome); verdict[call] = outcome }
}

inline send(to) {
  d_step { ring[OUT(to, sent[to])] = CONTENT(sent[to]); sent[to]++ }
}

inline settle(to) {
  do
  :: held(to) > 0 -> filled[OUT(to, flagged[to])] = FLAG(flagged[to]); flagged[to]++
  :: else -> break
  od
}

#ifdef WITHOUT_CREDIT
#define has_credit(to) true
#else
#define has_credit(to) (sent[to] < SLOTS || freed[SLOT(me, to, sent[to])] == FLAG(sent[to] - SLOTS))
#endif
#ifdef WITHOUT_ROWS
#define has_arrived(from) true
#else
#define has_arrived(from) (filled[IN(from)] == FLAG(taken[from]))
#endif

#define owed(to) ((to) != me && sent[to] < messages_of(way))
#ifdef WITHOUT_SETTLING
#define pauses(to) (!owed(to))
#else
#define pauses(to) (!owed(to) || !has_credit(to))
#endif
#define settles(to) (held(to) == BATCH || held(to) > 0 && pauses(to))
#define due(from) ((from) != me && taken[from] < messages_of(header_way[NOTICE(me, from)]))

inline receive(from) {
  d_step {
    assert(ring[IN(from)] == CONTENT(taken[from]));
    freed[SLOT(from, me, taken[from])] = FLAG(taken[from]);
    taken[from]++
  }
}

#define SERVE(other) \
  :: owed(other) && has_credit(other) && held(other) < BATCH -> send(other) \
  :: atomic { settles(other) -> settle(other) } \
  :: due(other) && has_arrived(other) -> receive(other)

#define is_served(other) (!owed(other) && held(other) == 0 && !due(other))

inline exchange() {
  do
  SERVE((me + 1) % RANKS)
#if RANKS > 2
  SERVE((me + 2) % RANKS)
#endif
  :: is_served((me + 1) % RANKS) && is_served((me + 2) % RANKS) -> break
  od;
  atomic { each_peer { assert(peer == me || header_way[NOTICE(me, peer)] != PULLED || rows[peer] == call) }; peer = 0 }
}

active [RANKS] proctype rank() {
  byte me = _pid, call, way, peer, sent[RANKS], flagged[RANKS], taken[RANKS];
  bool refused, was_light;
  for (call : 1 .. CALLS) {
    atomic { select (way : WHOLE .. LAST_WAY); rows[me] = call };
#ifndef WITHOUT_PREVIOUS_CALL
    way == LIGHT && was_light || await_all(finished, call - 1);
#endif
    each_peer {
      d_step { header_call[NOTICE(peer, me)] = call; header_way[NOTICE(peer, me)] = way; headed[PAIR(peer, me)] = call }
    };
    each_peer {
      do
      :: (way == AHEAD || way == LIGHT) && owed(peer) && held(peer) < BATCH -> send(peer)
      :: atomic { settles(peer) -> settle(peer) }
      :: else -> break
      od
    };
    refused = way == REFUSES;
    if
    :: refused -> skip
    :: else ->
#ifndef WITHOUT_HEADERS
      await_all(headed, call);
#endif
      atomic {
        each_peer {
          assert(header_call[NOTICE(me, peer)] == call);
          refused = refused || header_way[NOTICE(me, peer)] == REFUSES
        };
        peer = 0
      }
    fi;
    if
    :: refused -> decide(2)
    :: else -> decide(1); exchange()
    fi;
    each_peer { finished[PAIR(peer, me)] = call };
#ifndef WITHOUT_PULLS
    if
    :: way == PULLED && !refused -> await_all(finished, call)
    :: else -> skip
    fi;
#endif
    atomic {
      was_light = way == LIGHT && !refused;
      each_peer { sent[peer] = 0; flagged[peer] = 0; taken[peer] = 0 };
      rows[me] = 0; way = 0; peer = 0; refused = false
    }
  }
}
