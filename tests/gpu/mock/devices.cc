// Devices of type "GPU" that need no card. __init__.py builds and loads this file.
//
// TensorFlow places ops, cuts graphs and inserts copies exactly as for real cards. Only the last
// layer differs: a kernel is computed by its CPU twin (kernels.h), a copy is a memcpy, and both are
// counted (meter.h).

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

#include "dry_run.h"
#include "kernels.h"
#include "memory.h"
#include "meter.h"
#include "tensorflow/core/common_runtime/local_device.h"
#include "tensorflow/core/common_runtime/threadpool_device.h"
#include "tensorflow/core/framework/device_factory.h"
#include "tensorflow/core/framework/tensor.pb.h"
#include "tensorflow/core/public/session_options.h"

// TensorFlow calls these two directly, and not through the device. Their header needs CUDA's.
namespace tensorflow {
class GPUUtil {
 public:
  static void DeviceToDeviceCopy(DeviceContext*, DeviceContext*, Device*, Device*,
                                 AllocatorAttributes, AllocatorAttributes, const Tensor*, Tensor*,
                                 int, StatusCallback);
  static void CopyGPUTensorToCPU(Device*, const DeviceContext*, const Tensor*, Tensor*,
                                 StatusCallback);
};
}  // namespace tensorflow

namespace mock {
namespace {

std::atomic<bool> is_dry_run = false;
std::vector<GpuMemory*> memories;  // One for each GPU. Tensors may outlive their device.

// Copies

absl::Status Copy(const Tensor* from, Tensor* to) {
  if (!DataTypeCanUseMemcpy(from->dtype())) {  // A card refuses strings too.
    return absl::InternalError("A GPU cannot copy tensors of " + DataTypeString(from->dtype()));
  }
  if (from->TotalBytes()) memcpy(to->data(), from->data(), from->TotalBytes());
  return absl::OkStatus();
}

absl::Status CountedCopy(const char* kind, const Device* gpu, absl::string_view name,
                         const Tensor* from, Tensor* to) {
  Meter::Global().AddCopy(kind, gpu->parsed_name().id, name, *from);
  return Copy(from, to);
}

void CopyBetweenGpus(DeviceContext*, DeviceContext*, Device*, Device* destination,
                     AllocatorAttributes, AllocatorAttributes, const Tensor* from, Tensor* to, int,
                     StatusCallback done) {
  done(CountedCopy("between_gpus", destination, "", from, to));
}

void CopyForAnotherWorker(Device* gpu, const DeviceContext*, const Tensor* from, Tensor* to,
                          StatusCallback done) {
  done(CountedCopy("from_gpu", gpu, "gRPC", from, to));
}

// A card's context queues work on its streams. This one does it at once.
class GpuContext : public DeviceContext {
 public:
  void CopyCPUTensorToDevice(const Tensor* from, Device* gpu, Tensor* to, StatusCallback done,
                             bool) const override {
    done(CountedCopy("to_gpu", gpu, "", from, to));
  }

  void CopyDeviceTensorToCPU(const Tensor* from, absl::string_view name, Device* gpu, Tensor* to,
                             StatusCallback done) override {
    done(CountedCopy("from_gpu", gpu, name, from, to));
  }

  void CopyTensorInSameDevice(const Tensor* from, Device*, Tensor* to,
                              StatusCallback done) const override {
    done(Copy(from, to));
  }

  absl::Status ThenExecute(Device*, stream_executor::Stream*, std::function<void()> work) override {
    work();
    return absl::OkStatus();
  }
};

// Devices

class Gpu : public LocalDevice {
 public:
  Gpu(const SessionOptions& options, const std::string& name, int index)
      : LocalDevice(options, BuildDeviceAttributes(name, DEVICE_GPU, Bytes(16LL << 30),
                                                   DeviceLocality(), "name: Mock GPU")),
        index_(index) {
    info_.default_context = context_;
    info_.gpu_id = index;
    set_tensorflow_accelerator_device_info(&info_);
  }

  void Compute(OpKernel* kernel, OpKernelContext* context) override {
    if (!(is_dry_run && RunDry(kernel, context))) kernel->Compute(context);
    if (context->status().ok()) Meter::Global().AddGpuKernel(index_, kernel, context);
  }

  Allocator* GetAllocator(AllocatorAttributes attributes) override {
    return attributes.on_host() ? cpu_allocator() : memories[index_];
  }

  absl::Status MakeTensorFromProto(const TensorProto& proto, const AllocatorAttributes attributes,
                                   Tensor* tensor) override {
    if (tensor->FromProto(GetAllocator(attributes), proto)) return absl::OkStatus();
    return absl::ResourceExhaustedError("OOM when allocating a constant");
  }

