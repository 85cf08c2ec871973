#include "../hugging_face.h"

#include <flashgrad/autograd/grad_mode.h>
#include <flashgrad/ops/reduction.h>
#include <flashgrad/tensor/safetensors.h>
#include <fmt/format.h>

#include "errors.h"
#include "hugging_face_files.h"

namespace flashgrad::gpt {

namespace fs = std::filesystem;
using detail::Json;

namespace {

constexpr const char* weights_file = "model.safetensors";
constexpr const char* config_file = "config.json";
constexpr std::string_view body_prefix = "transformer.";

/// What transformers lets a configuration change, and our model does not.
const Json fixed_fields = {{"model_type", "gpt2"},         {"layer_norm_epsilon", 1e-5},
                           {"scale_attn_weights", true},   {"scale_attn_by_inverse_layer_idx", false},
                           {"add_cross_attention", false}, {"tie_word_embeddings", true}};

/// One parameter under both names.
struct Counterpart {
  std::string ours;
  std::string theirs;
  Shape shape;              ///< theirs
  bool transposed = false;  ///< their linear layers are [in, out]
};

std::vector<Counterpart> counterparts(const ModelConfig& config) {
  const int64_t width = config.width;
  std::vector<Counterpart> all = {{"tokens.weight", "wte.weight", {config.vocabulary, width}},
                                  {"positions.weight", "wpe.weight", {config.context, width}}};
  const auto add_module = [&](const std::string& ours, const std::string& theirs, const Shape& shape) {
    all.push_back({ours + ".weight", theirs + ".weight", shape, shape.size() == 2});
    all.push_back({ours + ".bias", theirs + ".bias", {shape.back()}});
  };
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    const std::string ours = fmt::format("blocks.{}.", layer);
    const std::string theirs = fmt::format("h.{}.", layer);
    add_module(ours + "norm1", theirs + "ln_1", {width});
    add_module(ours + "qkv", theirs + "attn.c_attn", {width, 3 * width});
    add_module(ours + "mix", theirs + "attn.c_proj", {width, width});
    add_module(ours + "norm2", theirs + "ln_2", {width});
    add_module(ours + "up", theirs + "mlp.c_fc", {width, 4 * width});
    add_module(ours + "down", theirs + "mlp.c_proj", {4 * width, width});
  }
  add_module("norm", "ln_f", {width});
  return all;
}

/// A field that is left out has the value of the smallest GPT-2, as in transformers.
ModelConfig read_config(const fs::path& folder) {
  const Json json = detail::read_json(folder / config_file);
  detail::check_like_gpt2(config_file, json, {{"model_type", "gpt2"}});
  detail::check_like_gpt2(config_file, json, fixed_fields);
  const std::string activation = json.value("activation_function", "gelu_new");
  if (activation != "gelu_pytorch_tanh" && activation != "gelu_fast") {  // other names for the same formula
    detail::check_like_gpt2(config_file, json, {{"activation_function", "gelu_new"}});
  }
  ModelConfig config{.vocabulary = json.value("vocab_size", int64_t{50257}),
                     .layers = json.value("n_layer", int64_t{12}),
                     .heads = json.value("n_head", int64_t{12}),
                     .width = json.value("n_embd", int64_t{768}),
                     .context = json.value("n_positions", int64_t{1024}),
                     .bias = true,
                     .dropout = json.value("resid_pdrop", 0.1),
                     .attention_dropout = json.value("attn_pdrop", 0.1)};
  config.check();
  detail::check_like_gpt2(config_file, json, {{"n_inner", 4 * config.width}});
  return config;
}

/// The file's parameters, without what older files store besides: each layer's causal mask, and a copy of `wte`.
StateDict read_parameters(const fs::path& folder) {
  if (!exists(folder / weights_file)) {
    throw Error(
        fmt::format("it has no {}. For weights in another format or in shards, load them in transformers and "
                    "call save_pretrained with a large max_shard_size",
                    weights_file));
  }
  StateDict stored;
  for (const auto& [name, tensor] : load_safetensors(folder / weights_file).tensors) {
    if (name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias")) continue;
    stored[name.substr(name.starts_with(body_prefix) ? body_prefix.size() : 0)] = tensor;
  }
  if (const auto head = stored.extract("lm_head.weight")) {
    const Tensor& tokens = stored.emplace("wte.weight", head.mapped()).first->second;
    if (!allclose(tokens, head.mapped(), 0, 0)) throw Error("lm_head.weight is not tied to wte.weight, as in GPT-2");
  }
  return stored;
}

StateDict to_our_layout(StateDict stored, const ModelConfig& config) {
  if (config.layers > std::ssize(stored)) throw Error(fmt::format("{} lacks {} layers", weights_file, config.layers));
  StateDict weights;
  for (const Counterpart& parameter : counterparts(config)) {
    const auto found = stored.extract(parameter.theirs);
    if (!found) throw Error(fmt::format("{} lacks {}", weights_file, parameter.theirs));
    const Tensor& value = found.mapped();
    if (value.shape() != parameter.shape || !is_floating(value.dtype())) {
      throw Error(fmt::format("{} is {} {}, but {} asks for floats {}", parameter.theirs, name(value.dtype()),
                              to_string(value.shape()), config_file, to_string(parameter.shape)));
    }
    weights[parameter.ours] = parameter.transposed ? transpose(value) : value;
  }
  if (!stored.empty()) throw Error(fmt::format("{} has {}, which GPT-2 lacks", weights_file, stored.begin()->first));
  return weights;
}

void check_exportable(const ModelConfig& config) {
  if (config.architecture == Architecture::registered) {
    throw Error("GPT-2's layout cannot express --architecture " + config.registered_name +
                ". The checkpoint itself is a safetensors file, with the weights under \"model.\"");
  }
  if (config.architecture != Architecture::gpt2) {
    throw Error(
        fmt::format("GPT-2's layout cannot express the {} architecture: it has no rotary positions, RMSNorm, "
                    "squared ReLU or untied output layer. To export, train with --architecture gpt2",
                    name(config.architecture)));
  }
  if (config.key_heads() != config.heads) {
    throw Error(fmt::format("GPT-2's layout cannot express --kv-heads {}: each of its heads has its own keys",
                            config.kv_heads));
  }
  if (config.attention != "causal") {
    throw Error(fmt::format("GPT-2's layout cannot express --attention {}: it has plain causal attention only",
                            config.attention));
  }
}

void prepare_folder(const fs::path& folder, bool overwrite) {
  std::error_code error;
  create_directories(folder, error);
  if (error) throw Error(fmt::format("cannot create the folder {}: {}", folder.string(), error.message()));
  for (const char* file : {config_file, weights_file, "tokenizer.json", "tokenizer_config.json"}) {
    if (!overwrite && exists(folder / file)) {
      throw Error(fmt::format("{} already holds {}; give --overwrite to replace it", folder.string(), file));
    }
  }
  // An earlier model's tokens would be mixed in with this one's.
  for (const char* file : {"vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json"}) {
    if (exists(folder / config_file)) remove(folder / file, error);
  }
}

}  // namespace

bool is_hugging_face_folder(const fs::path& path) {
  std::error_code ignored;
  return exists(path / config_file, ignored) && !exists(checkpoint_path(path, Which::last), ignored) &&
         !exists(checkpoint_path(path, Which::best), ignored);
}

LoadedModel load_hugging_face(const fs::path& folder, Device device) {
  const std::string refusal = fmt::format("cannot use {} as a GPT-2: ", folder.string());
  const auto load = [&]() -> LoadedModel {
    const NoGrad no_grad;
    const ModelConfig config = read_config(folder);
    Gpt model(config, to_our_layout(read_parameters(folder), config), device);
    model.eval();
    const Tokenizer tokenizer = detail::read_hugging_face_tokenizer(folder, config.vocabulary);
    return {std::move(model), tokenizer, {.model = config}, {}, folder / weights_file};
  };
  try {
    return detail::explaining(refusal, load);
  } catch (const Json::exception& error) {
    throw Error(refusal + "one of its JSON files is not as transformers writes it: " + error.what());
  }
}

void export_hugging_face(const LanguageModel& model, const Tokenizer& tokenizer, const fs::path& folder,
                         const ExportOptions& options) {
  const ModelConfig& config = model.config();
  check_exportable(config);
  prepare_folder(folder, options.overwrite);

  const NoGrad no_grad;
  const StateDict weights = model.weights();
  Safetensors content{.metadata = {{"format", "pt"}}};
  for (const Counterpart& parameter : counterparts(config)) {
    const auto found = weights.find(parameter.ours);
    // A model without biases is one whose biases are zero.
    const Tensor value = found == weights.end() ? zeros(parameter.shape) : to(found->second, float32);
    content.tensors[std::string(body_prefix) + parameter.theirs] = parameter.transposed ? transpose(value) : value;
  }
  save_safetensors(folder / weights_file, content);
  detail::write_hugging_face_tokenizer(tokenizer, config.context, folder);

  const std::optional<int64_t> end_of_text = tokenizer.end_of_text();
  Json json = {{"architectures", {"GPT2LMHeadModel"}},
               {"activation_function", "gelu_new"},
               {"vocab_size", config.vocabulary},
               {"n_layer", config.layers},
               {"n_head", config.heads},
               {"n_embd", config.width},
               {"n_positions", config.context},
               {"embd_pdrop", config.dropout},
               {"resid_pdrop", config.dropout},
               {"attn_pdrop", config.attention_dropout}};
  json["bos_token_id"] = json["eos_token_id"] = end_of_text ? Json(*end_of_text) : Json();
  json.update(fixed_fields);
  detail::write_json(folder / config_file, json);
}

}  // namespace flashgrad::gpt
