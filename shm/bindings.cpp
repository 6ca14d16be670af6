// rapidmoe.shm._native: signals and mailboxes over buffers that Python owns, and NUMA binding.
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

using Bytes = py::array_t<uint8_t, py::array::c_style>;

void* aligned_start(Bytes region, size_t needed) {
  void* start = region.mutable_data();
  if (size_t(region.size()) < needed || reinterpret_cast<uintptr_t>(start) % 64 != 0)
    throw py::value_error("the region must start on a cache line and hold " + std::to_string(needed) + " bytes");
  return start;
}

void bind_to_node(Bytes region, unsigned node) {
  constexpr unsigned kBits = 8 * sizeof(unsigned long);
  std::vector<unsigned long> mask(node / kBits + 2);
  mask[node / kBits] = 1ul << node % kBits;
  if (syscall(SYS_mbind, region.mutable_data(), region.size(), MPOL_BIND, mask.data(), mask.size() * kBits, 0) != 0) {
    PyErr_SetFromErrno(PyExc_OSError);
    throw py::error_already_set();
  }
}

// Views of what a GPU's kernels address. Each has a step's rows on its last axis but one.
py::dict parts(const py::object& owner) {
  const Tray& tray = owner.cast<const Tray&>();
  const auto view = [&]<class T>(T* start, std::vector<py::ssize_t> shape) {
    return py::array_t<T>(shape, start, owner);
  };
  const auto words = [](void* start) { return static_cast<int32_t*>(start); };
  const auto [rows, top_k, width, hidden, slices, _] = tray.shape;
  return py::dict(
      "request"_a = view(words(tray.request), {1, sizeof(Request) / 4}), "inputs"_a = view(tray.inputs, {rows, hidden}),
      "records"_a = view(words(tray.records), {rows, top_k * py::ssize_t(sizeof(Record) / 4)}),
      "neurons"_a = view(tray.neurons, {rows, top_k * width}), "gate"_a = view(tray.gate, {rows, top_k * width}),
      "up"_a = view(tray.up, {rows, top_k * width}), "activations"_a = view(tray.activations, {rows, top_k * width}),
      "outputs"_a = view(tray.outputs, {slices, rows, hidden}), "refined"_a = view(tray.refined, {slices, rows, 1}));
}

std::vector<uintptr_t> addresses(const Tray& tray, const Signal* flags) {
  std::vector<uintptr_t> each;
  for (int slice = 0; slice < tray.shape.slices; ++slice) each.push_back(reinterpret_cast<uintptr_t>(flags + slice));
  return each;
}

void ask_for_weights(Tray& tray, int layer, const std::vector<int>& experts, bool residuals) {
  const int32_t count = experts.size();
  if (count > tray.shape.records()) throw py::value_error("too many experts for one request");
  for (int row = 0; row < count; ++row) tray.records[row] = {row, experts[row], 1, 0, 0, 0};
  *tray.request = {layer, true, count, count, 0, residuals};
  tray.post();
}

Mailbox open_mailbox(MailboxShape shape, Bytes region, const std::vector<Signal*>& doorbells) {
  if (std::ssize(doorbells) != shape.slices) throw py::value_error("a mailbox needs one doorbell for each slice");
  return {shape, aligned_start(region, Mailbox::bytes(shape)), doorbells};
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.attr("SIGNAL_BYTES") = sizeof(Signal);
  module.attr("STAGED_EXPERTS") = kStagedExperts;
  module.def("bind_to_node", &bind_to_node, "region"_a.noconvert(), "node"_a);

  py::class_<Signal, std::unique_ptr<Signal, py::nodelete>>(module, "Signal")
      .def_static(
          "at", [](Bytes region) { return static_cast<Signal*>(aligned_start(region, sizeof(Signal))); },
          "region"_a.noconvert(), py::return_value_policy::reference, py::keep_alive<0, 1>())
      .def("store", &Signal::store, "value"_a)
      .def(
          "reaches",
          [](Signal& signal, uint32_t count, bool own_core, double timeout_s) {
            return signal.wait([=](uint32_t value) { return int32_t(value - count) >= 0; },  // counts wrap around
                               own_core ? Patience::on(true) : Patience::none(), timeout_s);
          },
          "count"_a, "own_core"_a, "timeout_s"_a, py::call_guard<py::gil_scoped_release>());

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
      .def_property_readonly("parts", &parts)
      .def_property_readonly("requested", [](const Tray& tray) { return addresses(tray, tray.requested); })
      .def_property_readonly("answered", [](const Tray& tray) { return addresses(tray, tray.answered); })
      .def_property_readonly("staged",
                             [](const py::object& owner) {
                               const Tray& tray = owner.cast<const Tray&>();
                               return Bytes(tray.shape.staging_bytes, tray.staged, owner);
                             })
      .def_property_readonly("busy_ns", &Tray::busy_ns)
      .def("post", &Tray::post)
      .def("ask_for_weights", &ask_for_weights, "layer"_a, "experts"_a, "residuals"_a)
      .def(
          "await_answer",
          [](Tray& tray, bool spin) { tray.await_answer(spin ? Patience::on(true) : Patience::none()); }, "spin"_a,
          py::call_guard<py::gil_scoped_release>())
      .def("check_refusal", &Tray::check_refusal)
      .def("answer", [](Tray& tray) {
        for (int slice = 0; slice < tray.shape.slices; ++slice) tray.answer(slice, false);
      });

  py::class_<Mailbox>(module, "Mailbox")
      .def(py::init(&open_mailbox), "shape"_a, "region"_a.noconvert(), "doorbells"_a, py::keep_alive<1, 3>(),
           py::keep_alive<1, 4>())
      .def_readonly("shape", &Mailbox::shape)
      .def_property_readonly("region",
                             [](const py::object& owner) {
                               const Mailbox& box = owner.cast<const Mailbox&>();
                               return Bytes(Mailbox::bytes(box.shape), reinterpret_cast<uint8_t*>(box.expected), owner);
                             })
      .def_readonly("refining", &Mailbox::refining)
      .def_readonly("missing", &Mailbox::missing)
      .def_readonly("staging", &Mailbox::staging)
      .def("expect", &Mailbox::expect, "requests"_a);
}
