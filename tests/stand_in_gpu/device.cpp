// Gives a CPU build of torch a `cuda` device whose memory is the host's and whose ops run on the CPU.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

namespace {
using at::Tensor;
const c10::Device GPU(c10::kCUDA, 0);
bool poisoned = false;

void check_context() { TORCH_CHECK(!poisoned, "CUDA error: device-side assert triggered"); }

struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    auto memory = c10::GetCPUAllocator()->allocate(bytes);
    memory.unsafe_set_device(GPU);
    return memory;
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} allocator;
REGISTER_ALLOCATOR(c10::kCUDA, &allocator)

struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::Device getDevice() const override { return GPU; }
  c10::Device exchangeDevice(c10::Device) const override { return GPU; }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, GPU); }
  c10::Stream getDefaultStream(c10::Device) const override { return getStream(GPU); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return getStream(GPU); }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// autograd asks these which accelerator there is. torch has made its own by now, and keeps them.
struct Hooks : at::CUDAHooksInterface {
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  void init() const override {}
};
const auto* hooks = new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;

// The same memory, as a tensor on the CPU.
Tensor on_host(const Tensor& tensor) {
  check_context();
  if (tensor.is_cpu()) return tensor;
  c10::Storage storage({}, tensor.storage().nbytes(),
                       c10::DataPtr(tensor.storage().mutable_data(), c10::kCPU), nullptr, false);
  auto host = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  host.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  host._set_conj(tensor.is_conj());
  host._set_neg(tensor.is_neg());
  return host;
}

Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<at::Device>, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  check_context();
  return at::detail::empty_generic(size, &allocator, c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>) {
  check_context();
  return at::detail::empty_strided_generic(size, stride, &allocator, c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                           c10::dtype_or_default(dtype));
}

Tensor& copy_(Tensor& self, const Tensor& source, bool) {
  // The fallback copies each result back, though it is in place already.
  if (self.data_ptr() != source.data_ptr() || self.strides() != source.strides() || self.sizes() != source.sizes() ||
      self.dtype() != source.dtype())
    on_host(self).copy_(on_host(source));
  return self;
}

void make_room(const Tensor& self) {
  auto storage = self.storage();
  auto bytes = at::detail::computeStorageNbytes(self.sizes(), self.strides(), self.itemsize(), self.storage_offset());
  if (!self.numel() || bytes <= storage.nbytes()) return;
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  auto memory = allocator.allocate(bytes);
  if (storage.nbytes()) memcpy(memory.get(), storage.data(), storage.nbytes());
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(bytes);
}

const Tensor& resize_(const Tensor& self, c10::IntArrayRef size, std::optional<at::MemoryFormat>) {
  if (self.sizes() != size) self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  make_room(self);
  return self;
}

Tensor& set_(Tensor& self, c10::Storage storage, int64_t offset, c10::IntArrayRef size, c10::IntArrayRef stride) {
  TORCH_CHECK(storage.device().is_cuda(), "Attempted to set the storage of a tensor to one on another device");
  auto impl = self.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_sizes_contiguous(size);
  impl->set_sizes_and_strides(size, stride.size() ? stride : c10::IntArrayRef(impl->strides().vec()), offset);
  make_room(self);
  return self;
}

// As on a GPU, operands on the CPU are refused, but for scalars and the indices of `x[...]`.
void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  check_context();
  TORCH_CHECK_NOT_IMPLEMENTED(op.schema().name().find("aten::") == 0, op.schema().name(), " has no CUDA kernel");
  bool takes_indices = op.schema().name().find("index_put") != std::string::npos;
  takes_indices |= op.schema().name() == "aten::index";
  for (auto& value : torch::jit::last(stack, op.schema().arguments().size())) {
    auto items = value.isList() ? value.toList().vec() : std::vector<c10::IValue>{value};
    for (auto& item : items) {
      bool is_stray = item.isTensor() && item.toTensor().defined() && item.toTensor().is_cpu() && item.toTensor().dim();
      TORCH_CHECK(!is_stray || (takes_indices && value.isList()),
                  "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!");
    }
  }
  at::native::cpu_fallback(op, stack);
}

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("copy_", copy_);
  m.impl("resize_", resize_);
  m.impl("set_.source_Storage_storage_offset", set_);
  m.impl("set_.source_Storage", +[](Tensor& self, c10::Storage storage) -> Tensor& {
    return set_(self, storage, 0, {int64_t(storage.nbytes() / self.itemsize())}, {1});
  });
  m.impl("set_.source_Tensor", +[](Tensor& self, const Tensor& other) -> Tensor& {
    return set_(self, other.storage(), other.storage_offset(), other.sizes().vec(), other.strides().vec());
  });
  m.impl("_copy_from_and_resize", +[](const Tensor& source, const Tensor& self) {
    Tensor target = resize_(self, source.sizes(), {});
    return copy_(target, source, false);
  });
  // Aliases of one storage stay aliases in the fallback, so that overlaps are as on the CPU.
  m.impl("_to_cpu", +[](at::TensorList tensors) {
    std::vector<Tensor> hosts;
    for (auto& each : tensors) hosts.push_back(each.numel() ? on_host(each) : each.to(c10::kCPU));
    return hosts;
  });
  m.impl("_local_scalar_dense", +[](const Tensor& self) { return on_host(self).item(); });
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  m.impl("is_set_to", at::native::is_set_to);
}

TORCH_LIBRARY_IMPL(_, CUDA, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>()); }
}  // namespace

extern "C" void poison() { poisoned = true; }
extern "C" bool is_poisoned() { return poisoned; }
