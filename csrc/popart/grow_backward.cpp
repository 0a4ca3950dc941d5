#include "grow_backward.hpp"

#include <popart/error.hpp>
#include <popart/graph.hpp>
#include <popart/ir.hpp>
#include <typeinfo>
#include <vector>

#include "backward_graphs.hpp"
#include "backward_op.hpp"

namespace pad {
namespace {

std::size_t own_id() { return typeid(GrowBackward).hash_code(); }

// Removes every `BackwardOp`, and returns their keys.
std::vector<std::string> take_keys(popart::Graph& graph) {
  std::vector<BackwardOp*> ops;
  for (const auto& entry : graph.getOps()) {
    if (auto* op = dynamic_cast<BackwardOp*>(entry.second.get())) ops.push_back(op);
  }
  std::vector<std::string> keys;
  for (BackwardOp* op : ops) {
    keys.push_back(op->key());
    op->disconnectAllInputs();
    graph.eraseOp(op->id);
  }
  return keys;
}

}  // namespace

std::size_t GrowBackward::getId() const { return own_id(); }

void GrowBackward::require_own_name() {
  if (getIdFromName(kName) != own_id()) {
    throw popart::error("popart-autodiff: another transform is also named '{}'; rename it", kName);
  }
}

bool GrowBackward::apply(popart::Graph& graph) const {
  const std::vector<std::string> keys = take_keys(graph);
  if (keys.size() != 1) {
    throw popart::error(
        "popart-autodiff: there is no backward pass to grow; make the session from the `model` "
        "that register_transform returned, and name '{}' once in the options",
        kName);
  }
  // PopART's importer reads the Ir's own model, and adds its nodes to the main graph.
  popart::Ir& ir = graph.getIr();
  popart::Ir forward;
  forward.setOnnxModel(ir.getModel());
  ir.setOnnxModel(backward_graphs::at(keys.front())->getModel());
  ir.constructForwards();
  ir.setOnnxModel(forward.getModel());
  take_keys(graph);
  // PopART did this for the forward ops just before the checkpoint.
  if (!ir.virtualGraphsEnabled()) ir.unsetAllVirtualGraphIds();
  return true;
}

}  // namespace pad
