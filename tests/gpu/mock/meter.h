// Counts what the devices do. `Event` in __init__.py describes the fields.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <sstream>
#include <string>
#include <tuple>
#include <vector>

#include "tensorflow/core/framework/op_kernel.h"

namespace mock {
using namespace tensorflow;

// Whether an op only passes a buffer on, or reads its shape. Such ops cost a GPU nothing.
inline bool OnlyAliases(const std::string& op) {
  static const std::set<std::string> ops = {
      // The edges of a graph. The copies that they cause are counted where they are made.
      "_Arg", "_DeviceArg", "_Retval", "_DeviceRetval", "_Send", "_HostSend",
      // Control flow.
      "Switch", "_SwitchN", "Merge", "Enter", "Exit", "NextIteration", "LoopCond", "NoOp",
      // Views.
      "Const", "HostConst", "_EagerConst", "ReadVariableOp", "Identity", "IdentityN", "Reshape",
      "ExpandDims", "Squeeze", "Bitcast", "EnsureShape", "StopGradient", "PreventGradient",
      // Shapes.
      "Shape", "ShapeN", "Size", "Rank"};
  return ops.count(op);
}

// The tensors that a kernel has read and written so far.
inline std::vector<const Tensor*> TensorsOf(OpKernelContext* context) {
  std::vector<const Tensor*> tensors;
  auto add = [&](const Tensor* tensor) {
    if (tensor && tensor->IsInitialized() && DataTypeCanUseMemcpy(tensor->dtype())) {
      tensors.push_back(tensor);
    }
  };
  for (int i = 0; i < context->num_inputs(); ++i) {
    if (context->has_input(i) && !context->input_is_ref(i)) add(&context->input(i));
  }
  for (int i = 0; i < context->num_outputs(); ++i) add(context->mutable_output(i));
  return tensors;
}

class Meter {
 public:
  static Meter& Global() {
    static auto* meter = new Meter;  // Never destroyed, as TensorFlow's threads outlive `main`.
    return *meter;
  }

  void Add(const char* kind, int gpu, const std::string& name) {
    std::lock_guard lock(mutex_);
    events_[{kind, gpu, name, "", 0}].count++;
  }

  void AddCopy(const char* kind, int gpu, absl::string_view name, const Tensor& tensor) {
    std::lock_guard lock(mutex_);
    Record(events_, kind, gpu, std::string(name), {&tensor});
  }

  // Call these two once the kernel has run.
  void AddGpuKernel(int gpu, OpKernel* kernel, OpKernelContext* context) {
    bool on_host = kernel->num_outputs() > 0;
    for (MemoryType type : kernel->output_memory_types()) on_host &= type == HOST_MEMORY;
    std::lock_guard lock(mutex_);
    steps_on_gpu_.insert(context->step_id());
    if (OnlyAliases(kernel->type_string())) return;
    const char* kind = on_host ? "host_kernel" : "kernel";
    Record(events_, kind, gpu, kernel->type_string(), TensorsOf(context));
  }

  void AddCpuKernel(OpKernel* kernel, OpKernelContext* context) {
    if (OnlyAliases(kernel->type_string())) return;
    std::lock_guard lock(mutex_);
    Events& events = cpu_events_by_step_[context->step_id()];
    Record(events, "cpu_kernel", -1, kernel->type_string(), TensorsOf(context));
  }

  // Returns a line of tab-separated fields for each event, and starts again from zero.
  std::string Take() {
    std::lock_guard lock(mutex_);
    std::ostringstream lines;
    Print(events_, lines);
    // All parts of one call of a graph share a step id. The input pipeline has none on a GPU.
    for (const auto& [step, events] : cpu_events_by_step_) {
      if (steps_on_gpu_.count(step)) Print(events, lines);
    }
    events_.clear();
    cpu_events_by_step_.clear();
    steps_on_gpu_.clear();
    return lines.str();
  }

 private:
  // The kind, the GPU, the name, and the dtype and the elements of the largest tensor.
  using Key = std::tuple<std::string, int, std::string, std::string, int64_t>;
  struct Totals {
    int64_t count = 0;
    int64_t bytes = 0;
  };
  using Events = std::map<Key, Totals>;

  static void Record(Events& events, const char* kind, int gpu, const std::string& name,
                     const std::vector<const Tensor*>& tensors) {
    int64_t bytes = 0;
    const Tensor* largest = nullptr;
    for (const Tensor* tensor : tensors) {
      bytes += tensor->TotalBytes();
      if (!largest || tensor->NumElements() > largest->NumElements()) largest = tensor;
    }
    std::string dtype = largest ? DataTypeString(largest->dtype()) : "";
    Totals& totals = events[{kind, gpu, name, dtype, largest ? largest->NumElements() : 0}];
    totals.count++;
    totals.bytes += bytes;
  }

  static void Print(const Events& events, std::ostream& lines) {
    for (const auto& [key, totals] : events) {
      std::apply([&](const auto&... field) { ((lines << field << '\t'), ...); }, key);
      lines << totals.count << '\t' << totals.bytes << '\n';
    }
  }

  std::mutex mutex_;
  Events events_;
  std::map<int64_t, Events> cpu_events_by_step_;
  std::set<int64_t> steps_on_gpu_;
};

}  // namespace mock
