// Compiles only if native/torch/abi.h matches the installed torch's own headers.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/Types.hpp>
#include <type_traits>

#include "device/guard.h"
#include "torch/abi.h"
#include "torch/boxed_reduce_op.h"
#include "torch/boxed_tensors.h"
#include "torch/dispatcher.h"

namespace ours = rankscope::torch_abi;
using Theirs = at::RecordFunctionCallback;
using Mirror = ours::RecordFunctionCallback;
using Info = c10::ThreadLocalDebugInfo;

static_assert(sizeof(Theirs) == sizeof(Mirror) && alignof(Theirs) == alignof(Mirror));
static_assert(std::is_trivially_copyable_v<Theirs> && std::is_trivially_copyable_v<Mirror>);
static_assert(offsetof(Theirs, start_) == offsetof(Mirror, start));
static_assert(offsetof(Theirs, end_) == offsetof(Mirror, end));
static_assert(offsetof(Theirs, sampling_prob_) == offsetof(Mirror, sampling_probability));
static_assert(offsetof(Theirs, scopes_) == offsetof(Mirror, scopes));
static_assert(offsetof(Theirs, needs_inputs_) == offsetof(Mirror, needs_inputs));
static_assert(offsetof(Theirs, needs_outputs_) == offsetof(Mirror, needs_outputs));
static_assert(offsetof(Theirs, needs_ids_) == offsetof(Mirror, needs_ids));
static_assert(std::is_same_v<Theirs::StartCallback,
                             std::unique_ptr<at::ObserverContext> (*)(const at::RecordFunction&)>);
static_assert(
    std::is_same_v<Theirs::EndCallback, void (*)(const at::RecordFunction&, at::ObserverContext*)>);

static_assert(int(at::RecordScope::FUNCTION) == int(ours::Scope::kOperator));
static_assert(int(at::RecordScope::BACKWARD_FUNCTION) == int(ours::Scope::kBackward));
static_assert(int(at::RecordScope::USER_SCOPE) == int(ours::Scope::kUser));
static_assert(int(at::RecordScope::NUM_SCOPES) == ours::kScopeCount);

static_assert(sizeof(at::ObserverContext) == sizeof(ours::ObserverContext));
static_assert(sizeof(c10::DebugInfoBase) == sizeof(ours::DebugInfoBase));
static_assert(std::has_virtual_destructor_v<at::ObserverContext>);
static_assert(std::has_virtual_destructor_v<c10::DebugInfoBase>);

static_assert(offsetof(c10d::ReduceOp, op_) == offsetof(ours::ReduceOp, op));
static_assert(sizeof(c10d::ReduceOp::op_) == sizeof(ours::ReduceOp::op));
static_assert(offsetof(c10::ivalue::Object, slots_) == offsetof(ours::ScriptObject, slots));
static_assert(offsetof(c10::IValue, payload) == 0);

static_assert(sizeof(c10::IValue) == sizeof(ours::Argument));
static_assert(offsetof(c10::IValue, tag) == offsetof(ours::Argument, tag));
static_assert(uint32_t(c10::IValue::Tag::Tensor) == ours::Argument::kTensor);
static_assert(sizeof(at::RecordFunction::inputs_) == sizeof(ours::Arguments));
static_assert(offsetof(at::RecordFunction, inputs_) ==
              offsetof(at::RecordFunction, sequence_nr_) + 8);
static_assert(int(c10::ScalarType::BFloat16) == 15 && int(c10::ScalarType::UInt64) == 29);

static_assert(offsetof(c10::detail::ListImpl, list) == offsetof(ours::List, items));
static_assert(std::is_same_v<decltype(c10::detail::ListImpl::list), std::vector<c10::IValue>>);
static_assert(int8_t(c10::kCPU) == ours::Device::kCpu && int8_t(c10::kCUDA) == ours::Device::kCuda);

