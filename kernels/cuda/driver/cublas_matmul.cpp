// cuBLASLt's matrices are column-major, so it reads each of ours as its transpose. So out = a b is asked for as out^T =
// b^T a^T: b is the left operand, and the bias runs down the result's columns.
#include "cublas_matmul.h"

#include "../../backend/matmul_fallbacks.h"
#include "../../check.h"
#include "context.h"

namespace flashgrad::detail::cuda::driver {
namespace {

struct CublasLt {
  Library library = open_cublas_lt();
  FG_IMPORT(cublasLtCreate);
  FG_IMPORT(cublasLtGetStatusString);
  FG_IMPORT(cublasLtGetVersion);
  FG_IMPORT(cublasLtMatmul);
  FG_IMPORT(cublasLtMatmulAlgoGetHeuristic);
  FG_IMPORT(cublasLtMatmulDescCreate);
  FG_IMPORT(cublasLtMatmulDescDestroy);
  FG_IMPORT(cublasLtMatmulDescSetAttribute);
  FG_IMPORT(cublasLtMatmulPreferenceCreate);
  FG_IMPORT(cublasLtMatmulPreferenceDestroy);
  FG_IMPORT(cublasLtMatmulPreferenceSetAttribute);
  FG_IMPORT(cublasLtMatrixLayoutCreate);
  FG_IMPORT(cublasLtMatrixLayoutDestroy);
  FG_IMPORT(cublasLtMatrixLayoutSetAttribute);

  cublasLtHandle_t handle = nullptr;
  // Matmuls run one after another, so they share one workspace. Hopper's kernels want the most.
  uint64_t workspace_bytes = uint64_t{properties().gpu_capability >= 90 ? 32U : 8U} << 20;
  void* workspace = allocate(workspace_bytes);

  CublasLt() {
    if (workspace == nullptr) throw OutOfMemory("cuda: out of memory: cannot allocate cuBLASLt's workspace");
    ok(cublasLtCreate(&handle));
  }

  void ok(cublasStatus_t status) const {
    if (status != CUBLAS_STATUS_SUCCESS) fail("matmul: cuBLASLt: {}", cublasLtGetStatusString(status));
  }

  // cuBLASLt checks each value's size, so callers spell out its type.
  template <class T>
  void set(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t name, T value) const {
    ok(cublasLtMatmulDescSetAttribute(operation, name, &value, sizeof value));
  }
  template <class T>
  void set(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t name, T value) const {
    ok(cublasLtMatrixLayoutSetAttribute(layout, name, &value, sizeof value));
  }
  template <class T>
  void set(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t name, T value) const {
    ok(cublasLtMatmulPreferenceSetAttribute(preference, name, &value, sizeof value));
  }
};

const CublasLt& cublas() {
  static const CublasLt instance;
  return instance;
}

cudaDataType_t data_type(DType dtype) {
  if (is_half(dtype)) return dtype == bfloat16 ? CUDA_R_16BF : CUDA_R_16F;
  return dtype == float32 ? CUDA_R_32F : CUDA_R_64F;
}

bool is_row_major(const View& matrix) { return matrix.strides[2] == 1 && matrix.strides[1] >= matrix.shape[2]; }

// The alignment that every matrix of the batch has, up to the most that cuBLASLt cares about.
uint32_t alignment(const View& view) {
  uintptr_t bits = reinterpret_cast<uintptr_t>(view.data) | 256U;
  if (view.shape.size() == 3 && view.shape[0] > 1) bits |= view.strides[0] * element_size(view.dtype);
  return static_cast<uint32_t>(bits & (~bits + 1));
}

std::shared_ptr<cublasLtMatrixLayoutOpaque_t> layout_of(const View& matrix) {
  const int along = is_row_major(matrix) ? 2 : 1;
  const int across = 3 - along;
  cublasLtMatrixLayout_t created = nullptr;
  cublas().ok(cublas().cublasLtMatrixLayoutCreate(&created, data_type(matrix.dtype), matrix.shape[along],
                                                  matrix.shape[across], matrix.strides[across]));
  std::shared_ptr<cublasLtMatrixLayoutOpaque_t> layout(created, cublas().cublasLtMatrixLayoutDestroy);
  if (matrix.shape[0] > 1) {
    cublas().set<int32_t>(created, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(matrix.shape[0]));
    cublas().set<int64_t>(created, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.strides[0]);
  }
  return layout;
}

}  // namespace

CublasMatmul::CublasMatmul(const MatmulArgs& args, Fusion fusion)
    : fusion_(fusion),
      left_(layout_of(args.b)),
      right_(layout_of(args.a)),
      result_(layout_of(reshaped(args.out, args.out.shape))) {
  const CublasLt& lt = cublas();
  cublasLtMatmulDesc_t operation = nullptr;
  lt.ok(lt.cublasLtMatmulDescCreate(&operation, args.a.dtype == float64 ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F,
                                    data_type(wide(args.a.dtype))));
  operation_.reset(operation, lt.cublasLtMatmulDescDestroy);
  lt.set<int32_t>(operation, CUBLASLT_MATMUL_DESC_TRANSA, is_row_major(args.b) ? CUBLAS_OP_N : CUBLAS_OP_T);
  lt.set<int32_t>(operation, CUBLASLT_MATMUL_DESC_TRANSB, is_row_major(args.a) ? CUBLAS_OP_N : CUBLAS_OP_T);
  if (fusion == Fusion::bias) lt.set<uint32_t>(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
  if (fusion == Fusion::all) {
    lt.set<uint32_t>(operation, CUBLASLT_MATMUL_DESC_EPILOGUE,
                     args.bias ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_AUX);
    lt.set<int64_t>(operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, args.out.shape[2]);
  }
}

// With GELU fused, the result proper is `activated`, and `out` is the epilogue's auxiliary output.
void CublasMatmul::point_at(const MatmulArgs& args) const {
  if (fusion_ != Fusion::none && args.bias) {
    cublas().set<void*>(operation_.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER, args.bias.data);
  }
  if (fusion_ == Fusion::all) {
    cublas().set<void*>(operation_.get(), CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, args.out.data);
  }
}

std::vector<cublasLtMatmulAlgo_t> CublasMatmul::algorithms(const MatmulArgs& args, int most) const {
  const CublasLt& lt = cublas();
  cublasLtMatmulPreference_t preference = nullptr;
  lt.ok(lt.cublasLtMatmulPreferenceCreate(&preference));
  const std::shared_ptr<void> owner(preference, lt.cublasLtMatmulPreferenceDestroy);
  lt.set<uint64_t>(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, lt.workspace_bytes);
  lt.set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(args.b));
  lt.set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(args.a));
  lt.set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                   alignment(args.addend ? args.addend : args.out));
  lt.set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(args.out));
  if (is_half(args.out.dtype)) {
    // Split-K must not add up its partial results in 16 bits.
    lt.set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  }

  point_at(args);
  std::vector<cublasLtMatmulHeuristicResult_t> results(most);
  int count = 0;
  const cublasStatus_t status =
      lt.cublasLtMatmulAlgoGetHeuristic(lt.handle, operation_.get(), left_.get(), right_.get(), result_.get(),
                                        result_.get(), preference, most, results.data(), &count);
  if (fusion_ == Fusion::none && status != CUBLAS_STATUS_NOT_SUPPORTED) lt.ok(status);
  std::vector<cublasLtMatmulAlgo_t> found;
  for (int i = 0; status == CUBLAS_STATUS_SUCCESS && i < count; ++i) {
    if (results[i].state == CUBLAS_STATUS_SUCCESS) found.push_back(results[i].algo);
  }
  return found;
}

