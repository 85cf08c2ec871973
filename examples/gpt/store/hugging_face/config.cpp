// config.json, to and from our configuration.

#include <cmath>

#include "../../model/architectures.h"
#include "internal.h"

namespace flashgrad::gpt::detail {
namespace {

// Fields that transformers lets a config change, but that are fixed in our model.
const Json fixed_in_gpt2 = {{"model_type", "gpt2"},         {"layer_norm_epsilon", 1e-5},
                            {"scale_attn_weights", true},   {"scale_attn_by_inverse_layer_idx", false},
                            {"add_cross_attention", false}, {"tie_word_embeddings", true}};
const Json fixed_in_nanochat = {{"model_type", "nanochat"},     {"hidden_act", "relu2"},
                                {"rms_norm_eps", 1e-6},         {"attention_bias", false},
                                {"tie_word_embeddings", false}, {"final_logit_softcapping", nullptr}};

ModelConfig gpt2_from_json(const Json& json) {
  require_fields(config_file, json, fixed_in_gpt2);
  const std::string activation = json.value("activation_function", "gelu_new");
  if (activation != "gelu_pytorch_tanh" && activation != "gelu_fast") {  // other names for the same formula
    require_fields(config_file, json, {{"activation_function", "gelu_new"}});
  }
  // The names that other families use win over GPT-2's own.
  const auto size = [&](const char* common, const char* own, int64_t otherwise) {
    return json.value(common, json.value(own, otherwise));
  };
  return {.vocabulary = json.value("vocab_size", int64_t{50257}),
          .layers = size("num_hidden_layers", "n_layer", 12),
          .heads = size("num_attention_heads", "n_head", 12),
          .width = size("hidden_size", "n_embd", 768),
          .context = size("max_position_embeddings", "n_positions", 1024),
          .bias = true,
          .dropout = json.value("resid_pdrop", 0.1),
          .attention_dropout = json.value("attn_pdrop", 0.1),
          .mlp_width = field_or<int64_t>(json, "n_inner", 0)};
}

/// Older files have rope_theta and rope_scaling, and newer ones rope_parameters.
void read_rope(const Json& json, ModelConfig& config) {
  Json rope = field_or(json, "rope_scaling", Json::object());
  if (rope.empty()) rope = field_or(json, "rope_parameters", Json::object());
  for (const Json& place : {json, rope})
    require_fields(config_file, place, {{"partial_rotary_factor", 1}, {"truncate", true}});
  config.rope_base = field_or(rope, "rope_theta", field_or(json, "rope_theta", 10000.0));
  const auto kind = field_or(rope, "rope_type", field_or<std::string>(rope, "type", "default"));
  if (kind == "default") return;
  if (kind != "linear" && kind != "llama3" && kind != "yarn")
    fail(
        "in {}, the rope_type of rope_scaling or rope_parameters is \"{}\", and flashgrad has only "
        "default, linear, llama3 and yarn",
        config_file, kind);
  const char* original = "original_max_position_embeddings";
  const auto context = static_cast<double>(config.context);
  rope[original] = field_or(json, original, field_or(rope, original, context));
  if (kind == "yarn") {
    require_fields(config_file, rope, {{"mscale", nullptr}, {"mscale_all_dim", nullptr}});
    const double factor = field_or(rope, "factor", context / rope[original].get<double>());
    const Json defaults = {{"factor", factor},
                           {"beta_fast", 32},
                           {"beta_slow", 1},
                           {"attention_factor", 1 + 0.1 * std::log(std::max(factor, 1.0))}};
    for (const auto& [name, value] : defaults.items()) rope[name] = field_or(rope, name, value);
  }
  config.rope_scaling = kind;
  for (const std::string& name : RopeScaling::number_names(kind))
    config.rope_scaling += fmt::format(":{}", rope.at(name).get<double>());
}

void check_no_layer_slides(const Json& json, int64_t layers) {
  for (const Json& type : field_or(json, "layer_types", Json::array())) {
    require_fields(config_file, {{"layer_types", type}}, {{"layer_types", "full_attention"}});
  }
  const bool has_window = !json.contains("sliding_window") || !json["sliding_window"].is_null();
  if (has_window && field_or<int64_t>(json, "max_window_layers", 28) < layers &&
      field_or(json, "layer_types", Json()).is_null()) {
    require_fields(config_file, json, {{"use_sliding_window", false}});
  }
}

ModelConfig rope_model_from_json(const Json& json, const std::string& type) {
  const bool is_qwen = type.starts_with("qwen");
  ModelConfig config{.vocabulary = json.at("vocab_size"),
                     .layers = json.at("num_hidden_layers"),
                     .heads = json.at("num_attention_heads"),
                     .width = json.at("hidden_size"),
                     .context = json.value("max_position_embeddings", int64_t{is_qwen ? 32768 : 2048}),
                     .architecture = type == "nanochat" ? Architecture::modern : Architecture::llama,
                     .attention_dropout = field_or(json, "attention_dropout", 0.0),
                     .kv_heads = json.contains("num_key_value_heads") || !is_qwen
                                     ? field_or<int64_t>(json, "num_key_value_heads", 0)
                                     : 32,
                     .mlp_width = json.at("intermediate_size")};
  if (config.heads > 0) {
    const auto head_size = field_or(json, "head_dim", type == "qwen3" ? 128 : config.head_size());
    if (head_size != config.head_size() || config.width % config.heads != 0) config.head_width = head_size;
  }
  read_rope(json, config);
  if (type == "nanochat") {
    require_fields(config_file, json, fixed_in_nanochat);
    require_fields(config_file, {{"final_logit_softcapping", json.value("final_logit_softcapping", Json(15))}},
                   fixed_in_nanochat);
    return config;
  }
  if (json.value("hidden_act", "silu") != "swish") require_fields(config_file, json, {{"hidden_act", "silu"}});
  if (is_qwen) check_no_layer_slides(json, config.layers);
  const bool in_attention = type != "qwen2" && field_or(json, "attention_bias", false);
  const bool in_mlp = !is_qwen && field_or(json, "mlp_bias", false);
  config.bias = in_attention && in_mlp;
  if (!config.bias) config.biases = type == "qwen2" ? "qkv" : in_attention ? "attention" : in_mlp ? "mlp" : "none";
  config.tied = field_or(json, "tie_word_embeddings", false);
  config.qk_norm = type == "qwen3";
  config.norm_eps = json.value("rms_norm_eps", 1e-6);
  return config;
}

Json gpt2_to_json(const ModelConfig& config) {
  Json json = {{"architectures", {"GPT2LMHeadModel"}},
               {"activation_function", "gelu_new"},
               {"vocab_size", config.vocabulary},
               {"n_layer", config.layers},
               {"n_head", config.heads},
               {"n_embd", config.width},
               {"n_positions", config.context},
               {"n_ctx", config.context},  // llama.cpp's converter reads this one
               {"embd_pdrop", config.dropout},
               {"resid_pdrop", config.dropout},
               {"attn_pdrop", config.attention_dropout}};
  if (config.mlp_width > 0) json["n_inner"] = config.mlp_width;
  json.update(fixed_in_gpt2);
  return json;
}

Json rope_model_to_json(const ModelConfig& config, const std::string& type, const std::string& class_name) {
  Json json = {{"model_type", type},
               {"architectures", {class_name + "ForCausalLM"}},
               {"dtype", "float32"},
               {"vocab_size", config.vocabulary},
               {"num_hidden_layers", config.layers},
               {"num_attention_heads", config.heads},
               {"num_key_value_heads", config.key_heads()},
               {"head_dim", config.head_size()},
               {"hidden_size", config.width},
               {"intermediate_size", config.hidden_width()},
               {"hidden_act", "silu"},
               {"max_position_embeddings", config.context},
               {"attention_dropout", config.attention_dropout},
               {"attention_bias", config.has_bias("mix")},
               {"mlp_bias", config.has_bias("up")},
               {"tie_word_embeddings", config.tied},
               {"rms_norm_eps", config.norm_eps},
               {"rope_theta", config.rope_base}};
  const RopeScaling scaling(config.rope_scaling);
  for (size_t i = 0; const std::string& name : RopeScaling::number_names(scaling.kind)) {
    const double number = scaling.numbers[i++];
    json["rope_scaling"][name] = name.starts_with("original") && number == std::floor(number) && number < 1e15
                                     ? Json(std::llround(number))
                                     : Json(number);
    json["rope_scaling"]["rope_type"] = scaling.kind;
  }
  if (type == "nanochat") json.update(fixed_in_nanochat);
  return json;
}

}  // namespace

ModelConfig config_from_json(const Json& json) {
  const std::string type = json.value("model_type", "gpt2");
  if (type != "gpt2" && type != "llama" && type != "qwen2" && type != "qwen3" && type != "nanochat")
    fail("in {}, model_type is \"{}\", and flashgrad has only gpt2, llama, qwen2, qwen3 and nanochat", config_file,
         type);
  require_fields(config_file, json,
                 {{"quantization_config", nullptr},
                  {"is_causal", true},
                  {"per_layer_config", Json::object()},
                  {"transformers_weights", nullptr}});
  ModelConfig config = type == "gpt2" ? gpt2_from_json(json) : rope_model_from_json(json, type);
  config.check();
  return config;
}

std::pair<ModelConfig, Json> config_for_export(ModelConfig config, const Json& original) {
  const auto refuse_if = [](bool holds, const std::string& what) {
    if (holds) throw Error("transformers' layouts cannot express " + what);
  };
  refuse_if(!config.registered_name.empty(),
            "--architecture " + config.registered_name +
                ". The checkpoint itself is a safetensors file, with the weights under \"model.\"");
  refuse_if(config.attention != "causal",
            "--attention " + config.attention + ": they have plain causal attention only");
  config.lora = 0;
  if (config.architecture == Architecture::gpt2) {
    config.bias = true;
    config.kv_heads = 0;
    return {config, gpt2_to_json(config)};
  }
  // With RoPE, fine-tuning on short sequences does not shorten the context.
  config.context = std::max(config.context, field_or<int64_t>(original, "max_position_embeddings", 0));
  if (config.architecture == Architecture::modern) {
    refuse_if(config.bias, "--architecture modern with --bias: NanoChat's MLPs have none");
    return {config, rope_model_to_json(config, "nanochat", "NanoChat")};
  }
  // Qwen 2's type also decides its tokenizer, so a model of our own gets a bias of zeros instead.
  if (field_or<std::string>(original, "model_type", "") == "qwen2")
    return {config, rope_model_to_json(config, "qwen2", "Qwen2")};
  if (config.biases == "qkv") config.biases = "attention";
  if (!config.qk_norm) {
    refuse_if(config.width % config.heads != 0, "a Llama whose --heads do not divide its --width, without --qk-norm");
    return {config, rope_model_to_json(config, "llama", "Llama")};
  }
  refuse_if(config.has_bias("up"), "--qk-norm with --bias or --biases mlp: Qwen 3's MLPs have none");
  return {config, rope_model_to_json(config, "qwen3", "Qwen3")};
}

}  // namespace flashgrad::gpt::detail
