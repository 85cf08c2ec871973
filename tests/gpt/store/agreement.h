// What transformers gave for a folder, as the scripts in tests/fixtures/ store it.
#pragma once

#include <flashgrad/gpt/checkpoint.h>
#include <flashgrad/gpt/evaluation.h>
#include <flashgrad/gpt/sampler.h>

#include "small_models.h"

namespace flashgrad::test {

/// A tokenizer that is not `lossless` normalises, adds or drops something.
inline void expect_agreement(const std::filesystem::path& folder, const std::filesystem::path& reference_file,
                             bool lossless = true) {
  const NoGrad no_grad;
  const gpt::LoadedModel loaded = gpt::load_model(folder);
  const Safetensors reference = load_safetensors(reference_file);
  const auto expected = [&](const std::string& name) { return reference.tensors.at(name); };

  for (const auto& [name, content] : reference.metadata) {
    const Tensor ids = loaded.tokenizer.encode(gpt::Text::from_string(content));
    EXPECT_TRUE(same(ids, expected("ids." + name))) << name;
    EXPECT_TRUE(!lossless || loaded.tokenizer.decode(ids.to_vector<int64_t>()) == content) << name;
  }
  const auto error = max(abs(loaded.model(unsqueeze(expected("prompt"), 0)) - expected("logits"))).item<double>();
  testing::Test::RecordProperty("logit_error", testing::PrintToString(error));
  EXPECT_LT(error, 1e-3);
  EXPECT_EQ(gpt::generate_ids(loaded.model, expected("prompt").to_vector<int64_t>(), {.tokens = 50, .temperature = 0}),
            expected("greedy").to_vector<int64_t>());
  const int64_t context = std::min<int64_t>(loaded.model.config().context, 1024);
  EXPECT_NEAR(gpt::evaluate(loaded.model, expected("evaluated"), {.context = context}).loss, expected("loss").item(),
              1e-4);
}

}  // namespace flashgrad::test
