#include <algorithm>
#include <unordered_set>

#include "../clean_up.hpp"
#include "../graph_copy.hpp"
#include "../node_writer.hpp"
#include "../type_spreading.hpp"
#include "bindings.hpp"

namespace pad::bindings {
namespace {

using namespace pybind11::literals;

// These selections run here so that Python never walks the ops that a pass has no use for.

template <typename Keep>
Ops select_ops(Graph& graph, Keep keep) {
  Ops selected;
  const Ops all = graph.ops();
  if (std::none_of(all.begin(), all.end(), [&](const Op* op) { return keep(*op); })) return {};
  for (Op* op : graph.schedule()) {
    if (keep(*op)) selected.push_back(op);
  }
  return selected;
}

Ops ops_of_type(Graph& graph, const std::unordered_set<std::string>& types) {
  return select_ops(graph, [&](const Op& op) { return types.count(op.kind().type) > 0; });
}

Ops calling_ops(Graph& graph) {
  return select_ops(graph, [](const Op& op) { return !op.callees().empty(); });
}

Ops non_differentiable_ops(Graph& graph) {
  return select_ops(graph,
                    [](const Op& op) { return op.output(0) && !op.output(0)->differentiable; });
}

Tensors undefined_tensors(Graph& graph) {
  Tensors undefined;
  for (Tensor* tensor : graph.tensors()) {
    if (!tensor->producer() && !tensor->is_graph_input()) undefined.push_back(tensor);
  }
  return undefined;
}

std::vector<std::pair<std::string, std::string>> kinds_of(const Ops& ops) {
  std::unordered_set<const OpKind*> seen;
  std::vector<std::pair<std::string, std::string>> kinds;
  for (const Op* op : ops) {
    if (seen.insert(&op->kind()).second) kinds.emplace_back(op->kind().domain, op->kind().type);
  }
  return kinds;
}

py::bytes write(Graph& graph, unsigned field_number,
                const std::unordered_map<const Tensor*, std::string>& renamed,
                const std::unordered_map<const Op*, std::pair<std::string, py::bytes>>& calls) {
  std::unordered_map<const Op*, CallSpelling> spellings;
  for (const auto& [op, call] : calls) spellings[op] = {call.first, call.second};
  return write_nodes(graph, field_number, renamed, spellings);
}

}  // namespace

void bind_editing(py::module_& module) {
  module.def("reachable_graphs", &reachable_graphs, "root"_a, kHandle)
      .def("inline_graph", &inline_graph, "source"_a, "target"_a, "arguments"_a, kHandle)
      .def("clone_graph", &clone_graph, "source"_a, "id"_a, kHandle)
      .def("requeue", &requeue, "op"_a, kHandle)
      .def("remove_dead", &remove_dead, "graph"_a, "keep_writes"_a = true)
      .def("merge_repeated", &merge_repeated, "graph"_a)
      .def("skip_backward_copies", &skip_backward_copies, "graph"_a, "op_type"_a)
      .def("spread_types", &spread_types, "graph"_a, "type_op"_a)
      .def("ops_of_type", &ops_of_type, "graph"_a, "types"_a, kHandle)
      .def("calling_ops", &calling_ops, "graph"_a, kHandle)
      .def("non_differentiable_ops", &non_differentiable_ops, "graph"_a, kHandle)
      .def("undefined_tensors", &undefined_tensors, "graph"_a, kHandle)
      .def(
          "op_kinds", [](Graph& graph) { return kinds_of(graph.ops()); }, "graph"_a,
          "The distinct (domain, op type) pairs of a graph.")
      .def("write_nodes", &write, "graph"_a, "field_number"_a, "renamed"_a, "calls"_a);
}

}  // namespace pad::bindings
