#pragma once

#include <cstddef>
#include <popart/transforms/transform.hpp>
#include <string>

namespace pad {

// Replaces the main graph's `BackwardOp` with the backward graph that it names.
// One instance serves every model, so no two registrations compete for a name.
class GrowBackward : public popart::Transform {
 public:
  static constexpr const char* kName = "PopartAutodiff";
  // The one checkpoint before patterns rename or remove forward tensors.
  static constexpr const char* kCheckpoint = "Fwd0";

  // Throws if PopART would take the name for another transform.
  static void require_own_name();

  bool apply(popart::Graph& graph) const override;
  std::size_t getId() const override;
  std::string getName() const override { return kName; }
};

}  // namespace pad
