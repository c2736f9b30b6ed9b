// A sigmoid with its own backward, for cases/passes/rewriting.py.
#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <cmath>

namespace {

at::Tensor sigmoid(const at::Tensor& x) {
  const auto input = x.contiguous();
  auto out = at::empty(x.sizes(), x.options());
  const float* in = input.const_data_ptr<float>();
  float* result = out.mutable_data_ptr<float>();
  for (int64_t i = 0; i < out.numel(); ++i) result[i] = 1 / (1 + std::exp(-in[i]));
  return out;
}

at::Tensor sigmoid_backward(const at::Tensor& grad, const at::Tensor& out) {
  return (grad * out * (1 - out)).contiguous();
}

}  // namespace

TORCH_LIBRARY(cpp_ops, m) {
  m.def("sigmoid(Tensor x) -> Tensor");
  m.def("sigmoid_backward(Tensor grad, Tensor out) -> Tensor");
}

TORCH_LIBRARY_IMPL(cpp_ops, CPU, m) {
  m.impl("sigmoid", sigmoid);
  m.impl("sigmoid_backward", sigmoid_backward);
}
