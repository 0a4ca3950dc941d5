#include "bindings.hpp"

PYBIND11_MODULE(_core, module) {
  using namespace pad::bindings;
  module.doc() = "The graph and the bookkeeping of reverse-mode differentiation.";

  const py::object base = py::module_::import("popart_autodiff_py.errors").attr("AutodiffError");
  py::register_exception<pad::Error>(module, "GraphError", base);

  bind_ir(module);
  bind_analyses(module);
  bind_growing(module);
  bind_editing(module);
  bind_stitching(module);
  bind_memory(module);
  bind_optimizer(module);
}
