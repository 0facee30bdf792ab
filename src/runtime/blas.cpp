#include "runtime/blas.h"

#include <cublasLt.h>

#include <atomic>
#include <bit>
#include <compare>
#include <memory>

#include "base/dtype.h"
#include "base/error.h"
#include "base/memo.h"
#include "base/out_of_memory.h"
#include "base/shared_library.h"
#include "runtime/driver.h"

namespace keel::runtime {
namespace {

// torch has loaded the one that suits its driver, and a second copy would cost half a gigabyte.
SharedLibrary open_library() {
  const SharedLibrary::Names names{"libcublasLt.so.13", "libcublasLt.so.12"};
  if (const auto library = SharedLibrary::any_already_open(names)) return *library;
  return SharedLibrary::open_or_fail(names, "this GPU call needs cuBLASLt, which was not found");
}

struct Blas {
  SharedLibrary library = open_library();

  KEEL_BIND(status_string, cublasLtGetStatusString);
  KEEL_BIND(create_handle, cublasLtCreate);
  KEEL_BIND(create_layout, cublasLtMatrixLayoutCreate);
  KEEL_BIND(destroy_layout, cublasLtMatrixLayoutDestroy);
  KEEL_BIND(create_operation, cublasLtMatmulDescCreate);
  KEEL_BIND(destroy_operation, cublasLtMatmulDescDestroy);
  KEEL_BIND(set_operation, cublasLtMatmulDescSetAttribute);
  KEEL_BIND(create_preference, cublasLtMatmulPreferenceCreate);
  KEEL_BIND(destroy_preference, cublasLtMatmulPreferenceDestroy);
  KEEL_BIND(set_preference, cublasLtMatmulPreferenceSetAttribute);
  KEEL_BIND(choose_algorithm, cublasLtMatmulAlgoGetHeuristic);
  KEEL_BIND(matmul, cublasLtMatmul);
};

const Blas& blas() {
  static const Blas api;
  return api;
}

void check(cublasStatus_t status, const char* action) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  if (status == CUBLAS_STATUS_ALLOC_FAILED) fail_for_memory("cuBLASLt could not {}", action);
  fail("torchkeel: cuBLASLt could not {}: {}", action, blas().status_string(status));
}

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

template <class Handle, class... Parameters>
Owned<Handle> make(cublasStatus_t (*create)(Handle*, Parameters...),
                   cublasStatus_t (*destroy)(Handle), auto... arguments) {
  Handle handle = nullptr;
  check(create(&handle, arguments...), "describe a product");
  return {handle, destroy};
}

cublasLtHandle_t handle_of(int device) {
  static Memo<int, cublasLtHandle_t> handles;
  return handles.get(device, [device] {
    const ContextScope context(device);  // It must outlive a green context.
    cublasLtHandle_t handle = nullptr;
    check(blas().create_handle(&handle), "start");
    return handle;
  });
}

cudaDataType type_of(DType dtype) {
  if (dtype == DType::kFloat64) return CUDA_R_64F;
  if (dtype == DType::kFloat32) return CUDA_R_32F;
  return dtype == DType::kFloat16 ? CUDA_R_16F : CUDA_R_16BF;
}

struct MatrixShape {
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  bool transposed;
  uint32_t alignment;

  auto operator<=>(const MatrixShape&) const = default;
};

// All that the choice of a kernel depends on.
struct ProductShape {
  int device;
  DType dtype;
  bool tf32;
  MatrixShape left;
  MatrixShape right;
  MatrixShape result;

