// Gives every GPU kernel a body that runs on the host.
//
// The registrations stay as they are: which ops and dtypes have a GPU kernel, and which of its
// arguments live in the host's memory. They are all that the placer and the partitioner go by.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "meter.h"
#include "tensorflow/core/framework/kernel_def_util.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/platform/env.h"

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

// NCCL's sum within one process has no CPU kernel. Each device's call waits here for the others,
// and the last to arrive adds up for all.
class NcclSum : public AsyncOpKernel {
 public:
  explicit NcclSum(OpKernelConstruction* construction) : AsyncOpKernel(construction) {
    std::string reduction;
    OP_REQUIRES_OK(construction, construction->GetAttr("reduction", &reduction));
    OP_REQUIRES_OK(construction, construction->GetAttr("shared_name", &shared_name_));
    OP_REQUIRES_OK(construction, construction->GetAttr("num_devices", &num_devices_));
    OP_REQUIRES(construction, reduction == "sum",
                absl::UnimplementedError("The mock GPU's NCCL can only sum."));
  }

  void ComputeAsync(OpKernelContext* context, DoneCallback done) override {
    Meter::Global().Add("collective", -1, "nccl");
    Meeting meeting(shared_name_, context->step_id());
    std::lock_guard lock(mutex_);
    std::vector<Call>& calls = waiting_[meeting];
    calls.push_back({context, std::move(done)});
    if (calls.size() == static_cast<size_t>(num_devices_)) {
      for (Call& call : calls) call.context->SetStatus(Sum(calls, call.context));
      Finish(meeting);
    } else if (calls.size() == 1) {
      Env::Default()->SchedClosureAfter(kPatienceMicros, [meeting] { GiveUp(meeting); });
    }
  }

 private:
  using Meeting = std::pair<std::string, int64_t>;  // The op's shared name, and the step.
  struct Call {
    OpKernelContext* context;
    DoneCallback done;
  };
  static constexpr int64_t kPatienceMicros = 30'000'000;

  static void GiveUp(const Meeting& meeting) {
    std::lock_guard lock(mutex_);
    if (!waiting_.count(meeting)) return;
    for (Call& call : waiting_[meeting]) {
      call.context->SetStatus(absl::DeadlineExceededError(
          "NCCL would hang: a device never ran its NcclAllReduce. Was that op pruned?"));
    }
    Finish(meeting);
  }

  // On other threads, because `done` may go on to the next sum while the lock is held here.
  static void Finish(const Meeting& meeting) {
    for (Call& call : waiting_[meeting]) Env::Default()->SchedClosure(std::move(call.done));
    waiting_.erase(meeting);
  }

  static absl::Status Sum(const std::vector<Call>& calls, OpKernelContext* context) {
    Tensor* total;
    absl::Status status = context->allocate_output(0, context->input(0).shape(), &total);
    if (!status.ok()) return status;
    switch (total->dtype()) {
      case DT_HALF: return SumAs<Eigen::half>(calls, total);
      case DT_FLOAT: return SumAs<float>(calls, total);
      case DT_DOUBLE: return SumAs<double>(calls, total);
      case DT_INT32: return SumAs<int32_t>(calls, total);
      case DT_INT64: return SumAs<int64_t>(calls, total);
      default: return absl::UnimplementedError("NCCL cannot sum this dtype.");
    }
  }

  template <typename T>
  static absl::Status SumAs(const std::vector<Call>& calls, Tensor* total) {
    T* sums = static_cast<T*>(total->data());  // `GpuMemory` has zeroed them.
    for (const Call& call : calls) {
      const T* terms = static_cast<const T*>(call.context->input(0).data());
      std::transform(sums, sums + total->NumElements(), terms, sums, std::plus<T>());
    }
    return absl::OkStatus();
  }

  // Never destroyed, as a timer may outlive `main`.
  static inline auto& mutex_ = *new std::mutex;
  static inline auto& waiting_ = *new std::map<Meeting, std::vector<Call>>;
  std::string shared_name_;
  int num_devices_;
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
  }
  return true;
}

}  // namespace mock
