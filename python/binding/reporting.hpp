// How failures reach Python: as exceptions, as lines of the log, or as the end of the process.
#pragma once

#include <nanobind/nanobind.h>

#include <map>
#include <string>

#include "ferry/group.hpp"

namespace ferry::python {

// To standard error, or to the pipe that ferry/_log.py reads. It never takes the GIL: its caller may be
// inside torch's allocator, for which the GIL's holder may be waiting.
void write_log(std::string_view line);

// What a front end asks for when a call times out.
struct OnTimeout {
  // By the first of these keys that it has: "slabs OPERATION", "host, nodes", "host", "OPERATION PHASE",
  // "OPERATION" and "". A text may hold {rank} and {culprit}.
  std::map<std::string, std::string> prefaces;
  bool end_process = false;  // if no call has raised it
  std::string dump_directory;

  void apply_to(GroupOptions& options) const;
};

void bind_reporting(nanobind::module_& m);

}  // namespace ferry::python
