// rapidmoe.shm._native: signals and mailboxes over buffers that Python owns, and NUMA binding.
#include <linux/mempolicy.h>
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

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

// Views of what a GPU's kernels and stream address, as 32-bit words.
py::dict parts(const py::object& owner) {
  const Mailbox& box = owner.cast<const Mailbox&>();
  const auto words = [&](void* start, int64_t bytes) {
    return py::array_t<int32_t>(bytes / 4, static_cast<int32_t*>(start), owner);
  };
  const auto floats = [&](float* start, int64_t count) { return py::array_t<float>(count, start, owner); };
  const int64_t entries = box.shape.entries(), states = box.shape.rows * box.shape.hidden;
  return py::dict("requested"_a = words(box.requested, 4), "answered"_a = words(box.answered, 4),
                  "request"_a = words(box.request, sizeof(Request)), "inputs"_a = floats(box.inputs, states),
                  "records"_a = words(box.records, box.shape.records() * sizeof(Record)),
                  "neurons"_a = words(box.neurons, 4 * entries), "gate"_a = floats(box.gate, entries),
                  "up"_a = floats(box.up, entries), "activations"_a = floats(box.activations, entries),
                  "outputs"_a = floats(box.outputs, states));
}

Bytes region(const py::object& owner) {
  const Mailbox& box = owner.cast<const Mailbox&>();
  return Bytes(Mailbox::bytes(box.shape), reinterpret_cast<uint8_t*>(box.requested), owner);
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.attr("SIGNAL_BYTES") = sizeof(Signal);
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
      .def(py::init<int64_t, int64_t, int64_t, int64_t>(), "rows"_a, "top_k"_a, "width"_a, "hidden"_a)
      .def_readonly("rows", &MailboxShape::rows)
      .def_readonly("top_k", &MailboxShape::top_k)
      .def_readonly("width", &MailboxShape::width)
      .def_readonly("hidden", &MailboxShape::hidden)
      .def_property_readonly("bytes", &Mailbox::bytes);

  py::class_<Mailbox>(module, "Mailbox")
      .def(py::init([](MailboxShape shape, Bytes region, Signal& doorbell) {
             return Mailbox(shape, aligned_start(region, Mailbox::bytes(shape)), &doorbell);
           }),
           "shape"_a, "region"_a.noconvert(), "doorbell"_a, py::keep_alive<1, 3>(), py::keep_alive<1, 4>())
      .def_readonly("shape", &Mailbox::shape)
      .def_property_readonly("region", &region)
      .def_property_readonly("parts", &parts)
      .def("expect", &Mailbox::expect, "requests"_a)
      .def("post", &Mailbox::post)
      .def(
          "await_answer", [](Mailbox& box) { box.await_answer(Patience::on(true)); },
          py::call_guard<py::gil_scoped_release>())
      .def("check_refusal", &Mailbox::check_refusal)
      .def("answer", [](Mailbox& box) { box.answer(false); });
}
