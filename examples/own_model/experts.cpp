// --architecture experts: a mixture of experts, with top-2 routing and a load-balancing loss (Switch, Mixtral).
#include <flashgrad/flashgrad.h>
#include <flashgrad/gpt/command_line.h>

namespace fg = flashgrad;
namespace gpt = fg::gpt;

struct Experts : gpt::Mlp {
  using Mlp::Mlp;
  int64_t count = config.setting<int64_t>("experts");
  fg::nn::ModuleList<gpt::FeedForward>& experts =
      add("experts", fg::nn::ModuleList<gpt::FeedForward>(count, [&](int64_t) { return gpt::FeedForward(site); }));
  fg::nn::Linear& router = add_input("router", config.width, count);

  fg::Tensor forward(const fg::Tensor& x, const gpt::Pass& pass) const override {
    const fg::Tensor shares = fg::softmax(router(x), -1);
    const fg::Tensor chosen = shares >= fg::topk(shares.detach(), 2).values[{fg::ellipsis, 1, fg::none}];
    const fg::Tensor load = chosen.flatten(0, 1).to(shares.dtype()).mean(0);
    gpt::add_loss("balance", 0.005 * static_cast<double>(count) * (load * shares.flatten(0, 1).mean(0)).sum());

    // Every expert runs on every token, so that shapes stay static and the step can be one CUDA graph.
    const fg::Tensor kept = fg::where(chosen, shares, 0);
    const fg::Tensors gates = fg::chunk(kept / kept.sum(-1, true), count, -1);
    fg::Tensor y = gates[0] * experts[0](x, pass);
    for (int64_t i = 1; i < count; ++i) y = y + gates[i] * experts[i](x, pass);
    return y;
  }
};

const bool has_experts = gpt::register_model({
    .name = "experts",
    .help = "modern, with a mixture of experts for each MLP",
    .base = "modern",
    .settings = {{.name = "experts", .help = "MLPs in each block", .by_default = 4, .least = 2, .most = 256}},
    .mlp = gpt::make_part<Experts>,
});
