// Ordering, scattering and running sums; rotary embeddings; LoRA; and attention with grouped heads, windows and
// documents.
#include "support/op_cases.h"

namespace remat::testing {

std::vector<OpCase> language_cases() {
  using Kind = OpInput::Kind;
  using X = const Tensors&;
  // clang-format off
  return {
    {"cumsum", "x[0].permute(2, 0, 1).cumsum(1)", {{Dims{5, 3, 4}}}, [](X x) { return x[0].permute({2, 0, 1}).cumsum(1); }},
    {"cumsum_long", "x[0].cumsum(-2)", {{Dims{2, 300, 3}, Kind::kPositive}}, [](X x) { return cumsum(x[0], -2); }},
    {"cumsum_bool", "(x[0] > 1).cumsum(0)", {{Dims{17000}, Kind::kIndices}}, [](X x) { return (x[0] > 1).cumsum(0); }},
    {"cumsum_empty", "x[0].cumsum(1)", {{Dims{2, 0}}}, [](X x) { return x[0].cumsum(1); }},
    {"sort", "x[0].sort(1, True)[0]", {{Dims{2, 7, 3}}}, [](X x) { return std::get<0>(sort(x[0], 1, true)); }},
    {"argsort_of_ties", "torch.stack([(x[0] - 2).argsort(stable=True, dim=1, descending=d) for d in (False, True)])",
     {{Dims{3, 40}, Kind::kIndices}}, [](X x) { return stack({argsort(x[0] - 2), argsort(x[0] - 2, 1, true)}); }},
    {"topk", "x[0].topk(3)[0] - x[0].topk(3, 1, False)[0]", {{Dims{4, 9}}},
     [](X x) { return std::get<0>(topk(x[0], 3)) - std::get<0>(topk(x[0], 3, 1, false)); }},
    {"topk_of_none", "x[0].topk(0, 0)[1]", {{Dims{4, 2}}}, [](X x) { return std::get<1>(topk(x[0], 0, 0)); }},
    {"scatter", "x[0].scatter(1, x[1].argsort(stable=True, dim=1)[:, :3], x[2][:2, :3])",
     {{Dims{3, 5}}, {Dims{2, 5}, Kind::kIndices}, {Dims{4, 4}}},
     [](X x) { return scatter(x[0], 1, argsort(x[1]).narrow(1, 0, 3), x[2]); }},
    {"scatter_number", "x[0].t().clone().scatter_(0, x[1], 2.5)", {{Dims{4, 6}}, {Dims{3, 4}, Kind::kIndices}},
     [](X x) { return x[0].t().clone().scatter_(0, x[1], 2.5); }},
    {"scatter_add", "x[0].scatter_add(-1, x[1], x[2])", {{Dims{2, 5}}, {Dims{2, 12}, Kind::kIndices}, {Dims{2, 12}}},
     [](X x) { return scatter_add(x[0], -1, x[1], x[2]); }},
    {"scatter_add_counts", "x[0][:5].scatter_add(0, x[0], x[0] - 3)", {{Dims{23}, Kind::kIndices}},
     [](X x) { return x[0].narrow(0, 0, 5).scatter_add(0, x[0], x[0] - 3); }},
    {"multinomial", nullptr, {{Dims{3, 9}, Kind::kConstant}},
     [](X x) { return cat({multinomial(x[0], 4), multinomial(x[0], 20, true)}, 1); }},
    {"rotary", "(lambda q, c, s: q * torch.cat([c, c], -1) + torch.cat([-q[..., 8:], q[..., :8]], -1) * torch.cat([s, s], -1))"
               "(x[0].transpose(1, 2), x[1], x[2])",
     {{Dims{2, 5, 3, 16}}, {Dims{2, 1, 5, 8}}, {Dims{2, 1, 5, 8}}},
     [](X x) { return rotary_embedding(x[0].transpose(1, 2), x[1], x[2]); }},
    {"rotary_of_a_part", "(lambda a, b, r, c, s: torch.cat([a * c - b * s, b * c + a * s, r], -1))(*x[0].split([4, 4, 8], -1), *x[1:])",
     {{Dims{3, 16}}, {Dims{4}, Kind::kConstant}, {Dims{4}, Kind::kConstant}}, [](X x) { return rotary_embedding(x[0], x[1], x[2]); }},
    {"rotary_interleaved",
     "torch.cat([torch.view_as_real(torch.complex(x[0][0:6:2].t(), x[0][1:6:2].t()) * torch.complex(*x[1:])).flatten(1), x[0][6:].t()], 1)",
     {{Dims{7, 5}}, {Dims{5, 3}}, {Dims{5, 3}}}, [](X x) { return rotary_embedding(x[0].t(), x[1], x[2], true); }},
    {"swiglu", "F.silu(x[0].t()) * x[1]", {{Dims{8, 6}}, {Dims{6, 8}}}, [](X x) { return swiglu(x[0].t(), x[1]); }},
    {"addmm_as_lora", "torch.addmm(F.linear(x[0], x[1]), F.linear(x[0], x[2]), x[3].t())",
     {{Dims{6, 8}}, {Dims{16, 8}}, {Dims{2, 8}}, {Dims{16, 2}}},
     [](X x) { const Tensor base = linear(x[0], x[1]); return addmm(base, linear(x[0], x[2]), x[3].t()); }},
    {"addmm_scaled", "torch.addmm(*x, beta=0.5, alpha=-2) + torch.addmm(x[0].detach() / 0, *x[1:], beta=0)",
     {{Dims{3}}, {Dims{4, 5}}, {Dims{5, 3}}},
     [](X x) { return addmm(x[0], x[1], x[2], 0.5, -2) + addmm(x[0].detach() / 0, x[1], x[2], 0); }},
    {"addmm_of_itself", "torch.addmm(x[0], x[0], x[0]) @ x[0].t()", {{Dims{4, 4}}},
     [](X x) { return matmul(addmm(x[0], x[0], x[0]), x[0].t()); }},
    {"attention_grouped", "F.scaled_dot_product_attention(*x, is_causal=True, enable_gqa=True)",
     {{Dims{2, 6, 9, 16}}, {Dims{2, 2, 9, 16}}, {Dims{2, 3, 9, 16}}},
     [](X x) { return scaled_dot_product_attention(x[0], x[1], x[2], {}, 0, true, {}, true); }},
    {"attention_window", "F.scaled_dot_product_attention(*x, torch.ones(150, 150).tril().triu(-4).bool())",
     {{Dims{2, 150, 8}}, {Dims{2, 150, 8}}, {Dims{2, 150, 8}}},
     [](X x) { return attention(x[0], x[1], x[2], {.is_causal = true, .window = 5}); }},
    {"attention_documents", "F.scaled_dot_product_attention(*x[:3], (x[3][:, :, None] == x[3][:, None]).tril()[:, None])",
     {{Dims{2, 2, 20, 8}}, {Dims{2, 2, 20, 8}}, {Dims{2, 2, 20, 8}}, {Dims{2, 20}, Kind::kIndices}},
     [](X x) { return attention(x[0], x[1], x[2], {.is_causal = true, .documents = x[3]}); }},
    {"attention_window_and_dropout", nullptr, {{Dims{1, 150, 8}}, {Dims{1, 150, 8}}, {Dims{1, 150, 8}}},
     [](X x) { return attention(x[0], x[1], x[2], {.dropout_p = 0.3, .window = 4}); }},
  };
  // clang-format on
}

}  // namespace remat::testing
