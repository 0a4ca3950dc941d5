// What Python calls, through ctypes: no PopART object may cross into another pybind11 module.
#include <cstddef>
#include <exception>
#include <mutex>
#include <string>

#include "backward_graphs.hpp"
#include "backward_op.hpp"
#include "grow_backward.hpp"

#define PAD_EXPORT extern "C" __attribute__((visibility("default")))

// The version of PopART whose headers this was built with.
PAD_EXPORT const char* popart_autodiff_built_for() { return PAD_POPART_VERSION; }

// Returns null, or a message that lasts until this thread's next call.
PAD_EXPORT const char* popart_autodiff_register(const char* key, const char* model,
                                                std::size_t size) {
  static std::once_flag once;
  thread_local std::string failure;
  try {
    std::call_once(once, [] {
      pad::BackwardOp::register_with_popart();
      popart::Transform::registerTransform(new pad::GrowBackward);
    });
    pad::GrowBackward::require_own_name();
    pad::backward_graphs::add(key, std::string(model, size));
    return nullptr;
  } catch (const std::exception& error) {
    failure = error.what();
    return failure.c_str();
  }
}
