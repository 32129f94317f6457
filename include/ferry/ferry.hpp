// Ferry: expert-parallel dispatch and combine. This header brings in the whole interface.
#pragma once

#include "ferry/array.hpp"
#include "ferry/call.hpp"
#include "ferry/combine.hpp"
#include "ferry/dispatch.hpp"
#include "ferry/error.hpp"
#include "ferry/group.hpp"
#include "ferry/member.hpp"
#include "ferry/permute.hpp"
#include "ferry/rendezvous.hpp"
#include "ferry/timeout.hpp"
