#include "ops/watch.h"

#include <cstring>
#include <string_view>

namespace pykernels::ops {
namespace {

namespace py = pybind11;

PyObject* table_of(py::handle holder) {
  PyObject* table = holder.ptr();
  if (PyType_Check(table)) table = reinterpret_cast<PyTypeObject*>(table)->tp_dict;
  if (table && (PyDict_Check(table) || PyList_Check(table))) return table;
  throw py::type_error("only dicts, lists and classes can be watched");
}

// The holder itself comes last, and so marks the end.
template <class Body>
void for_each_entry(py::handle holder, Body body) {
  PyObject* const table = table_of(holder);
  if (PyDict_Check(table)) {
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(table, &at, &key, &value);) body(key), body(value);
  }
  // An OrderedDict keeps its order elsewhere.
  if (PyList_Check(table) || (!PyDict_CheckExact(table) && PyDict_GET_SIZE(table) > 1)) {
    for (const py::handle entry : py::handle(table)) body(entry.ptr());
  }
  body(holder.ptr());
}

// About where a dict keeps its entries.
void add_addresses(const PyDictObject* dict, std::vector<uintptr_t>& addresses) {
  constexpr int64_t kLine = 64, kEntryBytes = 16;
  const void* entries = dict->ma_values ? static_cast<void*>(dict->ma_values) : dict->ma_keys;
  addresses.push_back(reinterpret_cast<uintptr_t>(&dict->ma_keys));
  for (int64_t at = 0; dict->ma_used && at < kLine + dict->ma_used * kEntryBytes; at += kLine)
    addresses.push_back(reinterpret_cast<uintptr_t>(entries) + at);
}

}  // namespace

std::pair<py::list, py::bytes> contents_of(const py::list& holders,
                                           std::vector<uintptr_t> addresses) {
  py::list contents;
  for (const py::handle holder : holders) {
    for_each_entry(holder, [&](PyObject* entry) { contents.append(py::handle(entry)); });
    if (PyObject* table = table_of(holder); PyDict_Check(table))
      add_addresses(reinterpret_cast<PyDictObject*>(table), addresses);
  }
  const char* bytes = reinterpret_cast<const char*>(addresses.data());
  return {contents, py::bytes(bytes, addresses.size() * sizeof(uintptr_t))};
}

bool still_hold(const py::list& holders, const py::list& contents, const py::bytes& addresses) {
  const std::string_view bytes = addresses;
  for (size_t at = 0; at + sizeof(void*) <= bytes.size(); at += sizeof(void*)) {
    void* address;
    std::memcpy(&address, bytes.data() + at, sizeof(address));
    __builtin_prefetch(address, 0, 2);
  }
  Py_ssize_t next = 0;
  bool is_same = true;
  for (const py::handle holder : holders) {
    for_each_entry(holder, [&](PyObject* entry) {
      is_same = is_same && next < PyList_GET_SIZE(contents.ptr()) &&
                entry == PyList_GET_ITEM(contents.ptr(), next++);
    });
  }
  return is_same;
}

}  // namespace pykernels::ops
