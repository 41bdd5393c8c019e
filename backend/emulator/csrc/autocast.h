// Autocast with CUDA's op lists. Boxed kernels build several times faster than torch's templates.
#pragma once

#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "kernels.h"

namespace emulator {

enum class Cast { kLower, kFloat, kFloatResult, kWidest };

template <Cast cast>
void autocast(const c10::OperatorHandle& op, Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard once(c10::DispatchKey::AutocastPrivateUse1);
  const auto& schema = op.schema();
  const auto first = stack->end() - schema.arguments().size();
  auto change_tensors = [&](auto change) {
    for (auto argument = first; argument != stack->end(); ++argument) *argument = with_tensors(*argument, change);
  };
  if constexpr (cast == Cast::kFloatResult) {
    auto& dtype = first[schema.argumentIndexWithName("dtype").value()];
    if (dtype.isNone() && at::autocast::is_eligible(first->toTensor(), kNeuron)) dtype = at::kFloat;
  } else {
    auto dtype = cast == Cast::kFloat ? at::kFloat : at::autocast::get_autocast_dtype(kNeuron);
    if constexpr (cast == Cast::kWidest) {
      change_tensors([&](const at::Tensor& t) { return dtype = at::autocast::prioritize(dtype, t, kNeuron), t; });
    }
    change_tensors([&](const at::Tensor& t) { return at::autocast::cached_cast(dtype, t, kNeuron); });
  }
  op.callBoxed(stack);
}

template <Cast cast>
void register_casts(torch::Library& library, std::initializer_list<const char*> names) {
  for (auto* name : names) library.impl(name, torch::CppFunction::makeFromBoxedFunction<&autocast<cast>>());
}

#define OP_NAME(op, ...) #op __VA_OPT__("." #__VA_ARGS__),
#define SECOND(function, name, ...) name,

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
  register_casts<Cast::kLower>(library, {AT_FORALL_LOWER_PRECISION_FP(OP_NAME)});
  register_casts<Cast::kFloat>(library, {AT_FORALL_FP32(OP_NAME) AT_FORALL_DIFFERENT_REDISPATCH_SIGNATURE(SECOND)});
  register_casts<Cast::kFloatResult>(library, {AT_FORALL_FP32_SET_OPT_DTYPE(OP_NAME)});
  register_casts<Cast::kWidest>(library, {AT_FORALL_PROMOTE(OP_NAME)});
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) { library.fallback(torch::CppFunction::makeFallthrough()); }

}  // namespace emulator
