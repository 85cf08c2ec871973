// Statements that compile and do nothing.
#include <flashgrad/flashgrad.h>

namespace fg = flashgrad;

void traps(const fg::Tensor& x, const fg::Tensor& y) {
  fg::NoGrad();
  fg::Autocast{fg::bfloat16};
  fg::select(x, 0, 0) = y;
  x.grad() = {};
  fg::gradcheck([](const fg::Tensors& in) { return in[0]; }, {x});
}
