// The border between Python and the kernels: arrays are checked here before any pointer is taken.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <initializer_list>
#include <string>

#include "stream.hpp"

namespace rapidmoe {

namespace py = pybind11;
using Array = const py::array&;
using Shape = std::initializer_list<py::ssize_t>;

inline void require(bool holds, const char* complaint) {
  if (!holds) throw py::value_error(complaint);
}

inline BlockType block_type(int number) {
  const auto type = BlockType(number);
  require(block_bytes(type) > 0, "no kernel for this type");
  return type;
}

// Rows that may lie apart, as in a slice of a wider matrix.
struct StridedRows {
  const float* start;
  int64_t stride;
  const float* operator[](int64_t row) const { return start + row * stride; }
};

// The arrays of one launch.
class Operands {
 public:
  template <class T>
  const T* in(Array array, const char* name, Shape shape) {
    return static_cast<const T*>(checked<T>(array, name, shape, 0).data());
  }

  template <class T>
  T* out(Array array, const char* name, Shape shape) {
    return static_cast<T*>(checked<T>(array, name, shape, 0).mutable_data());
  }

  StridedRows rows(Array array, const char* name, Shape shape) {
    const auto* start = static_cast<const float*>(checked<float>(array, name, shape, 1).data());
    return {start, array.strides(0) / py::ssize_t(sizeof(float))};
  }

  void keep(py::object owner) { owners_.append(std::move(owner)); }

  // An input that the pool's threads read in equal shares, whatever the other inputs hold. A replay prefetches it.
  template <class T>
  const T* weights(Array array, const char* name, Shape shape) {
    weights_ = {static_cast<const std::byte*>(array.data()), size_t(array.nbytes())};
    return in<T>(array, name, shape);
  }

  // Runs `work` without the GIL or, while the stream is recording, stores it for replay.
  template <class Work>
  void launch(Stream& stream, Work work) {
    if (stream.recording)
      return stream.recording->add(stream.pool, std::move(work), std::make_shared<py::list>(owners_), weights_);
    py::gil_scoped_release released;
    work();
  }

 private:
  template <class T>
  py::array checked(Array array, const char* name, Shape shape, int loose_axes) {
    bool fits = py::isinstance<py::array_t<T>>(array) && array.ndim() == py::ssize_t(shape.size());
    py::ssize_t stride = sizeof(T);
    for (int axis = int(shape.size()) - 1; fits && axis >= 0; stride *= shape.begin()[axis--]) {
      const bool packed = axis < loose_axes || array.shape(axis) <= 1 || array.strides(axis) == stride;
      fits = array.shape(axis) == shape.begin()[axis] && (packed || array.size() == 0);
    }
    if (!fits) {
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

// Each adds its launches to the module.
void bind_dense(py::module_&);
void bind_attention(py::module_&);
void bind_gated_delta(py::module_&);
void bind_router(py::module_&);
void bind_moe(py::module_&);
void bind_arbiter(py::module_&);
void bind_handoff(py::module_&);
void bind_quantize(py::module_&);

}  // namespace rapidmoe
