// Fused attention, in memory linear in length, with room for a user's own scores and masks.
#pragma once

#include "../kernels/attention_kernel.h"
#include "../tensor/generator.h"
#include "expr.h"

namespace flashgrad {

namespace detail {
/// A Shape that notes when the number of keys is read, since a replay in decoding would freeze that.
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

/// Where a score stands, in integers.
struct Position {
  Expr batch;
  Expr head;   ///< the query's head
  Expr query;  ///< row + keys - queries: the last query stands at the last key, as cached decoding needs
  Expr key;
  Expr row;                  ///< the query's index in q
  detail::ScoreSizes sizes;  ///< [batch, heads, queries, keys], as plain numbers
};

/// Gives what the softmax sees in place of the scaled product of a query and a key.
using ScoreFunction = std::function<Expr(Expr, Position)>;
/// Gives whether a query may attend to a key.
using MaskFunction = std::function<Expr(Position)>;

/// A change to attention that can be named, stored and combined. Either function may be left out. variants.h has
/// ready-made ones.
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
  bool causal = false;  ///< masks key > query, and needs no run-time compilation
  double dropout = 0;   ///< on the attention weights
  /// Left out, it is 1 / sqrt(size).
  std::optional<double> scale;
  AttentionKernel kernel = AttentionKernel::automatic;
  Generator generator = default_generator();
};

/// softmax(scale q k^T) v, for q [batch, heads, queries, size], k [batch, kv_heads, keys, size] and v [batch, kv_heads,
/// keys, value_size], where kv_heads divides heads and both sizes are at most 256. Returns [batch, heads, queries,
/// value_size]. A query with no key to attend to gets zeros.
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

/// The weights [batch, heads, queries, keys] before dropout, for study. This alone takes quadratic memory.
Tensor attention_weights(const Tensor& q, const Tensor& k, const AttentionOptions& options = {});

/// The kernel that `attention` would run.
AttentionKernel attention_kernel(const Tensor& q, const Tensor& k, const Tensor& v,
                                 const AttentionOptions& options = {});

}  // namespace flashgrad
