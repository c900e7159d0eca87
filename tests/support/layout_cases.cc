// Casts, views, joins, and writes through views.
#include "support/op_cases.h"

namespace remat::testing {

std::vector<OpCase> layout_cases() {
  using Kind = OpInput::Kind;
  using X = const Tensors&;
  // clang-format off
  return {
    {"cast_bfloat16", "x[0].bfloat16()", {{Dims{37}}}, [](X x) { return x[0].to(kBFloat16); }, false},
    {"cast_integers", "(x[0] * 4).long().float()", {{Dims{37}, Kind::kConstant}},
     [](X x) { return (x[0] * 4).to(kInt64).to(kFloat32); }},
    {"cast_bool", "x[0].bool().byte()", {{Dims{37}, Kind::kIndices}}, [](X x) { return x[0].to(kBool).to(kUInt8); }},
    {"to_cpu", "x[0].t().cpu() * 2", {{Dims{3, 4}}}, [](X x) { return (x[0].t().cpu() * 2).to(x[0].device()); }},
    {"contiguous", "x[0].permute(2, 0, 1).contiguous()", {{Dims{2, 3, 4}}},
     [](X x) { return x[0].permute({2, 0, 1}).contiguous(); }},
    {"reshape", "x[0].reshape(4, -1) * 2", {{Dims{2, 3, 4}}}, [](X x) { return x[0].reshape({4, -1}) * 2; }},
    {"reshape_copy", "x[0].transpose(0, 2).reshape(-1)", {{Dims{2, 3, 4}}},
     [](X x) { return x[0].transpose(0, 2).reshape(-1); }},
    {"view_strided", "x[0][:, :, :2].view(3, 2, 1, 2) * 2", {{Dims{2, 3, 4}}},
     [](X x) { return x[0].slice(2, 0, 2).view({3, 2, 1, 2}) * 2; }},
    {"flatten", "x[0].flatten(1, 2) * 2", {{Dims{2, 3, 4, 2}}}, [](X x) { return x[0].flatten(1, 2) * 2; }},
    {"squeeze", "x[0].squeeze().unsqueeze(-1) * 2", {{Dims{1, 3, 1, 2}}},
     [](X x) { return x[0].squeeze().unsqueeze(-1) * 2; }},
    {"expand", "x[0].expand(2, -1, 4) * 2", {{Dims{3, 1}}}, [](X x) { return x[0].expand({2, -1, 4}) * 2; }},
    {"slice", "x[0][:, 1:-1:2] * 2", {{Dims{3, 8}}}, [](X x) { return x[0].slice(1, 1, -1, 2) * 2; }},
    {"slice_empty", "x[0][5:2] * 2", {{Dims{3, 2}}}, [](X x) { return x[0].slice(0, 5, 2) * 2; }},
    {"select", "x[0][-1].select(1, 2) * 2", {{Dims{2, 3, 4}}}, [](X x) { return x[0][-1].select(1, 2) * 2; }},
    {"cat", "torch.cat([x[0], x[1].t(), x[2], x[0]], 1)", {{Dims{3, 2}}, {Dims{4, 3}}, {Dims{3, 0}}},
     [](X x) { return cat({x[0], x[1].t(), x[2], x[0]}, 1); }},
    {"cat_promoted", "torch.cat(x)", {{Dims{2, 3}}, {Dims{1, 3}, Kind::kIndices}},
     [](X x) { return cat({x[0], x[1]}); }},
    {"cat_channels", "torch.cat([F.avg_pool2d(t, 1) for t in x], 1)", {{Dims{2, 3, 2, 2}}, {Dims{2, 5, 2, 2}}},
     [](X x) { return cat({avg_pool2d(x[0], 1), avg_pool2d(x[1], 1)}, 1); }},
    {"stack", "torch.stack(x, 1)", {{Dims{2, 3}}, {Dims{2, 3}}}, [](X x) { return stack({x[0], x[1]}, 1); }},
    {"copy_", "x[0].clone().copy_(x[1])", {{Dims{2, 3}}, {Dims{3}}}, [](X x) { return x[0].clone().copy_(x[1]); }},
    {"write_view", "(y := x[0] * 1, y[1].mul_(x[1]))[0]", {{Dims{3, 4}}, {Dims{4}}},
     [](X x) { const Tensor y = x[0] * 1; y[1].mul_(x[1]); return y; }},
    {"write_transposed_view", "(y := x[0].t() * 1, y.t()[:, 1:3].relu_())[0]", {{Dims{3, 4}}},
     [](X x) { const Tensor y = x[0].t() * 1; y.t().slice(1, 1, 3).relu_(); return y; }},
    {"write_base_read_view", "(y := x[0] * 1, v := y[1:], y.mul_(x[1]), v * 2)[3]", {{Dims{3, 4}}, {Dims{4}}},
     [](X x) { const Tensor y = x[0] * 1; const Tensor view = y.slice(0, 1); y.mul_(x[1]); return view * 2; }},
    {"write_base_read_expanded", "(y := x[0] * 1, v := y.expand(2, 3), y.exp_(), v * 2)[3]", {{Dims{3}}},
     [](X x) { const Tensor y = x[0] * 1; const Tensor view = y.expand({2, 3}); y.exp_(); return view * 2; }},
    {"write_into_constant", "(y := x[0].clone(), y[0].copy_(x[1]), y[2].fill_(3))[0]",
     {{Dims{3, 4}, Kind::kConstant}, {Dims{4}}},
     [](X x) { const Tensor y = x[0].clone(); y[0].copy_(x[1]); y[2].fill_(3); return y; }},
    {"write_overlapping", "torch.cat([x[0][:1], x[0][1:] + x[0][:-1]])", {{Dims{9}}},
     [](X x) { const Tensor y = x[0] * 1; y.slice(0, 1).add_(y.slice(0, 0, -1)); return y; }},
  };
  // clang-format on
}

}  // namespace remat::testing
