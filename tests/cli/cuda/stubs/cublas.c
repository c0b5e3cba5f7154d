// cuBLAS of version MAJOR.MINOR. It multiplies matrices of f32 by the definition in the manual, and refuses others.

#include "common.h"

#ifdef NVIDIA_HEADERS
#include <cublas_v2.h>
#else
typedef int cublasStatus_t, libraryPropertyType, cublasMath_t, cublasOperation_t, cudaDataType, cublasComputeType_t,
    cublasGemmAlgo_t;
typedef void *cublasHandle_t, *cudaStream_t;
enum {
    MAJOR_VERSION = 0,
    MINOR_VERSION = 1,
    CUBLAS_STATUS_NOT_SUPPORTED = 15,
    CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION = 16,
    CUBLAS_OP_T = 1,
    CUDA_R_32F = 0,
    CUDA_R_16F = 2,
    CUDA_R_16BF = 14,
    CUBLAS_COMPUTE_32F = 68,
    CUBLAS_GEMM_DEFAULT = -1,
};
#endif

typedef struct {
    cudaStream_t stream;
    cublasMath_t mode;
} State;

cublasStatus_t cublasGetProperty(libraryPropertyType property, int* value) {
    REQUIRE(property == MAJOR_VERSION || property == MINOR_VERSION);
    return *value = property == MAJOR_VERSION ? MAJOR : MINOR, 0;
}

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) { return *handle = calloc(sizeof(State), 1), 0; }
cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) { return free(handle), 0; }
cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
    return ((State*)handle)->stream = stream, 0;
}
cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) { return ((State*)handle)->mode = mode, 0; }

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k,
                            const void* alpha, const void* at_a, cudaDataType a_type, int lda, const void* at_b,
                            cudaDataType b_type, int ldb, const void* beta, void* at_c, cudaDataType c_type, int ldc,
                            cublasComputeType_t compute_type, cublasGemmAlgo_t algorithm) {
    stub_require_stream(((State*)handle)->stream);
    REQUIRE(((State*)handle)->mode == CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
    REQUIRE(compute_type == CUBLAS_COMPUTE_32F && algorithm == CUBLAS_GEMM_DEFAULT && a_type == b_type);
    if (a_type != CUDA_R_32F) {
        note("gemm", a_type == CUDA_R_16F ? "f16" : a_type == CUDA_R_16BF ? "bf16" : "unknown");
        return CUBLAS_STATUS_NOT_SUPPORTED;
    }
    REQUIRE(c_type == CUDA_R_32F);
    const float *a = stub_pointer((uintptr_t)at_a), *b = stub_pointer((uintptr_t)at_b);
    float *c = stub_pointer((uintptr_t)at_c), kept = *(const float*)beta;
    for (int col = 0; col < n; col++) {
        for (int row = 0; row < m; row++) {
            double sum = 0;
            for (int i = 0; i < k; i++) {
                sum += (double)a[op_a == CUBLAS_OP_T ? i + row * lda : row + i * lda] *
                       b[op_b == CUBLAS_OP_T ? col + i * ldb : i + col * ldb];
            }
            float* out = c + row + col * ldc;
            *out = *(const float*)alpha * sum + (kept == 0 ? 0 : kept * *out);
        }
    }
    return 0;
}
