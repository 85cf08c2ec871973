// Lines that would compile and be silently wrong, or fail at great length. traps.cmake compiles this file, and expects
// the words in each line's comment among a few lines of messages.
#include <flashgrad/flashgrad.h>

#include <iostream>

namespace fg = flashgrad;

struct Forward : fg::nn::Module {
  fg::nn::Linear& fc = add("fc", fg::nn::Linear(2, 2));
  fg::Tensor forward(const fg::Tensor& x) const { return fc(x); }
};

void traps(fg::Tensor x, Forward& model) {
  std::cout << x.dtype() << x.device() << x.shape() << fg::max(x, 0) << model.parameters()
            << fg::var(x, {.correction = 0});
#ifdef TRAPS
  // clang-format off
  fg::NoGrad();                                                       // give it a name
  fg::Autocast{fg::bfloat16};                                         // give it a name
  fg::gradcheck([](const fg::Tensors& in) { return in[0]; }, {x});    // test its result
  x.to(fg::cuda);                                                     // nodiscard
  fg::sum(x, {.keepdim = true});                                      // KeepDim keepdim
  fg::sum(x, {.dim = 0, .keepdim = true});                            // KeepDim keepdim
  fg::mean(x, true);                                                  // dimensions are integers
  fg::norm(x, 2, -1);                                                 // vector_norm(x, order, dims)
  fg::min(x, 0.5);                                                    // use clamp
  fg::sort(x, true);                                                  // a dimension comes before
  x[0, 1];                                                            // comma
  x[0.5];                                                             // an index is an integer
  fg::tensor({x, x});                                                 // write stack
  x += 1;                                                             // write x = x + y
  fg::nn::Sequential{Forward()};                                      // needs Tensor operator()
  model.fc = fg::nn::Linear(2, 3);                                    // model.replace(model.child, other)
  model.replace(model.fc, fg::nn::ReLU());                            // declare the child as a pointer
  // clang-format on
#endif
}
