// What TensorFlow's NCCL does on cards, with its limits and its faults.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "meter.h"
#include "tensorflow/core/framework/node_def_util.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/platform/env.h"

namespace mock {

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

// TensorFlow's NCCL all-to-all exchanges rows only among the devices of one process. So the only
// device of a worker gets its own rows back, and no error.
class NcclAllToAll : public OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* context) override { context->set_output(0, context->input(0)); }
};

inline absl::Status CheckNcclCanRun(const NodeDef& node) {
  switch (AttrSlice(node).Find("T")->type()) {
    case DT_HALF: case DT_FLOAT: case DT_DOUBLE: case DT_INT32: case DT_INT64: break;
    default: return absl::UnimplementedError("TensorFlow's NCCL does not take this dtype.");
  }
  const AttrValue* tokens = AttrSlice(node).Find("Nordering_token");
  if (tokens && tokens->i() == 0) {
    return absl::FailedPreconditionError(
        "NCCL could hang: without an ordering token, devices may start collectives in any order.");
  }
  return absl::OkStatus();
}

// Builds the kernel of a collective op. The graph keeps the hint that it was given. If that names
// NCCL, and NCCL can run the op and gets it right, the bytes travel as those of the ring do.
inline OpKernel* CreateCollective(OpKernelConstruction* construction,
                                  const std::function<OpKernel*()>& create_stock) {
  const NodeDef& node = construction->def();
  static auto& hint_mutex = *new std::mutex;  // Devices may share one node.
  std::lock_guard lock(hint_mutex);
  std::string& hint = const_cast<std::string&>(AttrSlice(node).Find("communication_hint")->s());
  const std::string asked = hint;
  const std::string carrier = absl::AsciiStrToLower(asked);
  if (node.op() == "CollectiveReduceV2") Meter::Global().Add("collective", -1, carrier);
  if (carrier != "nccl") return create_stock();

  if (absl::Status status = CheckNcclCanRun(node); !status.ok()) {
    construction->CtxFailure(status);
    return nullptr;
  }
  if (node.op() == "CollectiveAllToAllV2") return new NcclAllToAll(construction);
  hint = "ring";
  OpKernel* kernel = create_stock();
  hint = asked;
  return kernel;
}

}  // namespace mock
