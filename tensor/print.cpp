#include <cmath>
#include <ostream>

#include "impl.h"

namespace flashgrad {
namespace {

constexpr int64_t most_shown = 1000;
constexpr int64_t edge_items = 3;

bool is_shortened(const Tensor& whole, int dim) {
  return whole.numel() > most_shown && whole.shape()[dim] > 2 * edge_items;
}

/// Appends the values that are shown, in row-major order. `part` is `whole` with its first `dim` indices chosen.
void collect(const Tensor& whole, const Tensor& part, int dim, std::vector<Tensor>& shown) {
  if (dim == whole.dim()) return shown.push_back(part);
  const int64_t size = part.shape()[0];
  const Shape shape = part.shape().sub(1, part.dim());
  const Shape strides = part.strides().sub(1, part.dim());
  for (int64_t i = 0; i < size; ++i) {
    if (i == edge_items && is_shortened(whole, dim)) i = size - edge_items;
    collect(whole, detail::alias(part, shape, strides, i * part.strides()[0]), dim + 1, shown);
  }
}

/// All in one notation, and of one width.
std::vector<std::string> format_values(const std::vector<Tensor>& values, DType dtype) {
  bool whole_numbers = true;
  bool scientific = false;
  for (const Tensor& value : values) {
    const double size = std::abs(value.item());
    if (!std::isfinite(size) || size == 0) continue;
    whole_numbers = whole_numbers && size == std::floor(size);
    scientific = scientific || size >= 1e8 || size < 1e-4;
  }
  const char* pattern = scientific ? "{:.4e}" : whole_numbers ? "{:.1f}" : "{:.4f}";

  std::vector<std::string> texts;
  size_t width = 0;
  for (const Tensor& value : values) {
    if (is_floating(dtype)) {
      texts.push_back(detail::message(pattern, value.item()));
    } else {
      texts.push_back(dtype == boolean ? fmt::format("{}", value.item<bool>()) : std::to_string(value.item<int64_t>()));
    }
    width = std::max(width, texts.back().size());
  }
  for (std::string& text : texts) text.insert(0, width - text.size(), ' ');
  return texts;
}

void lay_out(const Tensor& whole, int dim, const std::string*& next, std::string& text) {
  if (dim == whole.dim()) {
    text += *next++;
    return;
  }
  const int below = whole.dim() - dim - 1;
  const std::string gap = below == 0 ? ", " : "," + std::string(below, '\n') + std::string(dim + 1, ' ');
  const bool shortened = is_shortened(whole, dim);
  text += '[';
  for (int64_t i = 0; i < (shortened ? 2 * edge_items : whole.shape()[dim]); ++i) {
    if (i > 0) text += gap;
    if (i == edge_items && shortened) text += "..." + gap;
    lay_out(whole, dim + 1, next, text);
  }
  text += ']';
}

}  // namespace

std::string to_string(const Tensor& tensor) {
  if (!tensor.defined()) return "undefined";
  std::string text;
  if (tensor.numel() == 0) {
    text = "[]";
  } else {
    std::vector<Tensor> shown;
    collect(tensor, tensor.device() == cpu ? tensor : detail::copy_of(tensor, tensor.dtype(), cpu), 0, shown);
    const std::vector<std::string> values = format_values(shown, tensor.dtype());
    const std::string* next = values.data();
    lay_out(tensor, 0, next, text);
  }
  return text + detail::message(" ({} {} on {}{})", tensor.dtype(), tensor.shape(), tensor.device(),
                                tensor.requires_grad() ? ", requires grad" : "");
}

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) { return out << to_string(tensor); }
std::ostream& operator<<(std::ostream& out, const std::vector<Tensor>& tensors) {
  for (const Tensor& tensor : tensors) out << tensor << '\n';
  return out;
}
std::ostream& operator<<(std::ostream& out, DType dtype) { return out << name(dtype); }
std::ostream& operator<<(std::ostream& out, Device device) { return out << name(device); }

}  // namespace flashgrad
