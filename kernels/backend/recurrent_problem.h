// Converts the back end's arguments to those of portable/linear_attention.h.
#pragma once

#include <algorithm>

#include "../portable/linear_attention.h"
#include "arguments.h"

namespace flashgrad::detail::recurrent {

inline Sequences sequences(const View& view) {
  return view ? Sequences{view.data, view.strides[0], view.strides[1], view.strides[2]} : Sequences{};
}

/// The size of `Problem::states`.
inline int64_t states_bytes(const LinearAttentionArgs& a) {
  const Shape& q = a.q.shape;
  return q[0] * q[1] * ceil_div<int64_t>(q[2], chunk) * q[3] * a.v.shape[3] * element_size(wide(a.q.dtype));
}

/// An executor takes at most `slice` columns of the values.
inline Problem problem_of(const LinearAttentionArgs& a, int slice) {
  const auto value_size = static_cast<int>(a.v.shape[3]);
  slice = std::min(slice, value_size);
  return {sequences(a.q),
          sequences(a.k),
          sequences(a.v),
          a.log_decay.data,
          a.beta.data,
          a.first_state.data,
          a.last_state.data,
          a.kept.data,
          sequences(a.out),
          a.q.shape[0],
          a.q.shape[1],
          a.q.shape[2],
          static_cast<int>(a.q.shape[3]),
          value_size,
          a.scale,
          slice,
          ceil_div(value_size, slice)};
}

inline Problem problem_of(const LinearAttentionBackwardArgs& a, int slice) {
  Problem p = problem_of(a.forward, slice);
  p.dout = sequences(a.dout);
  p.dv = sequences(a.dv);
  p.dq = a.dq.data;
  p.dk = a.dk.data;
  p.dlog_decay = a.dlog_decay.data;
  p.dbeta = a.dbeta.data;
  p.dlast_state = a.dlast_state.data;
  p.dfirst_state = a.dfirst_state.data;
  return p;
}

}  // namespace flashgrad::detail::recurrent
