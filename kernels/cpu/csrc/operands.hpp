// Checks the arrays that Python passes to a kernel, before any pointer to them is taken.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <initializer_list>
#include <optional>
#include <string>

#include "stream.hpp"

namespace rapidmoe {

namespace py = pybind11;
using Array = const py::array&;
using OptionalArray = const std::optional<py::array>&;
using Shape = std::initializer_list<py::ssize_t>;

// Raises ValueError in Python unless the condition holds.
inline void require(bool condition, const char* message) {
  if (!condition) throw py::value_error(message);
}

// Points to rows that may lie apart, as they do in a slice of a wider matrix.
template <class T>
struct Strided {
  const T* start;
  int64_t stride;  // This counts elements.
  const T* operator[](int64_t row) const { return start + row * stride; }
};
using StridedRows = Strided<float>;

// Checks the arrays of one kernel launch, keeps them alive, and then runs or records the launch. An array of the wrong
// type, shape or layout raises a ValueError that gives its `name`.
class Operands {
 public:
  // Returns the data of a contiguous input.
  template <class T>
  const T* in(Array array, const char* name, Shape shape) {
    return static_cast<const T*>(checked<T>(array, name, shape, /*strided_axes=*/0).data());
  }

  // Returns the data of a contiguous, writable output.
  template <class T>
  T* out(Array array, const char* name, Shape shape) {
    return static_cast<T*>(checked<T>(array, name, shape, /*strided_axes=*/0).mutable_data());
  }

  // Returns an input whose first axis may have any stride.
  template <class T = float>
  Strided<T> rows(Array array, const char* name, Shape shape) {
    const auto* start = static_cast<const T*>(checked<T>(array, name, shape, /*strided_axes=*/1).data());
    return {start, array.strides(0) / py::ssize_t(sizeof(T))};
  }

  // These two take an input that may be None, and then return a null pointer.
  template <class T>
  const T* optional_in(OptionalArray array, const char* name, Shape shape) {
    return array ? in<T>(*array, name, shape) : nullptr;
  }
  StridedRows optional_rows(OptionalArray array, const char* name, Shape shape) {
    return array ? rows(*array, name, shape) : StridedRows{};
  }

  // Keeps a Python object alive for as long as the launch can run.
  void keep(py::object owner) { owners_.append(std::move(owner)); }

  // Returns an input that the pool's threads read in equal parts, whatever the other inputs hold. When the launch is
  // replayed, idle threads prefetch it. Several count as one if each begins where the one before it ends.
  template <class T>
  const T* weights(Array array, const char* name, Shape shape) {
    const Bytes bytes{static_cast<const std::byte*>(array.data()), size_t(array.nbytes())};
    const bool continues = weights_.data() + weights_.size() == bytes.data();
    weights_ = continues ? Bytes{weights_.data(), weights_.size() + bytes.size()} : bytes;
    return in<T>(array, name, shape);
  }

  // Runs `work` without the GIL or, while the stream is recording, stores it for replay.
  template <class Work>
  void launch(Stream& stream, Work work) {
    if (stream.recording) {
      const auto kept = std::make_shared<py::list>();
      for (const py::handle owner : owners_)
        if (!lies_in(stream.graph_memory, owner)) kept->append(owner);
      stream.recording->add(stream.pool, std::move(work), kept, weights_);
      return;
    }
    py::gil_scoped_release released;
    work();
  }

 private:
  static bool lies_in(const std::vector<Bytes>& regions, py::handle owner) {
    if (!py::isinstance<py::array>(owner)) return false;
    const auto* start = static_cast<const std::byte*>(py::reinterpret_borrow<py::array>(owner).data());
    return std::ranges::any_of(
        regions, [=](Bytes bytes) { return bytes.data() <= start && start < std::to_address(bytes.end()); });
  }

  // Tells whether the array has this type and shape, and is contiguous in all but its first `strided_axes` axes.
  template <class T>
  static bool matches(Array array, Shape shape, int strided_axes) {
    if (!py::isinstance<py::array_t<T>>(array) || array.ndim() != py::ssize_t(shape.size())) return false;
    py::ssize_t contiguous_stride = sizeof(T);
    for (int axis = int(shape.size()) - 1; axis >= 0; --axis) {
      const py::ssize_t size = shape.begin()[axis];
      if (array.shape(axis) != size) return false;
      const bool stride_matters = axis >= strided_axes && size > 1;
      if (stride_matters && array.strides(axis) != contiguous_stride && array.size() > 0) return false;
      contiguous_stride *= size;
    }
    return true;
  }

  // Raises ValueError unless the array `matches`, and keeps it alive for as long as the kernel can run.
  template <class T>
  py::array checked(Array array, const char* name, Shape shape, int strided_axes) {
    if (!matches<T>(array, shape, strided_axes)) {
      py::list wanted;
      for (const py::ssize_t size : shape) wanted.append(size);
      throw py::value_error(py::str("{} must be a contiguous {} array of shape {}, not {} {}")
                                .format(name, py::dtype::of<T>(), py::tuple(wanted), array.dtype(), array.attr("shape"))
                                .template cast<std::string>());
    }
    keep(array);
    return array;
  }

  py::list owners_;
  Bytes weights_;
};

// Each of these adds the launches of one source file to the Python module.
void bind_matrices(py::module_&);
void bind_dense(py::module_&);
void bind_attention(py::module_&);
void bind_sparse_attention(py::module_&);
void bind_entries(py::module_&);
void bind_gated_delta(py::module_&);
void bind_streams(py::module_&);
void bind_router(py::module_&);
void bind_moe(py::module_&);
void bind_arbiter(py::module_&);
void bind_handoff(py::module_&);
void bind_quantize(py::module_&);

}  // namespace rapidmoe

// Lets a launch take Python's `Activation`. None stands for the default, which is plain SwiGLU.
template <>
struct pybind11::detail::type_caster<rapidmoe::Activation> {
  PYBIND11_TYPE_CASTER(rapidmoe::Activation, const_name("Activation"));

  bool load(handle source, bool) {
    if (source.is_none()) return true;
    const object limit = source.attr("limit");
    if (!limit.is_none()) value.limit = limit.cast<float>();
    rapidmoe::require(value.limit > 0, "an activation's limit must be positive");
    value.alpha = source.attr("alpha").cast<float>();
    value.up_offset = source.attr("up_offset").cast<float>();
    return true;
  }
};
