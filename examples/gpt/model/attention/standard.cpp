// The variants that have nothing to learn.
#include <flashgrad/gpt/attention_registry.h>
#include <flashgrad/ops/variants.h>

namespace flashgrad::gpt {
namespace {

const bool causal = register_attention({
    .name = "causal",
    .help = "each token attends to itself and to all before it",
    .make = [](const AttentionSite&) { return fixed_attention({}); },
});

const bool alibi = register_attention({
    .name = "alibi",
    .help = "scores fall with distance, at a fixed slope for each head",
    .make = [](const AttentionSite& site) { return fixed_attention(variants::alibi(site.config.heads)); },
});

const bool softcap = register_attention({
    .name = "softcap",
    .argument = {.label = "CAP", .by_default = 30},
    .help = "tanh keeps scores between -CAP and CAP (30 by default)",
    .make = [](const AttentionSite& site) { return fixed_attention(variants::soft_cap(site.argument)); },
});

const bool window = register_attention({
    .name = "window",
    .argument = {.label = "N", .whole = true},
    .help = "each token attends to the last N tokens",
    .make =
        [](const AttentionSite& site) {
          return fixed_attention(variants::sliding_window(static_cast<int64_t>(site.argument)));
        },
});

}  // namespace
}  // namespace flashgrad::gpt
