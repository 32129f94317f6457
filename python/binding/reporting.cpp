#include "reporting.hpp"

#include <fmt/format.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>

namespace ferry::python {
namespace {

namespace nb = nanobind;

std::atomic<int>& log_pipe() {
  static std::atomic<int> descriptor = -1;
  return descriptor;
}

bool write_whole(int descriptor, std::string_view line) {
  const std::string ended = fmt::format("{}\n", line);
  return ::write(descriptor, ended.data(), ended.size()) == std::ssize(ended);
}

nb::object fields_of(const TimeoutRecord& record, const nb::module_& errors) {
  const auto seconds = [](std::chrono::duration<double> time) { return time.count(); };
  nb::list missing;
  for (const MissingRank& rank : record.missing) {
    missing.append(errors.attr("MissingRank")(rank.rank, rank.counter, rank.expected, rank.seen,
                                              rank.activity, name_of(rank.liveness), rank.victim, rank.node));
  }
  return errors.attr("TimeoutRecord")(record.rank, record.operation, record.sequence, record.lane,
                                      record.phase, record.file, record.line, seconds(record.waited),
                                      seconds(record.limit), nb::tuple(missing));
}

void raise(const char* type, const Error& error, const TimeoutRecord* record = nullptr) {
  const nb::module_ errors = nb::module_::import_("ferry._errors");
  const nb::object culprit = error.culprit() == Error::kNoRank ? nb::none() : nb::cast(error.culprit());
  const nb::object raised = errors.attr(type)(error.what(), culprit);
  if (record != nullptr) raised.attr("record") = fields_of(*record, errors);
  PyErr_SetObject(raised.type().ptr(), raised.ptr());
}

void translate(const std::exception_ptr& failure, void* /*payload*/) {
  try {
    std::rethrow_exception(failure);
  } catch (const InvalidArgument& error) {
    raise("InvalidArgument", error);
  } catch (const Refused& error) {
    raise("Refused", error);
  } catch (const Timeout& error) {
    raise("Timeout", error, error.record());
  } catch (const SystemError& error) {
    raise("SystemFailure", error);
  }
}

}  // namespace

void write_log(std::string_view line) {
  const int pipe = log_pipe();
  if (pipe < 0 || !write_whole(pipe, line)) write_whole(STDERR_FILENO, line);
}

void OnTimeout::apply_to(GroupOptions& options) const {
  options.preface = [texts = prefaces](const TimeoutRecord& record) {
    const std::string& call = record.operation;
    const bool spans_nodes = !record.missing.front().node.empty();
    for (const std::string& key : {std::string(record.layout == Layout::slabs ? "slabs " + call : "none"),
                                   std::string(record.host_waited && spans_nodes ? "host, nodes" : "none"),
                                   std::string(record.host_waited ? "host" : "none"),
                                   call + " " + record.phase, call, std::string()}) {
      if (const auto text = texts.find(key); text != texts.end()) {
        return fmt::format(fmt::runtime(text->second), fmt::arg("rank", record.rank),
                           fmt::arg("culprit", record.missing.front().rank));
      }
    }
    return std::string();
  };
  options.dump_directory = dump_directory;
  if (!end_process) return;
  options.on_unthrown = [](const Timeout& timeout) {
    write_whole(STDERR_FILENO,
                fmt::format("ferry: rank {}: ending the process, as no call has raised the loss of rank {}; "
                            "FERRY_EXIT_ON_FAILURE=0 keeps it running",
                            timeout.record()->rank, timeout.culprit()));
    std::_Exit(EXIT_FAILURE);
  };
}

void bind_reporting(nb::module_& m) {
  nb::register_exception_translator(translate);
  nb::class_<OnTimeout>(m, "OnTimeout")
      .def(nb::init<std::map<std::string, std::string>, bool, std::string>());
  m.def("set_log_pipe", [](int descriptor) { log_pipe() = descriptor; });
}

}  // namespace ferry::python
