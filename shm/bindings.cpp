// Builds rapidmoe.shm._native, which lays signals and mailboxes over memory that Python owns, and binds memory to a
// NUMA node. _native.pyi documents each name.
#include <linux/mempolicy.h>
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>
#include <vector>

#include "shm/mailbox.hpp"

namespace py = pybind11;
using namespace py::literals;
using namespace rapidmoe;

namespace {

using Region = py::array_t<uint8_t, py::array::c_style>;

// Returns the region's address, after checking its alignment and its size.
void* checked_start(Region region, size_t needed_bytes) {
  void* start = region.mutable_data();
  if (size_t(region.size()) < needed_bytes || reinterpret_cast<uintptr_t>(start) % kCacheLineBytes != 0)
    throw py::value_error("the region must start on a cache line and hold " + std::to_string(needed_bytes) + " bytes");
  return start;
}

void bind_to_node(Region region, unsigned node) {
  constexpr unsigned kWordBits = 8 * sizeof(unsigned long);
  // The kernel reads one bit fewer than it is told to, so the mask has a spare word.
  std::vector<unsigned long> mask(node / kWordBits + 2);
  mask[node / kWordBits] = 1ul << (node % kWordBits);
  const size_t mask_bits = mask.size() * kWordBits;
  if (syscall(SYS_mbind, region.mutable_data(), region.size(), MPOL_BIND, mask.data(), mask_bits, 0) != 0) {
    PyErr_SetFromErrno(PyExc_OSError);
    throw py::error_already_set();
  }
}

WaitPolicy wait_policy(bool spin) { return spin ? WaitPolicy::for_core(true) : WaitPolicy::sleep_at_once(); }

Signal* signal_at(Region region) { return static_cast<Signal*>(checked_start(region, sizeof(Signal))); }

bool signal_reaches(Signal& signal, uint32_t count, bool own_core, double timeout_s) {
  // The counter wraps around, so the sign of the difference tells which is ahead.
  const auto reached = [=](uint32_t value) { return int32_t(value - count) >= 0; };
  return signal.wait(reached, wait_policy(own_core), timeout_s);
}

// Returns views of the parts that a GPU's kernels address. Each has a step's rows on its last axis but one.
py::dict tray_parts(const py::object& owner) {
  const Tray& tray = owner.cast<const Tray&>();
  const MailboxShape& shape = tray.shape;
  const auto view = [&]<class T>(T* start, std::vector<py::ssize_t> sizes) {
    return py::array_t<T>(sizes, start, owner);
  };
  constexpr py::ssize_t kRequestWords = sizeof(Request) / sizeof(int32_t);
  constexpr py::ssize_t kRecordWords = sizeof(Record) / sizeof(int32_t);
  const py::ssize_t row_entries = shape.top_k * shape.width;

  py::dict parts;
  parts["request"] = view(reinterpret_cast<int32_t*>(tray.request), {1, kRequestWords});
  parts["inputs"] = view(tray.inputs, {shape.rows, shape.hidden});
  parts["records"] = view(reinterpret_cast<int32_t*>(tray.records), {shape.rows, shape.top_k * kRecordWords});
  parts["neurons"] = view(tray.neurons, {shape.rows, row_entries});
  parts["depths"] = view(tray.depths, {shape.rows, row_entries});
  parts["gate"] = view(tray.gate, {shape.rows, row_entries});
  parts["up"] = view(tray.up, {shape.rows, row_entries});
  parts["activations"] = view(tray.activations, {shape.rows, row_entries});
  parts["outputs"] = view(tray.outputs, {shape.slices, shape.rows, shape.hidden});
  parts["refined"] = view(tray.refined, {shape.slices, shape.rows, 1});
  return parts;
}

// Returns a view of a staging tray's reply. `owner` is the tray, which the view keeps alive.
Region staged_weights(const py::object& owner) {
  const Tray& tray = owner.cast<const Tray&>();
  return Region(tray.shape.staging_bytes, tray.staged, owner);
}

// Returns the address of each slice's flag, for a CUDA stream to write or wait for.
std::vector<uintptr_t> flag_addresses(const Tray& tray, const Signal* flags) {
  std::vector<uintptr_t> addresses;
  for (int slice = 0; slice < tray.shape.slices; ++slice)
    addresses.push_back(reinterpret_cast<uintptr_t>(flags + slice));
  return addresses;
}

// Posts a request that the CPU workers copy these experts into a staging tray. Their `stage` 0 is their bases.
void ask_for_weights(Tray& tray, int layer, const std::vector<int>& experts, int stage) {
  const int32_t count = experts.size();
  if (count > tray.shape.records()) throw py::value_error("too many experts for one request");
  for (int row = 0; row < count; ++row)
    tray.records[row] = {.row = row, .expert = experts[row], .weight = 1, .threshold = 0, .first = 0, .count = 0};
  *tray.request = {.layer = layer, .urgent = true, .rows = count, .records = count, .entries = 0, .stage = stage};
  tray.post();
}

// Raises every CPU worker's `answered` flag in its stead, which releases a CUDA stream that waits for a dead one.
void answer_for_all_slices(Tray& tray) {
  for (int slice = 0; slice < tray.shape.slices; ++slice) tray.answer(slice, /*refused=*/false);
}

Mailbox open_mailbox(MailboxShape shape, Region region, const std::vector<Signal*>& doorbells) {
  if (std::ssize(doorbells) != shape.slices) throw py::value_error("a mailbox needs one doorbell for each slice");
  return Mailbox(shape, checked_start(region, Mailbox::bytes(shape)), doorbells);
}

Region mailbox_region(const py::object& owner) {
  const Mailbox& mailbox = owner.cast<const Mailbox&>();
  auto* start = reinterpret_cast<uint8_t*>(mailbox.expected);  // It is the first thing in the region.
  return Region(Mailbox::bytes(mailbox.shape), start, owner);
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  using ReleaseGil = py::call_guard<py::gil_scoped_release>;

  module.attr("SIGNAL_BYTES") = sizeof(Signal);
  module.attr("STAGED_EXPERTS") = kStagedExperts;
  module.def("bind_to_node", &bind_to_node, "region"_a.noconvert(), "node"_a);

  py::class_<Signal, std::unique_ptr<Signal, py::nodelete>>(module, "Signal")
      .def_static("at", &signal_at, "region"_a.noconvert(), py::return_value_policy::reference, py::keep_alive<0, 1>())
      .def("store", &Signal::store, "value"_a)
      .def("reaches", &signal_reaches, "count"_a, "own_core"_a, "timeout_s"_a, ReleaseGil());

  py::class_<MailboxShape>(module, "MailboxShape")
      .def(py::init<int64_t, int64_t, int64_t, int64_t, int64_t, int64_t>(), "rows"_a, "top_k"_a, "width"_a, "hidden"_a,
           "slices"_a = 1, "staging_bytes"_a = 0)
      .def_readonly("rows", &MailboxShape::rows)
      .def_readonly("top_k", &MailboxShape::top_k)
      .def_readonly("width", &MailboxShape::width)
      .def_readonly("hidden", &MailboxShape::hidden)
      .def_readonly("slices", &MailboxShape::slices)
      .def_property_readonly("bytes", &Mailbox::bytes);

  py::class_<Tray>(module, "Tray")
      .def_property_readonly("parts", &tray_parts)
      .def_property_readonly("requested", [](const Tray& tray) { return flag_addresses(tray, tray.requested); })
      .def_property_readonly("answered", [](const Tray& tray) { return flag_addresses(tray, tray.answered); })
      .def_property_readonly("staged", &staged_weights)
      .def_property_readonly("busy_ns", &Tray::busy_ns)
      .def("post", &Tray::post)
      .def("ask_for_weights", &ask_for_weights, "layer"_a, "experts"_a, "stage"_a)
      .def(
          "await_answer", [](Tray& tray, bool spin) { tray.await_answer(wait_policy(spin)); }, "spin"_a, ReleaseGil())
      .def("check_refusal", &Tray::check_refusal)
      .def("answer", &answer_for_all_slices);

  py::class_<Mailbox>(module, "Mailbox")
      .def(py::init(&open_mailbox), "shape"_a, "region"_a.noconvert(), "doorbells"_a, py::keep_alive<1, 3>(),
           py::keep_alive<1, 4>())
      .def_readonly("shape", &Mailbox::shape)
      .def_property_readonly("region", &mailbox_region)
      .def_readonly("refining", &Mailbox::refining)
      .def_readonly("missing", &Mailbox::missing)
      .def_readonly("staging", &Mailbox::staging)
      .def("expect", &Mailbox::expect, "requests"_a);
}
