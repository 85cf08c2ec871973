// Models that were ported from PyTorch learn as their originals do.
#include "../../bench/ported_models.h"

#include "testing.h"

namespace flashgrad::test {
namespace {

using Data = std::function<Tensor(const char* name)>;

void expect_pytorchs_losses(const std::string& name, nn::Module& model, Device device,
                            const std::function<Tensor(const Data&)>& loss_of) {
  const std::string prefix = name + ".";
  StateDict stored, weights;
  for (const auto& [full_name, value] :
       load_safetensors(fixture("ported_models.safetensors"), {.device = device, .prefix = prefix}).tensors) {
    const std::string key = full_name.substr(prefix.size());
    stored[key] = is_floating(value.dtype()) ? value.to(float64) : value;
    if (key.starts_with("weights.")) weights[key.substr(key.find('.') + 1)] = value;
  }
  model.to(device);
  model.to(float64);
  model.load_state_dict(weights);

  nn::AdamW optimizer(model.parameters(), {.lr = 0.01});
  for (int step = 0; step < 20; ++step) {
    optimizer.zero_grad();
    const Tensor loss = loss_of([&](const char* key) { return stored.at(key); });
    loss.backward();
    optimizer.step();
    EXPECT_TRUE(close(loss, stored.at("losses")[step], 1e-8)) << "step " << step;
  }
}

FG_DEVICE_SUITE(PortedModels);

TEST_P(PortedModels, UNet) {
  ported::UNet model(4);
  expect_pytorchs_losses("unet", model, device(), [&](const Data& data) {
    return mse_loss(model(data("images"), data("steps")), data("targets"));
  });
}

TEST_P(PortedModels, Tagger) {
  ported::Tagger model(9, 2, 3);
  expect_pytorchs_losses("tagger", model, device(),
                         [&](const Data& data) { return cross_entropy(model(data("ids")), data("targets")); });
}

TEST_P(PortedModels, GraphAttentionNetwork) {
  ported::Gat model(5, 2, 4, 3);
  expect_pytorchs_losses("gat", model, device(), [&](const Data& data) {
    return cross_entropy(model(data("nodes"), data("edges")), data("targets"));
  });
}

}  // namespace
}  // namespace flashgrad::test
