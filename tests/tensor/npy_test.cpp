// .npy files, against those that NumPy wrote (tests/fixtures/npy.py).
#include <cfloat>
#include <limits>

#include "testing.h"

namespace flashgrad::test {
namespace {

std::string numpy_file(const std::string& name) {
  static const StateDict files = load_safetensors(fixture("npy.safetensors")).tensors;
  const auto bytes = files.at(name).span<const uint8_t>();
  return {bytes.begin(), bytes.end()};
}

/// A file of version 1.
std::string with_npy_header(const std::string& header, const std::string& elements = "") {
  return std::string("\x93NUMPY\1\0", 8) + static_cast<char>(header.size()) + '\0' + header + elements;
}

std::string with_npy_shape(const std::string& shape) {
  return with_npy_header("{'descr': '<f4', 'fortran_order': False, 'shape': " + shape + "}");
}

class Npy : public testing::Test {
 protected:
  Tensor load(const std::string& bytes) const {
    write_file(path, bytes);
    return load_npy(path);
  }
  testing::AssertionResult refuses(const std::string& bytes, const std::string& cause) const {
    return throws([&] { load(bytes); }, {path.string(), cause});
  }

  ScratchFolder folder;
  std::filesystem::path path = folder / "a.npy";
};

template <class T>
Tensor integer_extremes(DType dtype) {
  using Limits = std::numeric_limits<T>;
  return to(tensor(std::vector<int64_t>{0, 1, Limits::min(), Limits::max()}), dtype);
}

Tensor real_extremes(double highest, DType dtype) {
  return to(tensor(std::vector<double>{0, 1, -highest, highest}), dtype);
}

/// By NumPy's codes, for the dtypes that both have.
StateDict shared_extremes() {
  return {{"b1", integer_extremes<bool>(boolean)},    {"u1", integer_extremes<uint8_t>(uint8)},
          {"u2", integer_extremes<uint16_t>(uint16)}, {"i4", integer_extremes<int32_t>(int32)},
          {"i8", integer_extremes<int64_t>(int64)},   {"f2", real_extremes(65504, float16)},
          {"f4", real_extremes(FLT_MAX, float32)},    {"f8", real_extremes(DBL_MAX, float64)}};
}

Tensor counting_block(DType dtype = float32) { return to(reshape(arange(24), {2, 3, 4}), dtype); }

TEST_F(Npy, LoadsEveryNumberInEitherByteOrder) {
  StateDict expected = shared_extremes();
  expected["i1"] = integer_extremes<int8_t>(int32);
  expected["i2"] = integer_extremes<int16_t>(int32);
  expected["u4"] = integer_extremes<uint32_t>(int64);
  expected["u8"] = tensor(std::vector<int64_t>{0, 1, 0, INT64_MAX});
  for (const auto& [code, x] : expected) {
    for (const char order : {'<', '>'}) EXPECT_TRUE(same_bits(load(numpy_file(order + code)), x)) << order << code;
  }
}

TEST_F(Npy, LoadsEveryVersionOrderAndRank) {
  for (const char* name : {"version 1", "version 2", "version 3", "fortran"}) {
    const Tensor x = load(numpy_file(name));
    EXPECT_TRUE(same_bits(x, counting_block())) << name;
    EXPECT_TRUE(x.is_contiguous()) << name;
  }
  EXPECT_TRUE(same_bits(load(numpy_file("fortran >i2")), counting_block(int32)));
  EXPECT_TRUE(same_bits(load(numpy_file("scalar")), full({}, 2.5, {.dtype = float64})));
  EXPECT_EQ(load(numpy_file("no rows")).shape(), Shape({0, 3}));
  EXPECT_EQ(load(numpy_file("8 dimensions")).shape(), Shape::filled(8, 1));
}

TEST_F(Npy, LoadsTheHeadersOfOtherWriters) {
  for (const char* header : {R"({"shape":(1,2),"fortran_order":False,"descr":"<u1"})",
                             "{'descr': 'u1', 'fortran_order': True, 'shape': (1L, 2L,), }\r\n"}) {
    EXPECT_TRUE(same(load(with_npy_header(header, "\3\4")), tensor({3, 4}, {1, 2}))) << header;
  }
  const Tensor flags = load(with_npy_header("{'descr': '|b1', 'fortran_order': False, 'shape': (2,)}", "\1\7"));
  EXPECT_EQ(sum(flags).item<int>(), 2);
}

TEST_F(Npy, RefusesWhatATensorCannotHold) {
  const std::pair<const char*, const char*> causes[] = {{"complex", "complex numbers ('<c16')"},
                                                        {"text", "strings"},
                                                        {"bytes", "strings"},
                                                        {"objects", "Python objects"},
                                                        {"structured", "structured array"},
                                                        {"dates", "dates"},
                                                        {"time spans", "time spans"},
                                                        {"long double", "long doubles"},
                                                        {"npz", ".npz"},
                                                        {"9 dimensions", "more than 8 dimensions"},
                                                        {"large uint64", "9223372036854775808"}};
  for (const auto& [name, cause] : causes) EXPECT_TRUE(refuses(numpy_file(name), cause)) << name;
}

TEST_F(Npy, RefusesDamage) {
  const std::string whole = numpy_file("<f4");
  for (size_t kept = 1; kept < whole.size(); ++kept) EXPECT_TRUE(refuses(whole.substr(0, kept), "cut short")) << kept;
  EXPECT_TRUE(refuses("", "it is empty"));
  EXPECT_TRUE(refuses(whole + whole, "more than one array"));
  EXPECT_TRUE(refuses("1,2,3\n4,5,6\n", "not an .npy file"));
  EXPECT_TRUE(refuses(std::string(whole).replace(6, 1, "\4"), "version is 4.0"));
  EXPECT_TRUE(refuses(numpy_file("version 2").replace(8, 4, "\xFF\xFF\xFF\xFF"), "claims 4294967295 bytes"));
  EXPECT_TRUE(refuses(with_npy_shape("(1000000, 1000000)"), "takes 4000000000000 bytes"));
  for (const char* shape : {"(4294967296, 4294967296)", "(0, 4611686018427387904)", "(99999999999999999999,)"}) {
    EXPECT_TRUE(refuses(with_npy_shape(shape), "impossibly large")) << shape;
  }
  for (const char* shape : {"(-1,)", "(1.5,)", "(,)", "(1 2)", "3", "(0,), 'extra': 1", "(0,)} x", "(0,), 'open"}) {
    EXPECT_TRUE(refuses(with_npy_shape(shape), "header is damaged")) << shape;
  }
  EXPECT_TRUE(refuses(with_npy_header("{'descr': '<f4', 'shape': ()}"), "needs"));
  EXPECT_TRUE(refuses(with_npy_header("{'fortran_order': 0}"), "True or False"));
  EXPECT_TRUE(refuses(with_npy_header("{'descr': '\x1B[2J\n\x9B'}"), "dtype '?[2J?\?' is unknown"));
  EXPECT_TRUE(throws([&] { load_npy(folder.path()); }, {folder.path().string(), "not a regular file"}));
  EXPECT_TRUE(throws([&] { load_npy(folder / "missing"); }, {"missing", "No such file"}));
}

TEST_F(Npy, AFailedSaveKeepsTheOldFile) {
  save_npy(path, counting_block());
  EXPECT_TRUE(throws([&] { save_npy(path, {}); }, {path.string(), "undefined"}));
  const AtomicFile other_writer(path);
  EXPECT_TRUE(throws([&] { save_npy(path, ones({1})); }, {path.string(), "another writer"}));
  EXPECT_TRUE(same_bits(load_npy(path), counting_block()));
}

FG_DEVICE_SUITE(NpyOnDevice);

TEST_P(NpyOnDevice, SavesTheBytesThatNumPyDoes) {
  const ScratchFolder folder;
  const auto saved = [&](const Tensor& x) {
    save_npy(folder / "a", x);
    return read_file(folder / "a");
  };
  for (const auto& [code, x] : shared_extremes()) EXPECT_EQ(saved(to(x, device())), numpy_file('<' + code)) << code;
  const Tensor block = to(counting_block(), device());
  EXPECT_EQ(saved(transpose(contiguous(transpose(block)))), numpy_file("version 1"));
  EXPECT_EQ(saved(to(block, bfloat16)), numpy_file("version 1"));
  EXPECT_EQ(saved(select(full({3}, 2.5, on(float64, true)), 0, 2)), numpy_file("scalar"));
  EXPECT_EQ(saved(zeros({0, 3}, on())), numpy_file("no rows"));
}

}  // namespace
}  // namespace flashgrad::test
