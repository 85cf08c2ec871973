// Flash attention, in memory linear in sequence length, with custom score and mask functions like FlexAttention's.
#pragma once

#include "../kernels/attention_kernel.h"
#include "../tensor/generator.h"
#include "expr.h"

namespace flashgrad {

namespace detail {
/// A Shape that records whether the number of keys was read, since a captured decoding step would freeze that number.
class ScoreSizes : public Shape {
 public:
  ScoreSizes(const Shape& sizes, bool* keys_were_read = nullptr) : Shape(sizes), keys_were_read_(keys_were_read) {}

  int64_t operator[](int i) const {
    if (i == 3 && keys_were_read_ != nullptr) *keys_were_read_ = true;
    return Shape::operator[](i);
  }
  int64_t back() const { return (*this)[3]; }

 private:
  bool* keys_were_read_;
};
}  // namespace detail

/// The integer indices of one score.
struct Position {
  Expr batch;
  Expr head;   ///< the query's head
  Expr query;  ///< row + keys - queries: the last query stands at the last key, as cached decoding needs
  Expr key;
  Expr row;                  ///< the query's index in q
  detail::ScoreSizes sizes;  ///< [batch, heads, queries, keys], as plain numbers
};

/// FlexAttention's `score_mod`: maps the scaled dot product of a query and a key to the score that the softmax sees.
using ScoreFunction = std::function<Expr(Expr, Position)>;
/// FlexAttention's `mask_mod`: whether a query may attend to a key. Tiles that it masks entirely are skipped.
using MaskFunction = std::function<Expr(Position)>;

/// A score function and a mask that can be named, stored and combined. Either may be left out. A variant that is stored
/// or returned must capture by value. variants.h has ready-made ones.
struct Variant {
  ScoreFunction score;
  MaskFunction mask;
};

/// Both change the score, `a` first. A key must pass both masks (&), or either (|).
Variant operator&(const Variant& a, const Variant& b);
Variant operator|(const Variant& a, const Variant& b);

struct AttentionOptions {
  ScoreFunction score;
  MaskFunction mask;
  Variant variant;      ///< applied after `score` and `mask`, as by &
  bool causal = false;  ///< masks key > query; the last query aligns with the last key, unlike in PyTorch
  double dropout = 0;   ///< on the attention weights
  /// Multiplies each dot product. The default is 1 / sqrt(size).
  std::optional<double> scale;
  /// Forces a kernel. It is an error if that one does not support the inputs.
  AttentionKernel kernel = AttentionKernel::automatic;
  Generator generator = default_generator();  ///< for dropout
};

/// softmax(scale q k^T) v, for q [batch, heads, queries, size], k [batch, kv_heads, keys, size] and v [batch, kv_heads,
/// keys, value_size], where kv_heads divides heads and both sizes are from 1 to 256. Returns [batch, heads, queries,
/// value_size]. It takes any floating dtype, follows Autocast, and reads strided inputs in place if their last stride
/// is 1. It has no higher-order gradients.
///
/// A query whose keys are all masked, by `mask` or by scores of minus infinity, gets a zero output and zero gradients.
/// A finite bias such as -1e9 on all of a row's keys makes it attend to them equally. k and v must be finite, also in
/// masked rows.
Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options = {});

/// The same for qkv [batch, time, heads + 2 kv_heads, size], which holds the query heads, then the key heads, then the
/// value heads. Returns [batch, time, heads, size], and copies nothing in either direction.
Tensor attention(const Tensor& qkv, int64_t heads, const AttentionOptions& options = {});

struct AttentionResult {
  Tensor output;
  /// [batch, heads, queries]: the log of each row's sum of exp(score), before dropout; minus infinity for a row with no
  /// key. It is float32 for 16-bit inputs, and differentiable.
  Tensor lse;
};
AttentionResult attention_with_lse(const Tensor& q, const Tensor& k, const Tensor& v,
                                   const AttentionOptions& options = {});

/// The differentiable attention weights [batch, heads, queries, keys] before dropout, for inspection. Unlike the
/// functions above, it takes quadratic memory.
Tensor attention_weights(const Tensor& q, const Tensor& k, const AttentionOptions& options = {});

/// The kernel that `attention` would run.
AttentionKernel attention_kernel(const Tensor& q, const Tensor& k, const Tensor& v,
                                 const AttentionOptions& options = {});

}  // namespace flashgrad