  void CopyTensorInSameDevice(const Tensor* from, Tensor* to, const DeviceContext*,
                              StatusCallback done) override {
    done(Copy(from, to));
  }

  absl::Status TryGetDeviceContext(DeviceContext** context) override {
    context_->Ref();
    *context = context_;
    return absl::OkStatus();
  }

  absl::Status Sync() override { return absl::OkStatus(); }

 private:
  const int index_;
  GpuContext* const context_ = new GpuContext;
  AcceleratorDeviceInfo info_;
};

// The usual CPU, which also reports the ops that fall to it.
class Cpu : public ThreadPoolDevice {
 public:
  Cpu(const SessionOptions& options, const std::string& name, int)
      : ThreadPoolDevice(options, name, Bytes(256 << 20), DeviceLocality(), cpu_allocator()) {}

  void Compute(OpKernel* kernel, OpKernelContext* context) override {
    ThreadPoolDevice::Compute(kernel, context);
    if (context->status().ok()) Meter::Global().AddCpuKernel(kernel, context);
  }
};

template <typename DeviceClass>
class Factory : public DeviceFactory {
 public:
  static void Install(const std::string& type, int count, int priority) {
    Register(type, std::unique_ptr<Factory>(new Factory(type, count)), priority,
             /*is_pluggable_device=*/false);
  }

  absl::Status ListPhysicalDevices(std::vector<std::string>* names) override {
    for (int i = 0; i < count_; ++i) names->push_back("/physical_device:" + Name(i));
    return absl::OkStatus();
  }

  absl::Status GetDeviceDetails(int, std::unordered_map<std::string, std::string>* about) override {
    (*about)["device_name"] = "Mock " + type_;
    return absl::OkStatus();
  }

  // The count in the options is that of the visible GPUs, or of the logical CPUs.
  absl::Status CreateDevices(const SessionOptions& options, const std::string& prefix,
                             std::vector<std::unique_ptr<Device>>* devices) override {
    int count = count_;
    for (const auto& [type, wanted] : options.config.device_count()) {
      if (type == type_) count = type == "GPU" ? std::min(count, wanted) : wanted;
    }
    for (int i = 0; i < count; ++i) {
      devices->push_back(std::make_unique<DeviceClass>(options, prefix + "/device:" + Name(i), i));
    }
    return absl::OkStatus();
  }

 private:
  Factory(const std::string& type, int count) : type_(type), count_(count) {}

  std::string Name(int index) const { return type_ + ":" + std::to_string(index); }

  const std::string type_;
  const int count_;
};

// Overwrites the start of a function in this process with a jump to another, in x86-64 code.
template <typename Function>
bool Redirect(Function* original, Function* replacement) {
  unsigned char jump[] = {0x48, 0xb8, 0, 0, 0, 0, 0, 0, 0, 0,  // mov rax, <replacement>
                          0xff, 0xe0};                         // jmp rax
  memcpy(jump + 2, &replacement, sizeof replacement);

  auto address = reinterpret_cast<uintptr_t>(original);
  uintptr_t offset = address % getpagesize();
  auto* page = reinterpret_cast<void*>(address - offset);
  if (mprotect(page, offset + sizeof jump, PROT_READ | PROT_WRITE | PROT_EXEC)) return false;
  memcpy(reinterpret_cast<void*>(address), jump, sizeof jump);
  return true;
}

}  // namespace

// What Python calls

// Must come before TensorFlow lists its devices. Returns what went wrong, or null.
extern "C" const char* mock_install(int count, int64_t bytes_each) {
  if (!ReplaceGpuKernels()) return "TensorFlow's kernel registry has another layout";
  if (!Redirect(GPUUtil::DeviceToDeviceCopy, CopyBetweenGpus) ||
      !Redirect(GPUUtil::CopyGPUTensorToCPU, CopyForAnotherWorker)) {
    return "this system does not let a process change its own code";
  }
  for (int i = 0; i < count; ++i) memories.push_back(new GpuMemory(bytes_each));
  // A factory replaces one of lower priority. The placer, too, prefers the higher.
  Factory<Cpu>::Install("CPU", 1, DeviceFactory::DevicePriority("CPU") + 1);
  Factory<Gpu>::Install("GPU", count, DeviceFactory::DevicePriority("GPU") + 1);
  return nullptr;
}

extern "C" void mock_set_dry_run(bool is_dry) { is_dry_run = is_dry; }

extern "C" int64_t mock_take_peak_bytes(int gpu) { return memories.at(gpu)->TakePeak(); }

// The text is valid until the next call.
extern "C" const char* mock_take_events() {
  static std::string text;
  text = Meter::Global().Take();
  return text.c_str();
}

}  // namespace mock
