// The weights under transformers' names and in its layouts, both ways.
#include <flashgrad/flashgrad.h>

#include <set>

#include "internal.h"

namespace flashgrad::gpt::detail {
namespace {

namespace fs = std::filesystem;

/// One of transformers' tensors, which is some rows of one of ours.
struct RowRange {
  std::string name;
  int64_t rows;
  bool reverses_rope = false;  ///< NanoChat's queries or keys, whose RoPE rotates the other way
};

struct ParameterMapping {
  std::string ours;
  std::vector<RowRange> theirs;
  Shape columns;            ///< empty for a vector
  bool transposed = false;  ///< GPT-2's linear layers are [in, out]
};

class Layout {
 public:
  explicit Layout(const ModelConfig& config) : config_(config) {
    config_.architecture == Architecture::gpt2 ? gpt2() : with_rope();
  }

  std::vector<ParameterMapping> all;

 private:
  void linear(const std::string& block, const char* layer, const std::vector<RowRange>& ranges, int64_t inputs) {
    const std::string name = block + layer;
    for (const std::string kind : {".weight", ".bias"}) {
      if (kind == ".bias" && !config_.has_bias(layer)) continue;
      const bool is_matrix = kind == ".weight";
      all.push_back({name + kind, ranges, is_matrix ? Shape{inputs} : Shape{},
                     is_matrix && config_.architecture == Architecture::gpt2});
      for (RowRange& range : all.back().theirs) range.name += kind;
    }
  }
  void norm(const std::string& ours, const std::string& theirs, int64_t size) {
    if (config_.architecture != Architecture::modern) all.push_back({ours + ".weight", {{theirs + ".weight", size}}});
    if (config_.architecture == Architecture::gpt2) all.push_back({ours + ".bias", {{theirs + ".bias", size}}});
  }

  void gpt2() {
    all = {{"tokens.weight", {{"wte.weight", config_.vocabulary}}, {config_.width}},
           {"positions.weight", {{"wpe.weight", config_.context}}, {config_.width}}};
    for (int64_t layer = 0; layer < config_.layers; ++layer) {
      const std::string ours = fmt::format("blocks.{}.", layer);
      const std::string theirs = fmt::format("h.{}.", layer);
      norm(ours + "norm1", theirs + "ln_1", config_.width);
      linear(ours, "qkv", {{theirs + "attn.c_attn", 3 * config_.width}}, config_.width);
      linear(ours, "mix", {{theirs + "attn.c_proj", config_.width}}, config_.width);
      norm(ours + "norm2", theirs + "ln_2", config_.width);
      linear(ours, "up", {{theirs + "mlp.c_fc", config_.hidden_width()}}, config_.width);
      linear(ours, "down", {{theirs + "mlp.c_proj", config_.width}}, config_.hidden_width());
    }
    norm("norm", "ln_f", config_.width);
  }

  void with_rope() {
    const bool nanochat = config_.architecture == Architecture::modern;
    const int64_t keys = config_.key_heads() * config_.head_size();
    const int64_t hidden = config_.hidden_width();
    all = {{"tokens.weight", {{"embed_tokens.weight", config_.vocabulary}}, {config_.width}}};
    if (!config_.tied) all.push_back({"head.weight", {{"lm_head.weight", config_.vocabulary}}, {config_.width}});
    for (int64_t layer = 0; layer < config_.layers; ++layer) {
      const std::string ours = fmt::format("blocks.{}.", layer);
      const std::string theirs = fmt::format("layers.{}.", layer);
      const std::string attention = theirs + "self_attn.";
      const std::string mlp = theirs + "mlp.";
      norm(ours + "norm1", theirs + "input_layernorm", config_.width);
      linear(ours, "qkv",
             {{attention + "q_proj", config_.attention_width(), nanochat},
              {attention + "k_proj", keys, nanochat},
              {attention + "v_proj", keys}},
             config_.width);
      for (const char* each : {"q_norm", "k_norm"}) {
        if (config_.qk_norm) norm(ours + each, attention + each, config_.head_size());
      }
      linear(ours, "mix", {{attention + "o_proj", config_.width}}, config_.attention_width());
      norm(ours + "norm2", theirs + "post_attention_layernorm", config_.width);
      const std::vector<RowRange> gated = {{mlp + "gate_proj", hidden}, {mlp + "up_proj", hidden}};
      const std::vector<RowRange> plain = {{mlp + "fc1", hidden}};
      linear(ours, "up", nanochat ? plain : gated, config_.width);
      linear(ours, "down", {{mlp + (nanochat ? "fc2" : "down_proj"), config_.width}}, hidden);
    }
    norm("norm", "norm", config_.width);
  }

