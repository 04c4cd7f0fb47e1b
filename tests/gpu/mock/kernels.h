// Gives every GPU kernel a body that runs on the host.
//
// The registrations stay as they are: which ops and dtypes have a GPU kernel, and which of its
// arguments live in the host's memory. They are all that the placer and the partitioner go by.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "meter.h"
#include "nccl.h"
#include "tensorflow/core/framework/kernel_def_util.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace tensorflow {
void* GlobalKernelRegistry();
}

namespace mock {

// These two repeat the layout of private structs in TensorFlow's op_kernel.cc.
struct KernelRegistration {
  KernelDef def;
  std::string class_name;
  std::unique_ptr<kernel_factory::OpKernelFactory> factory;
};
struct KernelRegistry {
  mutex lock;
  std::unordered_multimap<std::string, KernelRegistration> kernels;
};

// Builds the CPU's kernel for the same op and dtypes: the GPU kernel's twin.
class TwinFactory : public kernel_factory::OpKernelFactory {
 public:
  explicit TwinFactory(std::vector<const KernelRegistration*> twins) : twins_(std::move(twins)) {}

  OpKernel* Create(OpKernelConstruction* construction) override {
    const NodeDef& node = construction->def();
    Meter::Global().Add("build", -1, node.op());
    if (node.op() == "NcclAllReduce") return new NcclSum(construction);
    for (const KernelRegistration* twin : twins_) {
      bool matches = false;
      if (KernelAttrsMatch(twin->def, node, &matches).ok() && matches) {
        return twin->factory->Create(construction);
      }
    }
    construction->CtxFailure(absl::UnimplementedError(
        "A limit of the mock GPU: no CPU kernel can stand in for " + node.op()));
    return nullptr;
  }

 private:
  const std::vector<const KernelRegistration*> twins_;
};

// Collective ops have one kernel for all devices but the CPU.
class CollectiveFactory : public kernel_factory::OpKernelFactory {
 public:
  explicit CollectiveFactory(std::unique_ptr<OpKernelFactory> stock) : stock_(std::move(stock)) {}

  OpKernel* Create(OpKernelConstruction* construction) override {
    if (!HasNodeAttr(construction->def(), "communication_hint")) return stock_->Create(construction);
    return CreateCollective(construction, [&] { return stock_->Create(construction); });
  }

 private:
  const std::unique_ptr<OpKernelFactory> stock_;
};

// Returns false if the registry is not laid out as we think.
inline bool ReplaceGpuKernels() {
  size_t expected = GetAllRegisteredKernels().kernel_size();
  auto& kernels = static_cast<KernelRegistry*>(GlobalKernelRegistry())->kernels;
  if (kernels.size() != expected) return false;

  std::map<std::string, std::vector<const KernelRegistration*>> twins_by_op;
  for (const char* device_type : {"CPU", "DEFAULT"}) {  // In order of preference.
    for (const auto& [key, kernel] : kernels) {
      if (kernel.def.device_type() == device_type && kernel.def.label().empty()) {
        twins_by_op[kernel.def.op()].push_back(&kernel);
      }
    }
  }
  for (auto& [key, kernel] : kernels) {
    if (kernel.def.device_type() == "GPU") {
      kernel.factory = std::make_unique<TwinFactory>(twins_by_op[kernel.def.op()]);
    }
    if (kernel.def.device_type() != "CPU" && kernel.def.op().rfind("Collective", 0) == 0) {
      kernel.factory = std::make_unique<CollectiveFactory>(std::move(kernel.factory));
    }
  }
  return true;
}

}  // namespace mock
