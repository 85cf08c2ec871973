// Writes the table's PyTorch expressions and their inputs to a safetensors file, for tests/fixtures/ops.py.
#include <iostream>

#include "table.h"

int main(int argc, char** argv) try {
  using namespace flashgrad;
  if (argc != 2) throw Error("usage: export-op-cases FILE");
  Safetensors file;
  for (const test::OpCase& op : test::tested_cases()) {
    if (!op.row.equals_pytorch) continue;
    file.metadata[op.fixture_name()] = "";
    int position = 0;
    for (const Tensor& input : op.values()) {
      std::string name = op.inputs + " #";
      name.append(std::to_string(position++)).append(input.requires_grad() ? " grad" : "");
      file.tensors[name] = detach(input);
    }
  }
  save_safetensors(argv[1], file);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