  const ModelConfig& config_;
};

const char* body_prefix(const ModelConfig& config) {
  return config.architecture == Architecture::gpt2 ? "transformer." : "model.";
}

/// Swapping each head's halves reverses RoPE's rotation. It is its own inverse.
Tensor with_halves_swapped(const Tensor& rows, const ModelConfig& config) {
  return flatten(flip(unflatten(rows, 0, {-1, 2, config.head_size() / 2}), 1), 0, 2);
}

/// The tensors of some files, by their names without prefixes.
class StoredWeights {
 public:
  StoredWeights(const std::vector<fs::path>& files, const ModelConfig& config) {
    for (const fs::path& file : files) {
      const auto note = [&](const std::string& stored) {
        std::string_view name = stored;
        for (const std::string_view prefix : {"_orig_mod.", body_prefix(config), "_orig_mod."}) {  // torch.compile's
          if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
        }
        // Older files also store each layer's causal mask or frequencies.
        const bool is_buffer =
            name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") || name.ends_with(".inv_freq");
        if (!is_buffer) places[std::string(name)] = {file, stored};
        return false;
      };
      load_safetensors(file, {.wanted = note});
    }
  }

  Tensor take(const std::string& name, const Shape& shape) {
    const auto place = places.extract(name);
    if (!place) fail("{} lacks {}", weights_file, name);
    const std::string& stored = place.mapped().second;
    Tensor value =
        load_safetensors(place.mapped().first, {.wanted = [&](const std::string& each) { return each == stored; }})
            .tensors[stored];
    if (!value.defined()) throw Error(place.mapped().first.string() + " changed while it was being read");
    if (value.shape() == shape && is_floating(value.dtype())) return value;
    fail("{} is {} {}, but {} asks for floats {}", name, flashgrad::name(value.dtype()), to_string(value.shape()),
         config_file, to_string(shape));
  }