using Key = c10::DispatchKey;
using Kernel = c10::KernelFunction;
using Signature = std::optional<c10::impl::CppSignature>;
constexpr uint64_t bits_of(Key key) { return c10::DispatchKeySet(key).repr_; }
static_assert(sizeof(Key) == sizeof(ours::DispatchKey) && int(Key::Dense) == ours::kDenseKey);
static_assert(sizeof(c10::DispatchKeySet) == sizeof(ours::KeySet));
static_assert(std::is_trivially_copyable_v<c10::DispatchKeySet>);
static_assert(bits_of(Key::Dense) - 1 == c10::full_backend_mask);
static_assert(bits_of(Key::BackendSelect) - 1 + bits_of(Key::PythonDispatcher) ==
              c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, Key::BackendSelect).repr_);
static_assert(Key::Autograd == Key::StartOfAliasKeys);
static_assert(offsetof(c10::OperatorHandle, operatorDef_) == offsetof(ours::OperatorHandle, entry));
static_assert(offsetof(c10::Dispatcher::OperatorDef, op) == 0);
static_assert(offsetof(Kernel, boxed_kernel_func_) == 0);
static_assert(offsetof(c10::BoxedKernel, functor_) == offsetof(ours::KernelFunction, functor));
static_assert(offsetof(c10::BoxedKernel, boxed_kernel_func_) ==
              offsetof(ours::KernelFunction, boxed));
static_assert(sizeof(Kernel) <= sizeof(ours::KernelFunction));
static_assert(!std::is_trivially_destructible_v<Kernel>);  // so it is passed by its address
static_assert(std::is_same_v<Kernel::InternalBoxedKernelFunction,
                             void(c10::OperatorKernel*, const c10::OperatorHandle&,
                                  c10::DispatchKeySet, std::vector<c10::IValue>*)>);
static_assert(sizeof(Signature) == sizeof(ours::NoSignature));
static_assert(std::is_trivially_copyable_v<Signature>);
static_assert(sizeof(torch::CppFunction) <= ours::kMostCppFunctionBytes);
static_assert(int(torch::_RegisterOrVerify::REGISTER) == 0);
static_assert(
    std::is_same_v<decltype(&c10::impl::OperatorEntry::computeDispatchTableEntry),
                   const Kernel& (c10::impl::OperatorEntry::*)(const c10::Dispatcher&, Key) const>);

using Guard = c10::impl::DeviceGuardImplInterface;
static_assert(sizeof(c10::Device) == sizeof(ours::Device));
static_assert(offsetof(c10::Device, index_) == offsetof(ours::Device, index));
static_assert(sizeof(c10::Stream) == sizeof(ours::Stream));
static_assert(offsetof(c10::Stream, id_) == offsetof(ours::Stream, id));
static_assert(std::is_trivially_copyable_v<c10::Stream>);
static_assert(int(c10::EventFlag::BACKEND_DEFAULT) == ours::kEventWithTiming);
static_assert(
    std::is_same_v<decltype(&Guard::record),
                   void (Guard::*)(void**, const c10::Stream&, int8_t, c10::EventFlag) const>);
static_assert(std::is_same_v<decltype(&Guard::queryEvent), bool (Guard::*)(void*) const>);
static_assert(
    std::is_same_v<decltype(&Guard::queryStream), bool (Guard::*)(const c10::Stream&) const>);
static_assert(
    std::is_same_v<decltype(&Guard::elapsedTime), double (Guard::*)(void*, void*, int8_t) const>);

// A mangled name leaves out the return type.
static_assert(std::is_same_v<decltype(&at::addGlobalCallback), ours::CallbackHandle (*)(Theirs)>);
static_assert(std::is_same_v<decltype(std::declval<at::RecordFunction>().name()), const char*>);
static_assert(std::is_same_v<decltype(&Info::get), c10::DebugInfoBase* (*)(c10::DebugInfoKind)>);
static_assert(std::is_same_v<decltype(&Info::_pop),
                             std::shared_ptr<c10::DebugInfoBase> (*)(c10::DebugInfoKind)>);
static_assert(sizeof(c10::DebugInfoKind) <= sizeof(ours::DebugInfoKind));
static_assert(std::is_trivially_copyable_v<c10::DebugInfoKind>);
