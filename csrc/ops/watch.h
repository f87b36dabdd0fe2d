// Tells whether some Python dicts, lists and classes still hold the very objects that they held.
//
// Between two calls of a model its modules leave the caches. Python would touch every value to
// count a reference, and wait for each dict in turn; this fetches the dicts together, and touches
// no value of a plain one.
// All references are kept in Python's lists, where its collector can see them.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

namespace pykernels::ops {

// What they hold, and where it lies. `addresses` are prefetched too, for the caller's own checks.
std::pair<pybind11::list, pybind11::bytes> contents_of(const pybind11::list& holders,
                                                       std::vector<uintptr_t> addresses);

bool still_hold(const pybind11::list& holders, const pybind11::list& contents,
                const pybind11::bytes& addresses);

}  // namespace pykernels::ops
