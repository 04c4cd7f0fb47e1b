// In a dry run, costly kernels give zeros of the right shape without computing. The counts stay
// right, and a step of ResNet-50 on 256 images takes seconds.
#pragma once

#include <optional>
#include <vector>

#include "meter.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "tensorflow/core/public/version.h"

namespace mock {

// The shapes of a kernel's outputs, if its op's shape function can tell them from the inputs.
inline std::optional<std::vector<TensorShape>> OutputShapes(OpKernel* kernel,
                                                            OpKernelContext* context) {
  std::vector<PartialTensorShape> input_shapes;
  std::vector<const Tensor*> inputs;
  for (int i = 0; i < context->num_inputs(); ++i) {
    bool is_variable = context->input_is_ref(i) || kernel->input_type(i) == DT_RESOURCE;
    if (is_variable || !context->has_input(i)) return std::nullopt;
    inputs.push_back(&context->input(i));
    input_shapes.push_back(context->input(i).shape());
  }
  const OpRegistrationData* op = OpRegistry::Global()->LookUp(kernel->type_string());
  if (!op || !op->shape_inference_fn) return std::nullopt;
  shape_inference::InferenceContext inference(TF_GRAPH_DEF_VERSION, kernel->def(), op->op_def,
                                              input_shapes, inputs, {}, {});
  if (!inference.construction_status().ok() || !inference.Run(op->shape_inference_fn).ok()) {
    return std::nullopt;
  }

  std::vector<TensorShape> shapes(kernel->num_outputs());
  for (int i = 0; i < kernel->num_outputs(); ++i) {
    shape_inference::ShapeHandle shape = inference.output(i);
    if (inference.FullyDefined(shape)) {
      for (int axis = 0; axis < inference.Rank(shape); ++axis) {
        shapes[i].AddDim(inference.Value(inference.Dim(shape, axis)));
      }
    } else if (kernel->type_string() != "FusedBatchNormV3") {
      return std::nullopt;  // That op's last output is cuDNN's own, and may stay a scalar.
    }
  }
  return shapes;
}

// Returns false, having done nothing, if the kernel must really run. Small tensors and integers
// are always computed, because shapes, indices and the step's verdict follow from them.
inline bool RunDry(OpKernel* kernel, OpKernelContext* context) {
  constexpr int64_t kCostlyElements = 1 << 15;
  if (kernel->num_outputs() == 0 || OnlyAliases(kernel->type_string())) return false;
  for (DataType type : kernel->output_types()) {
    if (!DataTypeIsFloating(type)) return false;
  }
  std::optional<std::vector<TensorShape>> shapes = OutputShapes(kernel, context);
  if (!shapes) return false;

  int64_t elements = 0;
  for (const Tensor* input : TensorsOf(context)) elements += input->NumElements();
  for (const TensorShape& shape : *shapes) elements += shape.num_elements();
  if (elements < kCostlyElements) return false;

  for (int i = 0; i < kernel->num_outputs(); ++i) {
    Tensor* zeros;
    absl::Status status = context->allocate_output(i, (*shapes)[i], &zeros);
    if (absl::IsInternal(status)) return false;  // It must work in place, as a ring's sums do.
    context->SetStatus(status);
  }
  return true;
}

}  // namespace mock
