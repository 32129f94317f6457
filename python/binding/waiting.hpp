// Calls into the engine run without the GIL, and call back into Python: for memory, for the all-gather, and
// to ask about Ctrl-C. What Python raises there is what the caller should see, rather than the engine's
// account.
#pragma once

#include <nanobind/nanobind.h>

#include <exception>
#include <memory>
#include <utility>

namespace ferry::python {

namespace nb = nanobind;

inline std::exception_ptr& raised_in_callback() {
  thread_local std::exception_ptr raised;
  return raised;
}

template <class Work>
auto with_gil(Work work) {
  const nb::gil_scoped_acquire gil;
  try {
    return work();
  } catch (const nb::python_error& error) {
    raised_in_callback() = std::current_exception();
    throw std::runtime_error(nb::repr(error.value()).c_str());
  }
}

template <class Work>
void without_gil(Work work) {
  std::exception_ptr failure;
  try {
    const nb::gil_scoped_release released;
    work();
  } catch (...) {
    failure = std::current_exception();
  }
  if (raised_in_callback()) failure = std::exchange(raised_in_callback(), nullptr);
  if (failure) std::rethrow_exception(failure);
}

// Whether Ctrl-C or the like has struck inside a callback, after which the engine may still wait for peers.
inline bool callback_was_interrupted() try {
  if (raised_in_callback()) std::rethrow_exception(raised_in_callback());
  return false;
} catch (const nb::python_error& error) {
  return !error.matches(PyExc_Exception);
}

// Runs Python's signal handlers, and throws if one raises. True: Ctrl-C has struck earlier in the call.
inline bool check_signals() {
  if (!nb::is_alive()) return false;
  return with_gil([] {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    return callback_was_interrupted();
  });
}

// For an object whose destructor waits. Its last owner must hold the GIL.
template <class T>
std::shared_ptr<T> shared_and_waiting(T object) {
  return {new T(std::move(object)), [](T* pointer) {
            try {
              without_gil([&] { delete pointer; });
            } catch (nb::python_error& error) {
              error.discard_as_unraisable("ferry");
            }
          }};
}

}  // namespace ferry::python
