// Models that were ported from PyTorch learn as their originals do.
#include "../../bench/ported_models.h"

#include "testing.h"

namespace flashgrad::test {
namespace {

using Data = std::function<Tensor(const char* name)>;

void expect_pytorchs_losses(const std::string& name, nn::Module& model, Device device,
                            const std::function<Tensor(const Data&)>& loss_of) {
  const auto path = fixture("ported_models.safetensors");
  StateDict stored = load_safetensors(path, {.device = device, .prefix = name + "."}).tensors;
  StateDict weights;
  for (auto& [key, value] : stored) {
    if (is_floating(value.dtype())) value = value.to(float64);
    if (key.starts_with("weights.")) weights[key.substr(key.find('.') + 1)] = value;
  }
  model.to(device);
  model.to(float64);
  model.load_state_dict(weights);

  nn::AdamW optimizer(model.parameters(), {.lr = 0.01});
  const int steps = device == cuda && emulated() ? 3 : 20;
  for (int step = 0; step < steps; ++step) {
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