void CublasMatmul::run(const MatmulArgs& args, const cublasLtMatmulAlgo_t& algorithm) const {
  const CublasLt& lt = cublas();
  point_at(args);
  const double beta = fusion_ == Fusion::none ? fold_bias(backend(), args).beta : args.beta;
  const double wide_factors[] = {args.alpha, beta};
  const float factors[] = {static_cast<float>(args.alpha), static_cast<float>(beta)};
  const auto factor = [&](int i) -> const void* {
    return args.a.dtype == float64 ? static_cast<const void*>(wide_factors + i) : factors + i;
  };
  void* result = fusion_ == Fusion::all ? args.activated.data : args.out.data;
  lt.ok(lt.cublasLtMatmul(lt.handle, operation_.get(), factor(0), args.b.data, left_.get(), args.a.data, right_.get(),
                          factor(1), args.addend ? args.addend.data : result, result_.get(), result, result_.get(),
                          &algorithm, lt.workspace, lt.workspace_bytes, stream()));
  if (fusion_ != Fusion::all) activate(backend(), args);
}

Library open_cublas_lt() { return {message("libcublasLt.so.{}", CUBLAS_VER_MAJOR), "a matmul"}; }

size_t library_version() { return cublas().cublasLtGetVersion(); }

std::vector<Fusion> fusions(const MatmulArgs& args) {
  const bool fusable = args.out.shape[0] == 1 && args.a.dtype != float64 && args.out.shape[2] % 8 == 0 &&
                       std::min({alignment(args.out), alignment(args.bias), alignment(args.activated)}) == 256;
  std::vector<Fusion> found;
  // cuBLASLt's GELU is the tanh form too, but it promises no accuracy, so it is trusted with bfloat16 only.
  if (fusable && args.activated && args.activation == Formula::gelu && args.out.dtype == bfloat16 && args.beta == 0) {
    found.push_back(Fusion::all);
  }
  if (fusable && args.bias) found.push_back(Fusion::bias);
  found.push_back(Fusion::none);
  return found;
}

std::vector<int64_t> matmul_key(const MatmulArgs& args) {
  std::vector<int64_t> key = {args.beta != 0, static_cast<int>(args.activation)};
  for (const View* view : {&args.out, &args.a, &args.b, &args.bias, &args.activated, &args.addend}) {
    key.insert(key.end(), {view->shape.size(), static_cast<int>(view->dtype), alignment(*view)});
    key.insert(key.end(), view->shape.begin(), view->shape.end());
    key.insert(key.end(), view->strides.begin(), view->strides.end());
  }
  return key;
}

}  // namespace flashgrad::detail::cuda::driver