  std::map<std::string, std::pair<fs::path, std::string>> places;
};

Shape shape_of(const ParameterMapping& parameter, const RowRange& range) {
  Shape shape = parameter.columns;
  shape.insert(parameter.transposed ? 1 : 0, range.rows);
  return shape;
}

/// Gives each head of the queries its own copy of the keys and values that it shares.
Tensor with_heads_repeated(const Tensor& qkv, const ModelConfig& config) {
  const Tensor shared = unflatten(slice(qkv, 0, config.width), 0, {-1, config.head_size()});
  return cat(
      {slice(qkv, 0, 0, config.width), flatten(repeat_interleave(shared, config.heads / config.key_heads(), 0), 0, 1)});
}

/// One of our tensors that has the parameter's rows, cut into transformers' ranges, in float32.
Tensors exported_ranges(const StateDict& weights, const std::string& name, const ParameterMapping& parameter,
                        const ModelConfig& own, const ModelConfig& exported) {
  const auto found = weights.find(name);
  // A model without biases is one whose biases are zero.
  Tensor whole = found != weights.end() ? to(to(found->second, cpu), float32) : Tensor();
  if (whole.defined() && own.key_heads() != exported.key_heads() && name.find(".qkv.") != std::string::npos)
    whole = with_heads_repeated(whole, own);
  Tensors ranges;
  int64_t first = 0;
  for (const RowRange& range : parameter.theirs) {
    const Tensor value = whole.defined() ? narrow(whole, 0, first, range.rows) : zeros({range.rows});
    first += range.rows;
    ranges.push_back(range.reverses_rope ? with_halves_swapped(value, own) : value);
  }
  return ranges;
}

std::string exported_name(const RowRange& range, const ModelConfig& config) {
  return (range.name.starts_with("lm_head.") ? "" : body_prefix(config)) + range.name;
}

}  // namespace

std::vector<fs::path> weight_files(const fs::path& folder) {
  if (exists(folder / weights_file)) return {folder / weights_file};
  const fs::path index = folder / (weights_file + std::string(".index.json"));
  if (!exists(index))
    fail(
        "it has no {}, and no shards of one. For weights in another format, load them in transformers and "
        "call save_pretrained",
        weights_file);
  const Json shards = read_json(index).at("weight_map");
  std::set<fs::path> files;
  for (const Json& shard : shards) {
    const fs::path name = shard.get<std::string>();
    if (name != name.filename()) throw Error(index.string() + " names a shard outside the folder: " + name.string());
    files.insert(folder / name);
  }
  return {files.begin(), files.end()};
}

StateDict read_weights(const std::vector<fs::path>& files, const ModelConfig& config) {
  StoredWeights stored(files, config);
  if (config.layers > std::ssize(stored.places)) fail("{} lacks {} layers", weights_file, config.layers);
  const Layout layout(config);
  const std::string& embedding = layout.all[0].theirs[0].name;
  const bool is_tied = config.tied || config.architecture == Architecture::gpt2;
  const char* head = "lm_head.weight";
  if (is_tied && stored.places.contains(head)) stored.places.emplace(embedding, stored.places[head]);

  StateDict weights;
  for (const ParameterMapping& parameter : layout.all) {
    Tensors parts;
    for (const RowRange& range : parameter.theirs) {
      const Tensor value = stored.take(range.name, shape_of(parameter, range));
      parts.push_back(parameter.transposed  ? contiguous(transpose(value))
                      : range.reverses_rope ? with_halves_swapped(value, config)
                                            : value);
    }
    weights[parameter.ours] = parts.size() == 1 ? parts[0] : cat(parts);
  }
  const Tensor& tokens = weights["tokens.weight"];
  if (stored.places.contains(head) && any(tokens != stored.take(head, tokens.shape())).item<bool>())
    fail("{} is not tied to {}, as tie_word_embeddings says", head, embedding);
  if (stored.places.empty()) return weights;
  fail("{} has {}, which the model in {} does not have", weights_file, stored.places.begin()->first, config_file);
}

StateDict weights_for_export(const StateDict& weights, const ModelConfig& own, const ModelConfig& exported) {
  const Layout layout(exported);
  StateDict theirs;
  for (const ParameterMapping& parameter : layout.all) {
    const Tensors ranges = exported_ranges(weights, parameter.ours, parameter, own, exported);
    for (size_t i = 0; i < ranges.size(); ++i)
      theirs[exported_name(parameter.theirs[i], exported)] = parameter.transposed ? transpose(ranges[i]) : ranges[i];
  }
  return theirs;
}

StateDict factors_for_export(const StateDict& weights, const ModelConfig& own, const ModelConfig& exported) {
  const auto layer_of = [](const std::string& name) { return name.substr(0, name.rfind('.')); };
  const Layout layout(exported);
  StateDict theirs;
  for (const ParameterMapping& parameter : layout.all) {
    const std::string layer = layer_of(parameter.ours);
    if (parameter.columns.empty() || !weights.contains(layer + ".lora_a")) continue;
    // PEFT's factors are [out, in] even where the layer's own weight is not.
    const Tensor a = to(to(weights.at(layer + ".lora_a"), cpu), float32);
    const Tensors b = exported_ranges(weights, layer + ".lora_b", parameter, own, exported);
    for (size_t i = 0; i < b.size(); ++i) {
      const std::string name = "base_model.model." + layer_of(exported_name(parameter.theirs[i], exported));
      theirs[name + ".lora_A.weight"] = a;
      theirs[name + ".lora_B.weight"] = b[i];
    }
  }
  return theirs;
}

std::optional<std::string> first_other_weight(const StateDict& weights, const StateDict& base, const ModelConfig& own,
                                              const ModelConfig& exported) {
  const Layout layout(exported);
  for (const ParameterMapping& parameter : layout.all) {
    // A GPT-2 may have been tuned on fewer positions than its base has, but not on more.
    const bool is_too_short =
        base.contains(parameter.ours) && base.at(parameter.ours).size(0) < parameter.theirs[0].rows;
    if (is_too_short) return exported_name(parameter.theirs[0], exported);
    const Tensors ours = exported_ranges(weights, parameter.ours, parameter, own, exported);
    const Tensors theirs = exported_ranges(base, parameter.ours, parameter, exported, exported);
    for (size_t i = 0; i < ours.size(); ++i) {
      if (any(ours[i] != theirs[i]).item<bool>()) return exported_name(parameter.theirs[i], exported);
    }
  }
  return {};
}

}  // namespace flashgrad::gpt::detail
