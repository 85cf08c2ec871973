#include "heat_maps.h"

#include <flashgrad/ops/creation.h>
#include <fmt/format.h>

#include <cmath>

#include "../util/strings.h"
#include "html.h"

namespace flashgrad::gpt::detail {

namespace {

constexpr int64_t max_tokens = 32;
constexpr size_t max_label_characters = 12;
constexpr uint32_t shades = 64;
// The enlarged map's side and the room for its labels, in pixels, as the style sheet has them.
constexpr double side = 400;
constexpr double label_room = 100;

std::string base64(const std::string& bytes) {
  constexpr const char* digits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string text;
  for (size_t at = 0; at < bytes.size(); at += 3) {
    const size_t count = std::min<size_t>(3, bytes.size() - at);
    uint32_t bits = 0;
    for (size_t i = 0; i < count; ++i) bits |= uint32_t{static_cast<unsigned char>(bytes[at + i])} << (16 - 8 * i);
    for (size_t i = 0; i < 4; ++i) text += i <= count ? digits[bits >> (18 - 6 * i) & 63] : '=';
  }
  return text;
}

/// From white to a deep blue, as 0xRRGGBB.
uint32_t shade_colour(uint32_t shade) {
  const auto channel = [&](uint32_t darkest) { return 255 - (255 - darkest) * shade / (shades - 1); };
  return channel(8) << 16 | channel(52) << 8 | channel(140);
}

/// A BMP file with one pixel for each weight. It is far smaller than a map drawn in SVG.
std::string bitmap(std::span<const float> weights, uint32_t size) {
  const uint32_t row_bytes = (size + 3) / 4 * 4;
  const uint32_t start = 54 + 4 * shades;
  std::string file = "BM";
  const auto put = [&](std::initializer_list<uint32_t> words) {
    for (const uint32_t word : words) {
      for (int byte = 0; byte < 4; ++byte) file += static_cast<char>(word >> (8 * byte));
    }
  };
  put({start + row_bytes * size, 0, start});
  // The header's length, the width and height, one plane of 8 bits, no compression or resolution, the palette's length.
  put({40, size, size, 1 | 8 << 16, 0, 0, 0, 0, shades, 0});
  for (uint32_t shade = 0; shade < shades; ++shade) put({shade_colour(shade)});
  for (size_t row = size; row-- > 0;) {
    for (const float weight : weights.subspan(row * size, size)) {
      // The square root keeps weights that are spread over many tokens visible.
      file += static_cast<char>(weight > 0 ? std::lround(std::sqrt(std::min(weight, 1.0F)) * (shades - 1)) : 0);
    }
    file.append(row_bytes - size, '\0');
  }
  return file;
}

std::string token_label(const std::string& token) {
  if (token.empty()) return "∎";  // an item's start or end
  std::u32string label = from_utf8(token).substr(0, max_label_characters);
  for (char32_t& c : label) c = c == ' ' ? U'·' : c == '\n' ? U'↵' : c == '\t' ? U'→' : c;
  return escape(to_utf8(label));
}

std::string token_labels(const Tokenizer& tokenizer, const std::vector<int64_t>& prompt) {
  const bool upright = tokenizer.kind() != Tokenizer::Kind::bpe;
  std::string svg;
  for (size_t i = 0; i < prompt.size(); ++i) {
    const std::string label = token_label(tokenizer.token(prompt[i]));
    const double middle = (static_cast<double>(i) + 0.5) * side / static_cast<double>(prompt.size());
    svg += fmt::format("<text x='-6' y='{:.1f}' dy='4' text-anchor='end'>{}</text>", middle, label);
    svg += fmt::format("<text transform='translate({:.1f} -6){}>{}</text>", middle,
                       upright ? "' text-anchor='middle'" : " rotate(-90)' dy='4'", label);
  }
  return fmt::format("<svg class='tokens' viewBox='{0} {0} {1} {1}'>{2}</svg>\n", -label_room, label_room + side, svg);
}

}  // namespace

std::string attention_section(const LanguageModel& model, const Tokenizer& tokenizer, std::vector<int64_t> prompt) {
  if (prompt.empty()) return "";
  const ModelConfig& config = model.config();
  prompt.resize(std::min<int64_t>({std::ssize(prompt), max_tokens, config.context}));
  const size_t size = prompt.size();
  const Tensors layers = model.attention_weights(tensor(prompt, {1, -1}, {.device = model.device()}));

  // Each map is a radio button, so that choosing one needs no script.
  std::string maps;
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    if (!layers[layer].defined()) continue;
    const int64_t heads = layers[layer].dim() == 4 ? layers[layer].size(1) : 0;
    if (layers[layer].shape() != Shape{1, heads, std::ssize(prompt), std::ssize(prompt)}) {
      throw Error("attention weights must be [batch, heads, time, time], not " + to_string(layers[layer].shape()));
    }
    const std::vector<float> weights = layers[layer].to_vector<float>();
    const bool first_layer = maps.empty();
    maps += fmt::format("<small>Layer {}</small><div class='heads' style='--least:{}px'>\n", layer + 1,
                        heads <= 4   ? 100
                        : heads <= 6 ? 76
                                     : 38);
    for (int64_t head = 0; head < heads; ++head) {
      const std::string image = bitmap(std::span(weights).subspan(head * size * size, size * size), size);
      maps += fmt::format(
          "<label style='--map:url(data:image/bmp;base64,{0})'><input type='radio' name='head' "
          "aria-label='{1}'{2}><i title='{1}'></i><span class='enlarged'><b>{1}</b><i></i></span>"
          "</label>\n",
          base64(image), fmt::format("Layer {}, head {}", layer + 1, head + 1),
          first_layer && head == 0 ? " checked" : "");
    }
    maps += "</div>";
  }
  if (maps.empty()) return "";
  return section(
      "Attention",
      "Each row shows which earlier tokens its own token attends to: the darker, the more (white is 0, the "
      "deepest blue is 1). Choose a head to enlarge it.",
      "<div class='scroll'><div class='card maps'>" + maps + token_labels(tokenizer, prompt) + "</div></div>");
}

}  // namespace flashgrad::gpt::detail