  auto operator<=>(const ProductShape&) const = default;
};

ProductShape shape_of(const DenseProduct& product, int device) {
  const auto shape = [&](const DenseOperand& matrix, int64_t rows, int64_t columns) {
    if (matrix.transposed) std::swap(rows, columns);
    const uint64_t row_bytes = matrix.row_stride * size_of(product.dtype);
    const int zeros = std::countr_zero(std::bit_cast<uintptr_t>(matrix.data) | row_bytes | 256);
    return MatrixShape{rows, columns, matrix.row_stride, matrix.transposed, 1U << zeros};
  };
  return {device,
          product.dtype,
          product.tf32,
          shape(product.left, product.rows, product.terms),
          shape(product.right, product.terms, product.columns),
          shape({product.result, product.result_stride}, product.rows, product.columns)};
}

// cuBLASLt is column-major, so it sees the transpose of every matrix, and the factors swapped.
Owned<cublasLtMatrixLayout_t> layout_of(const MatrixShape& matrix, DType dtype) {
  return make(blas().create_layout, blas().destroy_layout, type_of(dtype),
              static_cast<uint64_t>(matrix.columns), static_cast<uint64_t>(matrix.rows),
              matrix.row_stride);
}

Owned<cublasLtMatmulDesc_t> operation_of(const ProductShape& shape) {
  const bool is_double = shape.dtype == DType::kFloat64;
  const auto single = shape.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
  auto operation =
      make(blas().create_operation, blas().destroy_operation,
           is_double ? CUBLAS_COMPUTE_64F : single, is_double ? CUDA_R_64F : CUDA_R_32F);
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, const MatrixShape& matrix) {
    const cublasOperation_t value = matrix.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    check(blas().set_operation(operation.get(), attribute, &value, sizeof(value)), "transpose");
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, shape.right);
  set(CUBLASLT_MATMUL_DESC_TRANSB, shape.left);
  return operation;
}

Owned<cublasLtMatmulPreference_t> preference_of(const ProductShape& shape) {
  auto preference = make(blas().create_preference, blas().destroy_preference);
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check(blas().set_preference(preference.get(), attribute, &value, sizeof(value)),
          "note a preference");
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kProductWorkspaceBytes});
  // The other schemes round partial sums to the result's type.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, shape.right.alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, shape.left.alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, shape.result.alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, shape.result.alignment);
  return preference;
}

class PreparedProduct {
 public:
  explicit PreparedProduct(const ProductShape& shape)
      : handle_(handle_of(shape.device)),
        operation_(operation_of(shape)),
        left_(layout_of(shape.left, shape.dtype)),
        right_(layout_of(shape.right, shape.dtype)),
        result_(layout_of(shape.result, shape.dtype)) {
    int found = 0;
    check(
        blas().choose_algorithm(handle_, operation_.get(), right_.get(), left_.get(), result_.get(),
                                result_.get(), preference_of(shape).get(), 1, &choice_, &found),
        "choose a kernel");
    if (found == 0) {
      fail("torchkeel: cuBLASLt has no kernel for a {} product of {} x {}", name_of(shape.dtype),
           shape.result.rows, shape.result.columns);
    }
  }

  void run(const DenseProduct& product, void* workspace, const Stream& stream) const {
    static constexpr float kFloatOne = 1;
    static constexpr double kDoubleOne = 1;
    const void* one =
        product.dtype == DType::kFloat64 ? static_cast<const void*>(&kDoubleOne) : &kFloatOne;
    const double zero = 0;  // Its bits are a float's zero too.
    check(blas().matmul(handle_, operation_.get(), one, product.right.data, right_.get(),
                        product.left.data, left_.get(), &zero, product.result, result_.get(),
                        product.result, result_.get(), &choice_.algo, workspace,
                        kProductWorkspaceBytes, static_cast<cudaStream_t>(stream.handle)),
          "multiply");
  }

 private:
  cublasLtHandle_t handle_;
  Owned<cublasLtMatmulDesc_t> operation_;
  Owned<cublasLtMatrixLayout_t> left_;
  Owned<cublasLtMatrixLayout_t> right_;
  Owned<cublasLtMatrixLayout_t> result_;
  cublasLtMatmulHeuristicResult_t choice_{};
};

// Choosing takes longer than a small product. Shapes may never repeat, so now and then all are
// forgotten. The store is never destroyed: at exit the library may be gone already.
std::shared_ptr<const PreparedProduct> prepare(const ProductShape& shape) {
  constexpr unsigned kMostShapes = 4096;
  static auto& prepared = *new Memo<ProductShape, std::shared_ptr<const PreparedProduct>>;
  static std::atomic<unsigned> made = 0;
  return prepared.get(shape, [&] {
    if (++made % kMostShapes == 0) prepared.forget_if([](const ProductShape&) { return true; });
    return std::make_shared<const PreparedProduct>(shape);
  });
}

}  // namespace

void multiply(const DenseProduct& product, void* workspace, const Stream& stream) {
  const RelaxedCaptureScope relaxed;  // The library loads its kernels as it needs them.
  const ContextScope context(stream);
  prepare(shape_of(product, stream.device))->run(product, workspace, stream);
}

}  // namespace keel::runtime
