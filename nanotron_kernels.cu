/* nanotron_kernels.cu: the CUDA back end of nanotron.h. It implements the table of operations that the header's
 * [backend] section specifies, and knows nothing of models or training.
 *
 *     nvcc -std=c++17 -O3 -arch=native -c nanotron_kernels.cu       (on Hopper: -gencode=arch=compute_90a,code=sm_90a)
 *     cc -DNANOTRON_CUDA train.c nanotron_kernels.o -L/usr/local/cuda/lib64 -Wl,-rpath,/usr/local/cuda/lib64 \
 *         -lcudart_static -ldl -lrt -lpthread -lstdc++ -lm
 *
 * It is C++17 for CUDA 12 or 13 and GPUs from sm_70 on. cuBLASLt, cuDNN and NCCL are opened at run time, so the program
 * also starts where they are missing. No kernel of ours sums with atomics, so by default a run repeats bit for bit.
 * Between GPUs that also takes NCCL_ALGO=Ring and NCCL_NVLS_ENABLE=0, as an NVLink switch may sum in any order.
 *
 * Contents
 *   Infrastructure
 *     [cuda-ptx]                 the launch syntax and the inline PTX: all that a host compiler cannot read
 *     [cuda-context]             the back end's state, error handling, and loading libraries
 *     [cuda-launch]              launching kernels, and waiting for the GPU
 *     [cuda-primitives]          vectorised loads and stores; warp and block reductions
 *   A Llama's training step
 *     [cuda-layers]              copy (start here), embedding, bias, RMSNorm, RoPE and SwiGLU
 *     [cuda-cross-entropy]       cross-entropy, fused with its gradient
 *     [cuda-optimizer]           the gradient norm, AdamW and SGD
 *     [cuda-gemm]                cuBLASLt with cached and autotuned plans, and a fallback GEMM
 *     [cuda-attention]           our two FlashAttention implementations: SIMT, and on tensor cores
 *     [cudnn]                    attention as graphs for cuDNN's fused kernels
 *     [cuda-attention-dispatch]  the choice among those three, and the check of cuDNN at start-up
 *   Model extensions
 *     [cuda-ring-attention]      merging attentions over different keys
 *     [cuda-fp8]                 the cast to FP8, alone or fused with RMSNorm or SwiGLU
 *     [cuda-moe]                 routing, dispatch and combine, and the grouped GEMM
 *     [cuda-mamba]               the causal convolution and the selective scan
 *   Runtime
 *     [cuda-graphs]              capturing and replaying repeated sequences of operations
 *     [nccl]                     collectives
 *     [cuda-memory]              allocation, and copies to and from the host
 *     [cuda-backend]             timers, opening and closing a GPU, and the function table
 *
 * For a reader who is new to CUDA: a "kernel" is a function that runs on the GPU as a "grid" of "blocks", each of up to
 * 1,024 threads. Blocks run in any order on the card's "multiprocessors". A block's threads share a small, fast "shared
 * memory", and meet at __syncthreads. They run in "warps" of 32 "lanes", which can read each other's registers with a
 * "shuffle". The host does not wait for a kernel: it appends it to a "stream", a queue that the GPU works through in
 * order. An "event" marks a point in a stream, for the host or another stream to wait for. sm_80 names the A100's
 * generation of cards, and sm_90 the H100's. */

#define NANOTRON_INTERNAL
#include "nanotron.h"

#include <cublasLt.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <chrono>
#include <dlfcn.h>
#include <initializer_list>
#include <limits.h>
#include <math.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <type_traits>
#include <utility>

/* ==== [cuda-ptx] =====================================================================================================
 * All that only nvcc can compile: the launch syntax, and one small wrapper for each instruction of inline PTX, which is
 * the GPU's assembly language. The CUDA emulator in tests/cuda/emulator/ defines NT_CUDA_HOST and its own version of
 * each name here, and so runs the rest of this file without a GPU. The instructions serve tensor-core attention and the
 * grouped GEMM, and can be skipped until then. */

#ifndef NT_CUDA_HOST

#define NT__LAUNCH(kernel, grid, block, shared_bytes, stream, ...) \
    kernel<<<grid, block, shared_bytes, stream>>>(__VA_ARGS__)

/* These instructions came with sm_80. Code for older cards holds a trap instead, which is never reached there. */
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define NT__SM80(...) __trap()
#else
#define NT__SM80(...) asm volatile(__VA_ARGS__)
#endif

/* The block's shared memory, of the size that its launch asked for. */
static __device__ __forceinline__ unsigned char *nt__shared_memory() {
    extern __shared__ __align__(128) unsigned char nt__shared_bytes[];
    return nt__shared_bytes;
}

/* The whole warp computes C[16, 8] += A[16, 16] B[16, 8] on a tensor core. With g = lane / 4 and t = lane % 4, and two
 * 16-bit values h = 0, 1 in each register:
 *   a[r] = A[g + 8 (r % 2)][2t + h + 8 (r / 2)]    b<r> = B[2t + h + 8r][g]    c[i] = C[g + 8 (i / 2)][2t + i % 2] */
template <typename T>
static __device__ __forceinline__ void nt__mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    if constexpr (std::is_same_v<T, __half>) {
        NT__SM80("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
    } else {
        NT__SM80("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
    }
}

/* The warp loads four 8 x 8 matrices of 16-bit values; lane 8j + i points at row i of matrix j. Then d[j] holds that
 * matrix's [g][2t + h], or from the second function its [2t + h][g]. */
static __device__ __forceinline__ void nt__ldmatrix(uint32_t (&d)[4], const void *shared_row) {
    NT__SM80("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
             : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
             : "r"((uint32_t)__cvta_generic_to_shared(shared_row))
             : "memory");
}

static __device__ __forceinline__ void nt__ldmatrix_trans(uint32_t (&d)[4], const void *shared_row) {
    NT__SM80("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
             : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
             : "r"((uint32_t)__cvta_generic_to_shared(shared_row))
             : "memory");
}

/* Starts to copy 16 bytes, or to write 16 zeros if they are not `valid`. A commit closes the thread's group of copies,
 * and a wait returns once at most N of its groups are still in flight. */
static __device__ __forceinline__ void nt__copy_async(void *shared, const void *global, bool valid) {
    NT__SM80("cp.async.cg.shared.global [%0], [%1], 16, %2;"
             :
             : "r"((uint32_t)__cvta_generic_to_shared(shared)), "l"(global), "r"(valid ? 16 : 0)
             : "memory");
}

static __device__ __forceinline__ void nt__copy_commit() { NT__SM80("cp.async.commit_group;" : : : "memory"); }

template <int N> static __device__ __forceinline__ void nt__copy_wait() {
    NT__SM80("cp.async.wait_group %0;" : : "n"(N) : "memory");
}

/* Hopper's tensor cores reach their peak only through wgmma, which is in code that is built for sm_90a and no other. */
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define NT__SM90A(...) asm volatile(__VA_ARGS__)
static __device__ __forceinline__ bool nt__has_wgmma() { return true; }
#else
#define NT__SM90A(...) __trap()
static __device__ __forceinline__ bool nt__has_wgmma() { return false; }
#endif

/* wgmma's descriptor of an operand in shared memory: its address, 8,192 bytes from one tile to the next, 1,024 from
 * eight rows to the next eight, and the swizzle of nt__flash_tile<64, 64>, whose tiles start at multiples of 1,024. */
[[maybe_unused]] static __device__ __forceinline__ uint64_t nt__wgmma_descriptor(const void *shared) {
    uint64_t address = (uint32_t)__cvta_generic_to_shared(shared) & 0x3FFFF;
    return address >> 4 | (uint64_t)(8192 >> 4) << 16 | (uint64_t)(1024 >> 4) << 32 | (uint64_t)1 << 62;
}

#define NT__SUMS_4(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
#define NT__SUMS_16(n) NT__SUMS_4(n), NT__SUMS_4((n) + 1), NT__SUMS_4((n) + 2), NT__SUMS_4((n) + 3)
#define NT__SUMS_64 NT__SUMS_16(0), NT__SUMS_16(4), NT__SUMS_16(8), NT__SUMS_16(12)
#define NT__WGMMA(type)                                                                           \
    NT__SM90A("wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type                        \
              "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "           \
              "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "  \
              "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "  \
              "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, " \
              "%64, %65, 1, 1, 1, %66, %67;"                                                      \
              : NT__SUMS_64                                                                       \
              : "l"(nt__wgmma_descriptor(a)), "l"(nt__wgmma_descriptor(b)), "n"(int(A_BY_K)), "n"(int(B_BY_K)))

/* The block's four warps start C[64, 128] += A[64, 16] B[16, 128]. Warp w has 16 rows from 16w on, and c[n] is laid
 * out like nt__mma's c for the columns from 8n on. A row of an operand's tile is a row of A or a column of B; or with
 * BY_K, it is one step of k. The sums must be left alone from nt__wgmma_begin until after nt__wgmma_wait. */
template <typename T, bool A_BY_K, bool B_BY_K>
static __device__ __forceinline__ void nt__wgmma(float (&c)[16][4], const void *a, const void *b) {
    if constexpr (std::is_same_v<T, __half>) NT__WGMMA("f16");
    else NT__WGMMA("bf16");
}

/* Between a thread's writes to shared memory and the barrier after which wgmma reads them. */
static __device__ __forceinline__ void nt__wgmma_publish() {
    NT__SM90A("fence.proxy.async.shared::cta;" : : : "memory");
}
static __device__ __forceinline__ void nt__wgmma_begin() { NT__SM90A("wgmma.fence.sync.aligned;" : : : "memory"); }
static __device__ __forceinline__ void nt__wgmma_commit() {
    NT__SM90A("wgmma.commit_group.sync.aligned;" : : : "memory");
}
static __device__ __forceinline__ void nt__wgmma_wait(float (&c)[16][4]) {
    NT__SM90A("wgmma.wait_group.sync.aligned 0;" : NT__SUMS_64 : : "memory");
}

/* 2^x in one instruction, to about 2 units in the last place. */
static __device__ __forceinline__ float nt__exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

#endif

/* ==== [cuda-context] =================================================================================================
 * The state of an open back end (struct nt__cuda, after the parts that later sections explain), and error handling.
 *
 * The back end allocates one workspace of device memory when it opens. Half is cuBLASLt's. The other half, the scratch,
 * carries partial results from one kernel of an operation to the next. */

constexpr size_t NT__BLAS_BYTES = (size_t)32 << 20;                       /* cuBLASLt's part of the workspace */
constexpr size_t NT__SCRATCH_BYTES = NT__CUDA_WORKSPACE - NT__BLAS_BYTES; /* ours: it lasts for one operation */

/* ---- For [cuda-gemm] ---- */

constexpr int NT__BLAS_PLANS = 256; /* the size of the cache of matmul plans */

/* All that the choice of a matmul kernel depends on. It has no padding, so that memcmp can compare two. */
struct nt__matmul_shape {
    size_t m, n, k, a_stride, b_stride, out_stride;
    uint32_t a_transposed, b_transposed, type, out_type;
    uint32_t a_alignment, b_alignment, addend_alignment, out_alignment;
};

struct nt__matmul_plan {
    nt__matmul_shape shape;
    cublasLtMatmulDesc_t product;
    cublasLtMatrixLayout_t a, b, out;
    cublasLtMatmulAlgo_t algorithm;
    bool found; /* else cuBLASLt has no kernel for this shape */
    bool tuned;
};

/* The functions that we use, without their prefix cublasLt. */
#define NT__BLAS_FUNCTIONS(X)       \
    X(Create)                       \
    X(Destroy)                      \
    X(GetStatusString)              \
    X(Matmul)                       \
    X(MatmulAlgoGetHeuristic)       \
    X(MatmulDescCreate)             \
    X(MatmulDescDestroy)            \
    X(MatmulDescSetAttribute)       \
    X(MatmulPreferenceCreate)       \
    X(MatmulPreferenceDestroy)      \
    X(MatmulPreferenceSetAttribute) \
    X(MatrixLayoutCreate)           \
    X(MatrixLayoutDestroy)

struct nt__blas {
    void *library;
#define NT__DECLARE(name) decltype(&cublasLt##name) name;
    NT__BLAS_FUNCTIONS(NT__DECLARE)
#undef NT__DECLARE
    cublasLtHandle_t handle;
    cublasLtMatmulPreference_t preference;
    nt__matmul_plan plans[NT__BLAS_PLANS]; /* a ring: a new plan replaces the oldest */
    nt__matmul_plan skips_autotune;        /* for a shape that will not recur, and must not evict the others */
    size_t plans_made;
    bool warned; /* that a large product has no kernel */
};

/* ---- For [nccl] ---- */

constexpr int NT__NCCL_EVENTS = 128; /* the collectives of one stream that have an event each */

/* The toolkit does not include nccl.h, so we declare the little that we use. It has not changed since NCCL 2.10.
 * Results, types and reductions are enums there, and nt__nccl_id has the layout of ncclUniqueId. */
#define NT__NCCL_FUNCTIONS(X)                                                                                     \
    X(const char *, GetErrorString, (int result))                                                                 \
    X(int, GetUniqueId, (nt__nccl_id *))                                                                          \
    X(int, CommInitRank, (void **comm, int size, nt__nccl_id id, int rank))                                       \
    X(int, CommDestroy, (void *comm))                                                                             \
    X(int, CommAbort, (void *comm))                                                                               \
    X(int, CommGetAsyncError, (void *comm, int *result))                                                          \
    X(int, GroupStart, (void))                                                                                    \
    X(int, GroupEnd, (void))                                                                                      \
    X(int, AllReduce, (const void *from, void *to, size_t count, int type, int how, void *comm, cudaStream_t))    \
    X(int, ReduceScatter, (const void *from, void *to, size_t part, int type, int how, void *comm, cudaStream_t)) \
    X(int, AllGather, (const void *from, void *to, size_t part, int type, void *comm, cudaStream_t))              \
    X(int, Send, (const void *from, size_t count, int type, int peer, void *comm, cudaStream_t))                  \
    X(int, Recv, (void *to, size_t count, int type, int peer, void *comm, cudaStream_t))
enum { NT__NCCL_SUCCESS = 0, NT__NCCL_IN_PROGRESS = 7 };
enum { NT__NCCL_SUM = 0 };
enum { NT__NCCL_F16 = 6, NT__NCCL_F32 = 7, NT__NCCL_F64 = 8, NT__NCCL_BF16 = 9 };

struct nt__nccl_comm {
    void *handle; /* NULL once it is aborted */
    int rank;
    struct nt__nccl_stream *on;
    nt__nccl_comm *next;
};

/* A stream for collectives. Its n-th, counted from 1, has the event id 2n, or 2n + 1 on the pipeline's stream. */
struct nt__nccl_stream {
    cudaStream_t stream;               /* NULL until a communicator needs it */
    cudaEvent_t done[NT__NCCL_EVENTS]; /* a ring: the n-th has the event n % NT__NCCL_EVENTS */
    uint64_t order[NT__NCCL_EVENTS];   /* likewise: its position among the collectives of both streams */
    uint64_t started, ended;           /* how many have been launched, and how many are known to be done */
};

struct nt__nccl {
    void *library;
#define NT__DECLARE(result, name, parameters) result(*name) parameters;
    NT__NCCL_FUNCTIONS(NT__DECLARE)
#undef NT__DECLARE
    nt__nccl_comm *comms;
    nt__nccl_stream streams[2]; /* NT__COLLECTIVE_STREAM and NT__PIPELINE_STREAM */
};

/* ---- For [cuda-graphs] ---- */

constexpr size_t NT__MAX_GRAPH_OPS = 256, NT__GRAPH_HASH_SLOTS = 1024;

/* An operation that has been recorded, to be run later. It has no padding, so that memcmp can compare two. */
struct nt__recorded_op {
    void (*run)(struct nt__cuda *, const nt__recorded_op *);
    uint64_t op[31];
};

struct nt__graphs {
    nt__backend direct;                          /* the operations without recording */
    bool recording;                              /* between graph_begin and graph_end */
    bool stopped;                                /* a capture has failed, and no more are tried */
    nt__recorded_op recorded[NT__MAX_GRAPH_OPS]; /* not yet run */
    size_t count;
    struct nt__graph_entry *slots[NT__GRAPH_HASH_SLOTS]; /* a hash table of the sequences seen before */
    size_t cached;                                       /* the number of operations in it */
};

/* ---- For [cuda-memory] ---- */

constexpr int NT__COPY_EVENTS = 8; /* the asynchronous copies that have an event each */
constexpr int NT__SEGMENTS = 4;    /* of pinned host memory, used in turn */
constexpr size_t NT__SEGMENT_BYTES = (size_t)4 << 20;

struct nt__staging_ring {
    char *memory;                   /* NT__SEGMENTS segments */
    cudaEvent_t idle[NT__SEGMENTS]; /* each follows the last transfer through its segment */
    int segment;
    size_t used;                          /* of that segment */
    cudaEvent_t arrived[NT__COPY_EVENTS]; /* of copy_async: event id t has event t % NT__COPY_EVENTS */
    uint64_t copies;
};

/* ---- The context ---- */

struct nt__cuda {
    nt__backend table; /* first, so that a pointer to it also points to this struct */
    int device, multiprocessors;
    int generation;      /* 9 for sm_90 */
    size_t shared_bytes; /* of each multiprocessor */
    bool has_flash;      /* both the card and the compiled code are sm_80 or later */
    cudaStream_t stream; /* the compute stream */
    cudaEvent_t fence;   /* recorded whenever the host or another stream must wait for a stream */
    cudaEvent_t timer_start, timer_stop;
    cudaEvent_t *marks; /* [mark_count], of a trace */
    size_t mark_count;
    char *workspace, *scratch;
    nt__staging_ring staging;
    nt__graphs graphs;
    nt__blas blas;
    nt__nccl nccl;
    struct nt__cudnn *cudnn; /* NULL until nt__cudnn_open */
    const char *operation;   /* the current one, for messages */
    bool failed;
    nt_error failure;
};

/* ---- Errors, and libraries that may be missing ----
 * Operations are only queued on the compute stream, so most cannot report anything when they return. Errors are sticky:
 * the first is kept, all later operations do nothing, and `synchronize` reports it. */

/* Fills in `err`, and returns false. */
__attribute__((format(printf, 3, 4))) static bool nt__cuda_report(nt_error *err, int status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(err->message, sizeof err->message, format, arguments);
    va_end(arguments);
    err->status = status;
    return false;
}

/* Keeps the first failure, under the name of the current operation, and returns false. */
__attribute__((format(printf, 2, 3))) static bool nt__cuda_fail(nt__cuda *cuda, const char *format, ...) {
    if (cuda->failed) return false;
    char cause[800];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    cuda->failed = true;
    return nt__cuda_report(&cuda->failure, 1, "GPU %d: %s: %s", cuda->device, cuda->operation, cause);
}

/* Whether all has gone well so far; if not, `err` gets the first failure. */
static bool nt__no_failure(const nt__cuda *cuda, nt_error *err) {
    if (cuda->failed) *err = cuda->failure;
    return !cuda->failed;
}

/* Whether a call to the CUDA runtime succeeded. If not, its failure is kept. */
static bool nt__cuda_ok(nt__cuda *cuda, cudaError_t status) {
    if (status == cudaSuccess) return true;
    bool from_kernel =
        status == cudaErrorIllegalAddress || status == cudaErrorMisalignedAddress || status == cudaErrorLaunchFailure;
    return nt__cuda_fail(cuda, "%s (CUDA error %d)%s", cudaGetErrorString(status), (int)status,
                         from_kernel ? "; an earlier operation may be the cause: CUDA_LAUNCH_BLOCKING=1 tells" : "");
}

/* Opens the first library of two that can be loaded. Its code stays mapped after dlclose, since it may have started
 * threads or registered exit handlers. */
static void *nt__open_library(const char *name, const char *other_name, const char *advice, nt_error *err) {
    const int flags = RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE;
    void *library = dlopen(name, flags);
    if (library) return library;
    const char *message = dlerror();
    char cause[512];
    snprintf(cause, sizeof cause, "%s", message ? message : "no cause given");
    library = dlopen(other_name, flags);
    if (!library) nt__cuda_report(err, 1, "could not load %s (%s); %s", name, cause, advice);
    return library;
}

template <typename F> static bool nt__find_function(F *&function, void *library, const char *name, nt_error *err) {
    function = (F *)dlsym(library, name);
    return function || nt__cuda_report(err, 1, "found a library without the function %s, wanted a newer version", name);
}

/* ==== [cuda-launch] ==================================================================================================
 * How an operation begins and launches its kernels, and how the host waits for them.
 *
 * Most kernels split their work into independent items, one to a thread, or into rows, one to a block. A grid has at
 * most NT__MAX_BLOCKS blocks, so kernels use grid-stride loops. */

static void nt__flush_recorded(nt__cuda *cuda); /* in [cuda-graphs] */

/* Every operation starts here, which first runs any that [cuda-graphs] has recorded. The current device belongs to the
 * thread, and another back end may have changed it. */
static nt__cuda *nt__begin_op(nt__backend *backend, const char *operation) {
    nt__cuda *cuda = (nt__cuda *)backend;
    if (cuda->graphs.count) nt__flush_recorded(cuda);
    cuda->operation = operation;
    nt__cuda_ok(cuda, cudaSetDevice(cuda->device));
    return cuda;
}

constexpr size_t NT__MAX_BLOCKS = 8192; /* several times what any card runs at once; kernels loop over the rest */
constexpr int NT__THREADS = 256;        /* a block, where a kernel has no reason for another number */

template <typename I> NT__HOST_DEVICE I nt__min(I a, I b) { return a < b ? a : b; }
template <typename I> NT__HOST_DEVICE I nt__ceil_div(I total, I part) { return (total + part - 1) / part; }
NT__HOST_DEVICE size_t nt__round_up(size_t count, size_t unit) { return nt__ceil_div(count, unit) * unit; }

enum nt__pass { NT__FORWARD, NT__BACKWARD };

struct nt__launch_dims {
    size_t blocks;
    int threads;         /* in each block */
    size_t shared_bytes; /* for each block */
};

/* A thread for each of `items`, within limits. The kernel goes through them with NT__EACH_ITEM. */
static nt__launch_dims nt__item_grid(size_t items) {
    return {nt__min(nt__ceil_div<size_t>(items, NT__THREADS), NT__MAX_BLOCKS), NT__THREADS, 0};
}

#define NT__EACH_ITEM(item, items) \
    for (size_t item = (size_t)blockIdx.x * blockDim.x + threadIdx.x; item < (items); item += gridDim.x * blockDim.x)

/* Queues a kernel on the compute stream. Does nothing for an empty grid, or after a failure. */
template <typename... Parameters, typename... Arguments>
static void nt__launch(nt__cuda *cuda, void (*kernel)(Parameters...), nt__launch_dims grid, Arguments... arguments) {
    if (cuda->failed || grid.blocks == 0) return;
    if (grid.blocks > INT_MAX) {
        nt__cuda_fail(cuda, "needs %zu blocks, wanted at most %d", grid.blocks, INT_MAX);
        return;
    }
    if (grid.shared_bytes > 48 << 10) { /* more than this has to be asked for */
        cudaFuncAttribute limit = cudaFuncAttributeMaxDynamicSharedMemorySize;
        if (!nt__cuda_ok(cuda, cudaFuncSetAttribute(kernel, limit, (int)grid.shared_bytes))) return;
    }
    cudaGetLastError(); /* forget what was already dealt with, such as a refused allocation */
    NT__LAUNCH(kernel, (unsigned)grid.blocks, (unsigned)grid.threads, grid.shared_bytes, cuda->stream, arguments...);
    nt__cuda_ok(cuda, cudaGetLastError());
}

/* ---- Waiting for the GPU ----
 * Without collectives, that is one call. With them the stream may be stuck behind a rank that has died, so the host
 * polls, asks NCCL for errors meanwhile, and tells the table's `on_wait` which collective it is waiting for. */

static bool nt__nccl_ok(nt__cuda *cuda, int result) {
    if (result == NT__NCCL_SUCCESS) return true;
    return nt__cuda_fail(cuda, "NCCL: %s (error %d); NCCL_DEBUG=WARN shows more", cuda->nccl.GetErrorString(result),
                         result);
}

static void nt__notify_wait(const nt__cuda *cuda, bool waits, uint64_t event_id) {
    if (cuda->table.on_wait) cuda->table.on_wait(cuda->table.watcher, waits, event_id);
}

/* The event id of the oldest unfinished collective, among those that still have their own events; or 0. The host runs
 * ahead, so those that it launched later, on either stream, may only be waiting for that one. */
static uint64_t nt__oldest_collective(nt__nccl *nccl) {
    uint64_t event_id = 0, first_order = UINT64_MAX;
    for (nt__nccl_stream &on : nccl->streams) {
        if (on.started - on.ended > NT__NCCL_EVENTS) on.ended = on.started - NT__NCCL_EVENTS;
        while (on.ended < on.started && cudaEventQuery(on.done[(on.ended + 1) % NT__NCCL_EVENTS]) == cudaSuccess)
            on.ended++;
        uint64_t position = on.order[(on.ended + 1) % NT__NCCL_EVENTS];
        if (on.ended == on.started || position > first_order) continue;
        first_order = position;
        event_id = 2 * (on.ended + 1) + (uint64_t)(&on - nccl->streams);
    }
    return event_id;
}

/* A collective whose peer has died never ends, and NCCL reports that only when it is polled. */
static void nt__nccl_poll_errors(nt__cuda *cuda) {
    for (nt__nccl_comm *comm = cuda->nccl.comms; comm && !cuda->failed; comm = comm->next) {
        int result = NT__NCCL_SUCCESS;
        if (!nt__nccl_ok(cuda, cuda->nccl.CommGetAsyncError(comm->handle, &result))) return;
        if (result != NT__NCCL_IN_PROGRESS) nt__nccl_ok(cuda, result);
    }
}

static bool nt__poll_event(nt__cuda *cuda, cudaEvent_t event) {
    uint64_t reported = 0;
    for (auto last_check = std::chrono::steady_clock::now(); !cuda->failed;) {
        cudaError_t status = cudaEventQuery(event);
        if (status != cudaErrorNotReady) nt__cuda_ok(cuda, status);
        nt__nccl_poll_errors(cuda); /* also when the event is done: a collective that failed may have ended early */
        if (status == cudaSuccess && !cuda->failed) return true;
        sched_yield();
        if (std::chrono::steady_clock::now() - last_check < std::chrono::milliseconds(250)) continue;
        uint64_t oldest = nt__oldest_collective(&cuda->nccl);
        if (oldest != reported) nt__notify_wait(cuda, true, oldest);
        reported = oldest;
        last_check = std::chrono::steady_clock::now();
    }
    return false;
}

/* Waits for an event. After any failure nothing is waited for. */
static bool nt__sync_event(nt__cuda *cuda, cudaEvent_t event) {
    if (cuda->failed) return false;
    nt__notify_wait(cuda, true, 0);
    bool ok = cuda->nccl.comms ? nt__poll_event(cuda, event) : nt__cuda_ok(cuda, cudaEventSynchronize(event));
    nt__notify_wait(cuda, false, 0);
    return ok;
}

/* Waits for all that is in a stream now. */
static bool nt__sync_stream(nt__cuda *cuda, cudaStream_t stream) {
    if (!cuda->failed) nt__cuda_ok(cuda, cudaEventRecord(cuda->fence, stream));
    return nt__sync_event(cuda, cuda->fence);
}

static bool nt__sync_all_streams(nt__cuda *cuda) {
    nt__sync_stream(cuda, cuda->stream);
    for (nt__nccl_stream &on : cuda->nccl.streams)
        if (on.stream) nt__sync_stream(cuda, on.stream);
    return !cuda->failed;
}

static bool nt__cuda_synchronize(nt__backend *backend, nt_error *err) {
    nt__cuda *cuda = nt__begin_op(backend, "finish");
    nt__sync_all_streams(cuda);
    return nt__no_failure(cuda, err);
}

/* ==== [cuda-primitives] ==============================================================================================
 * What kernels are built from: loads and stores, which convert between the stored type and fp32, and reductions.
 *
 * Most kernels are memory-bound, and memory is fastest when each thread moves 16 bytes at once. So a thread works on a
 * "pack" of N consecutive values, and kernels are templates over N and the stored type T. A "wide" pack is 16 bytes and
 * needs that alignment. Where addresses or sizes do not allow that, the same kernel runs with N = 1. */

#define NT__INLINE static __device__ __forceinline__

using nt__bf16 = __nv_bfloat16;
using nt__f16 = __half;

static size_t nt__pack_length(nt__dtype type, bool wide) { return wide ? 16 / nt__sizeof(type) : 1; }

/* A thread for each pack of `values` values. */
static nt__launch_dims nt__pack_grid(size_t values, nt__dtype type, bool wide) {
    return nt__item_grid(values / nt__pack_length(type, wide));
}

/* Whether all these addresses allow wide packs, and whether all these counts are whole wide packs. */
template <typename... P> static bool nt__aligned(P... pointers) { return (... | (uintptr_t)pointers) % 16 == 0; }
template <typename... S> static bool nt__whole_packs(nt__dtype type, S... counts) {
    return (... | counts) % nt__pack_length(type, true) == 0;
}

template <typename V> static V nt__by_type(nt__dtype type, V f32, V bf16, V f16) {
    return type == NT__F32 ? f32 : type == NT__BF16 ? bf16 : f16;
}

/* The instance of kernel<T> for a type. */
#define NT__TYPED(kernel, type) nt__by_type(type, &kernel<float>, &kernel<nt__bf16>, &kernel<nt__f16>)

/* The instance of kernel<T, N> for a type, with wide or single packs. */
#define NT__VARIANT(kernel, type, wide)                                                       \
    ((wide) ? nt__by_type(type, &kernel<float, 4>, &kernel<nt__bf16, 8>, &kernel<nt__f16, 8>) \
            : nt__by_type(type, &kernel<float, 1>, &kernel<nt__bf16, 1>, &kernel<nt__f16, 1>))

NT__INLINE float nt__widen(float value) { return value; }
NT__INLINE float nt__widen(nt__bf16 value) { return __bfloat162float(value); }
NT__INLINE float nt__widen(nt__f16 value) { return __half2float(value); }
NT__INLINE float nt__widen(__nv_fp8_e4m3 value) { return (float)value; }
NT__INLINE float nt__widen(__nv_fp8_e5m2 value) { return (float)value; }

template <typename T> NT__INLINE T nt__narrow(float value) {
    if constexpr (std::is_same_v<T, nt__bf16>) return __float2bfloat16_rn(value);
    else if constexpr (std::is_same_v<T, nt__f16>) return __float2half_rn(value);
    else return value;
}

/* Two 16-bit values in one register, the first in its low half. */
template <typename T> NT__INLINE uint32_t nt__pack2(float first, float second) {
    uint32_t bits;
    if constexpr (std::is_same_v<T, nt__bf16>) {
        __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
        memcpy(&bits, &pair, sizeof bits);
    } else {
        __half2 pair = __floats2half2_rn(first, second);
        memcpy(&bits, &pair, sizeof bits);
    }
    return bits;
}

template <typename T> NT__INLINE void nt__unpack2(float *values, uint32_t bits) {
    if constexpr (std::is_same_v<T, nt__bf16>) { /* a bf16 is the top half of an fp32 */
        values[0] = __uint_as_float(bits << 16);
        values[1] = __uint_as_float(bits & 0xFFFF0000u);
    } else {
        __half_raw first, second;
        first.x = (unsigned short)bits;
        second.x = (unsigned short)(bits >> 16);
        values[0] = __half2float(first);
        values[1] = __half2float(second);
    }
}

/* Stores 16 bytes as one integer. As a uint4 or float4, nvcc sometimes splits the store into four. Kernels load the
 * same bytes as those types, and may_alias tells the compiler to keep such loads and stores in their order. */
typedef __uint128_t __attribute__((may_alias)) nt__16_bytes;

template <typename V> NT__INLINE void nt__store_16(void *to, V value) {
    __uint128_t bits;
    memcpy(&bits, &value, sizeof bits);
    *(nt__16_bytes *)to = bits;
}

/* Loads a pack. N is 1, 4 or 8: eight floats take two accesses, and four 16-bit values half of one. */
template <typename T, int N> NT__INLINE void nt__load(float (&values)[N], const T *from) {
    if constexpr (N == 1) {
        values[0] = nt__widen(*from);
    } else if constexpr (sizeof(T) == 4) {
#pragma unroll
        for (int i = 0; i < N; i += 4) {
            float4 four = *(const float4 *)(from + i);
            values[i] = four.x;
            values[i + 1] = four.y;
            values[i + 2] = four.z;
            values[i + 3] = four.w;
        }
    } else if constexpr (N == 4) {
        uint2 bits = *(const uint2 *)from;
        nt__unpack2<T>(values, bits.x);
        nt__unpack2<T>(values + 2, bits.y);
    } else {
        uint4 bits = *(const uint4 *)from;
        nt__unpack2<T>(values, bits.x);
        nt__unpack2<T>(values + 2, bits.y);
        nt__unpack2<T>(values + 4, bits.z);
        nt__unpack2<T>(values + 6, bits.w);
    }
}

template <typename T, int N> NT__INLINE void nt__store(T *to, const float (&values)[N]) {
    if constexpr (N == 1) {
        *to = nt__narrow<T>(values[0]);
    } else if constexpr (sizeof(T) == 4) {
#pragma unroll
        for (int i = 0; i < N; i += 4)
            nt__store_16(to + i, float4{values[i], values[i + 1], values[i + 2], values[i + 3]});
    } else if constexpr (N == 4) {
        *(uint2 *)to = uint2{nt__pack2<T>(values[0], values[1]), nt__pack2<T>(values[2], values[3])};
    } else {
        nt__store_16(to, uint4{nt__pack2<T>(values[0], values[1]), nt__pack2<T>(values[2], values[3]),
                               nt__pack2<T>(values[4], values[5]), nt__pack2<T>(values[6], values[7])});
    }
}

/* Loads the pack at from[index], for a type that is known only at run time, such as a gradient's. All threads branch
 * alike, which costs little. */
template <int N> NT__INLINE void nt__load_as(nt__dtype type, float (&values)[N], const void *from, size_t index) {
    if (type == NT__F32) nt__load(values, (const float *)from + index);
    else if (type == NT__BF16) nt__load(values, (const nt__bf16 *)from + index);
    else nt__load(values, (const nt__f16 *)from + index);
}

template <int N> NT__INLINE void nt__store_as(nt__dtype type, void *to, size_t index, const float (&values)[N]) {
    if (type == NT__F32) nt__store((float *)to + index, values);
    else if (type == NT__BF16) nt__store((nt__bf16 *)to + index, values);
    else nt__store((nt__f16 *)to + index, values);
}

NT__INLINE float nt__load_one(nt__dtype type, const void *from, size_t index) {
    float value[1];
    nt__load_as(type, value, from, index);
    return value[0];
}

NT__INLINE void nt__store_one(nt__dtype type, void *to, size_t index, float value) {
    const float pack[1] = {value};
    nt__store_as(type, to, index, pack);
}

template <int N> NT__INLINE void nt__add_pack(float (&sums)[N], const float (&values)[N]) {
#pragma unroll
    for (int i = 0; i < N; i++) sums[i] += values[i];
}

/* The hardware's exponential and logarithm have the base 2. */
constexpr float NT__LOG2_E = 1.44269504088896341f, NT__LN_2 = 0.69314718055994531f;

/* ---- Warp and block reductions, in a fixed order ----
 * Lanes combine their values by butterfly shuffles. Warps then combine theirs through shared memory. */

NT__INLINE int nt__lane() { return (int)(threadIdx.x % 32); }
NT__INLINE int nt__warp() { return (int)(threadIdx.x / 32); }

struct nt__add_fn {
    template <typename V> __device__ V operator()(V a, V b) const { return a + b; }
};
struct nt__max_fn {
    __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

/* Combines a value over each run of LANES neighbouring lanes, which all get the result. The whole warp must call. */
template <int LANES, typename V, typename How> NT__INLINE V nt__warp_reduce(V value, How combine) {
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2)
        value = combine(value, __shfl_xor_sync(0xFFFFFFFFu, value, distance));
    return value;
}

constexpr size_t NT__REDUCE_BYTES = 32 * sizeof(double);

/* Combines a value over the block, whose threads all call and all get the result. It uses the first NT__REDUCE_BYTES of
 * shared memory, and is also a barrier. */
template <typename V, typename How> NT__INLINE V nt__block_reduce(V value, How combine) {
    V *of_warp = (V *)nt__shared_memory();
    value = nt__warp_reduce<32>(value, combine);
    __syncthreads(); /* everyone has read the previous call's values */
    if (nt__lane() == 0) of_warp[nt__warp()] = value;
    __syncthreads();
    value = of_warp[0];
    for (unsigned warp = 1; warp < blockDim.x / 32; warp++) value = combine(value, of_warp[warp]);
    return value;
}

/* What a softmax subtracts before exp: the maximum, unless nothing has been seen, as infinity - infinity is NaN. */
NT__INLINE float nt__softmax_shift(float largest) { return largest == -INFINITY ? 0 : largest; }

/* A block for each row, within limits, with the fewest whole warps that take its packs in the fewest rounds. The kernel
 * goes through the rows with NT__EACH_ROW. */
static nt__launch_dims nt__row_grid(size_t rows, size_t packs, size_t most_threads) {
    size_t warps = packs ? nt__ceil_div<size_t>(packs, 32) : 1;
    size_t rounds = nt__ceil_div(warps, most_threads / 32);
    return {nt__min(rows, NT__MAX_BLOCKS), (int)nt__ceil_div(warps, rounds) * 32, NT__REDUCE_BYTES};
}

#define NT__EACH_ROW(row, rows) for (size_t row = blockIdx.x; row < (rows); row += gridDim.x)

/* ==== [cuda-layers] ==================================================================================================
 * The memory-bound layers: copy, the embedding, bias, RMSNorm, RoPE and SwiGLU.
 *
 * Copy comes first. It is the simplest operation, and shows the form of all: a kernel that takes the operation's
 * struct, and below it the table's function, which chooses a template instance and launches it. */

/* A thread takes a pack. */
template <int N> static __global__ void nt__copy_kernel(nt__copy_op op) {
    size_t packs = op.columns / N;
    NT__EACH_ITEM(item, op.rows * packs) {
        size_t row = item / packs, column = item % packs * N;
        float values[N], old[N];
        nt__load_as(op.from_type, values, op.from, row * op.from_stride + column);
        if (op.add) {
            nt__load_as(op.to_type, old, op.to, row * op.to_stride + column);
            nt__add_pack(values, old);
        }
        nt__store_as(op.to_type, op.to, row * op.to_stride + column, values);
    }
}

static void nt__launch_copy(nt__cuda *cuda, const nt__copy_op *op) {
    size_t strides = op->rows > 1 ? op->to_stride | op->from_stride : 0;
    bool wide = nt__aligned(op->to, op->from) && (op->columns | strides) % 8 == 0;
    nt__launch_dims grid = nt__item_grid(op->rows * op->columns / (wide ? 8 : 1));
    nt__launch(cuda, wide ? &nt__copy_kernel<8> : &nt__copy_kernel<1>, grid, *op);
}

static void nt__cuda_copy(nt__backend *backend, const nt__copy_op *op) {
    nt__launch_copy(nt__begin_op(backend, "copy"), op);
}

/* A thread takes an element. A transposed matrix is read with a stride, which the GEMMs that follow dwarf. */
static __global__ void nt__axpby_kernel(nt__axpby_op op) {
    float alpha = nt__axpby_alpha(&op);
    NT__EACH_ITEM(item, op.rows * op.columns) {
        size_t row = item / op.columns, column = item % op.columns;
        size_t from = op.transposed ? column * op.from_stride + row : row * op.from_stride + column;
        float value[1], old[1] = {};
        nt__load_as(op.from_type, value, op.from, from);
        if (op.beta != 0) nt__load_as(op.to_type, old, op.to, row * op.to_stride + column);
        value[0] = alpha * value[0] + op.beta * old[0];
        nt__store_as(op.to_type, op.to, row * op.to_stride + column, value);
    }
}

static void nt__cuda_axpby(nt__backend *backend, const nt__axpby_op *op) {
    nt__launch(nt__begin_op(backend, "axpby"), &nt__axpby_kernel, nt__item_grid(op->rows * op->columns), *op);
}

/* ---- The embedding ----
 * In the backward pass many rows add into the same row of the table. Atomic adds would do that in a different order
 * each time. Instead three kernels run: the first sorts the rows by token, the second links all rows of each token, and
 * in the third one thread adds up a token's rows for its columns. So a 16-bit gradient is also rounded only once. */

NT__INLINE bool nt__holds_token(const nt__embed_op &op, int32_t token) {
    return token >= 0 && (size_t)token >= op.first && (size_t)token - op.first < op.count;
}

/* A thread takes a pack of x. */
template <typename T, int N> static __global__ void nt__embed_forward_kernel(nt__embed_op op) {
    size_t packs = op.width / N;
    NT__EACH_ITEM(item, op.rows * packs) {
        int32_t token = op.tokens[item / packs];
        float values[N] = {};
        if (nt__holds_token(op, token))
            nt__load(values, (const T *)op.table + (token - op.first) * op.width + item % packs * N);
        nt__store((T *)op.x + item * N, values);
    }
}

static void nt__cuda_embed_forward(nt__backend *backend, const nt__embed_op *op) {
    nt__cuda *cuda = nt__begin_op(backend, "embed_forward");
    bool wide = nt__aligned(op->x, op->table) && nt__whole_packs(op->type, op->width);
    nt__launch_dims grid = nt__pack_grid(op->rows * op->width, op->type, wide);
    nt__launch(cuda, NT__VARIANT(nt__embed_forward_kernel, op->type, wide), grid, *op);
}

/* Each slice of NT__SORT_SLICE rows is sorted by itself, so a token has a "run" of neighbouring entries in each slice
 * where it occurs. A token's runs are linked into a "chain". */
struct nt__sorted_row {
    int32_t token;
    int row;
    int run;    /* in a run's first entry its length; 0 in the others, and for a token that gets no gradient */
    int next;   /* the first entry of the token's next run, or -1 */
    bool leads; /* this entry starts a chain */
};

constexpr int NT__SORT_SLICE = 2048;
constexpr size_t NT__SORT_ROWS = 1 << 18; /* at a time. No sensible micro-batch has more */
static_assert(NT__SORT_ROWS * sizeof(nt__sorted_row) <= NT__SCRATCH_BYTES);

/* A warp takes a row. Its place in a stable sort is the number of rows that come before it, and the warp simply counts
 * them. That is quadratic in the slice, but needs one launch and no exchange. */
static __global__ void nt__embed_sort_kernel(nt__embed_op op, nt__sorted_row *sorted) {
    NT__EACH_ITEM(item, op.rows * 32) {
        int row = (int)(item / 32), smaller = 0, equal = 0, equal_before = 0;
        int first = row - row % NT__SORT_SLICE, end = nt__min(first + NT__SORT_SLICE, (int)op.rows);
        int32_t token = op.tokens[row];
        for (int other = first + nt__lane(); other < end; other += 32) {
            int32_t other_token = op.tokens[other];
            smaller += other_token < token;
            equal += other_token == token;
            equal_before += other_token == token && other < row;
        }
        smaller = nt__warp_reduce<32>(smaller, nt__add_fn());
        equal = nt__warp_reduce<32>(equal, nt__add_fn());
        equal_before = nt__warp_reduce<32>(equal_before, nt__add_fn());
        bool starts_run = equal_before == 0 && token != op.padding_idx && nt__holds_token(op, token);
        if (nt__lane() == 0) sorted[first + smaller + equal_before] = {token, row, starts_run ? equal : 0, -1, false};
    }
}

/* Where a token's run starts in the nearest slice that has one, going from slice `from` in `direction`; or -1. */
NT__INLINE int nt__nearest_run(const nt__sorted_row *sorted, int rows, int32_t token, int from, int direction) {
    for (int slice = from + direction; slice >= 0 && slice * NT__SORT_SLICE < rows; slice += direction) {
        int low = slice * NT__SORT_SLICE, high = nt__min(low + NT__SORT_SLICE, rows) - 1;
        while (low < high) {
            int middle = (low + high) / 2;
            if (sorted[middle].token < token) low = middle + 1;
            else high = middle;
        }
        if (sorted[low].token == token) return low;
    }
    return -1;
}

/* A thread takes an entry. If that starts a run, the thread looks for the same token in the slices before and after. */
static __global__ void nt__embed_chain_kernel(nt__sorted_row *sorted, size_t rows) {
    NT__EACH_ITEM(item, rows) {
        nt__sorted_row &entry = sorted[item];
        if (entry.run == 0) continue;
        entry.leads = nt__nearest_run(sorted, (int)rows, entry.token, (int)item / NT__SORT_SLICE, -1) < 0;
        entry.next = nt__nearest_run(sorted, (int)rows, entry.token, (int)item / NT__SORT_SLICE, 1);
    }
}

/* A thread takes one pack of columns for one entry. If the entry leads a chain, it adds all the chain's rows to the
 * table's gradient; else it has nothing to do. */
template <typename T, int N>
static __global__ void nt__embed_backward_kernel(nt__embed_op op, const nt__sorted_row *sorted) {
    size_t packs = op.width / N;
    NT__EACH_ITEM(item, op.rows * packs) {
        int first = (int)(item / packs);
        if (!sorted[first].leads) continue;
        size_t column = item % packs * N, at = (sorted[first].token - op.first) * op.width + column;
        float sums[N];
        nt__load_as(op.grad_type, sums, op.d_table, at);
        for (; first >= 0; first = sorted[first].next) {
            int run = sorted[first].run;
#pragma unroll 8
            for (int i = 0; i < run; i++) {
                float values[N];
                nt__load(values, (const T *)op.x + sorted[first + i].row * op.width + column);
                nt__add_pack(sums, values);
            }
        }
        nt__store_as(op.grad_type, op.d_table, at, sums);
    }
}

static void nt__cuda_embed_backward(nt__backend *backend, const nt__embed_op *op) {
    nt__cuda *cuda = nt__begin_op(backend, "embed_backward");
    nt__sorted_row *sorted = (nt__sorted_row *)cuda->scratch;
    bool wide = nt__aligned(op->x, op->d_table) && nt__whole_packs(op->type, op->width);
    for (size_t done = 0; done < op->rows; done += NT__SORT_ROWS) {
        nt__embed_op part = *op;
        part.rows = nt__min(op->rows - done, NT__SORT_ROWS);
        part.tokens += done;
        part.x = nt__at(op->x, done * op->width, op->type);
        nt__launch_dims grid = nt__pack_grid(part.rows * op->width, op->type, wide);
        nt__launch(cuda, &nt__embed_sort_kernel, nt__item_grid(part.rows * 32), part, sorted);
        nt__launch(cuda, &nt__embed_chain_kernel, nt__item_grid(part.rows), sorted, part.rows);
        nt__launch(cuda, NT__VARIANT(nt__embed_backward_kernel, op->type, wide), grid, part, sorted);
    }
}

/* ---- Column sums, and the bias ----
 * The gradient of a bias or of a norm's weight is a sum over all rows. A thread for each column would leave most of the
 * GPU idle. So one kernel writes partial sums, fp32 [count, width] in the scratch, and a second adds them in order. */

/* How many partial sums of `width` floats the scratch holds. It is a failure if not even one fits. */
static size_t nt__max_partials(nt__cuda *cuda, size_t width) {
    constexpr size_t floats = NT__SCRATCH_BYTES / sizeof(float);
    if (width > floats) nt__cuda_fail(cuda, "found a width of %zu, wanted at most %zu", width, floats);
    return floats / width;
}

/* A block takes 32 columns, and its warps take the partials in turn. */
static __global__ void nt__add_partials_kernel(void *to, nt__dtype type, size_t width, const float *partials,
                                               size_t count) {
    float *of_thread = (float *)nt__shared_memory();
    size_t column = (size_t)blockIdx.x * 32 + nt__lane();
    float sum = 0;
    if (column < width) {
#pragma unroll 16
        for (size_t i = nt__warp(); i < count; i += NT__THREADS / 32) sum += partials[i * width + column];
    }
    of_thread[threadIdx.x] = sum;
    __syncthreads();
    if (nt__warp() > 0 || column >= width) return;
    for (int other = nt__lane() + 32; other < NT__THREADS; other += 32) sum += of_thread[other];
    nt__store_one(type, to, column, nt__load_one(type, to, column) + sum);
}

/* to[width] += the sum of the `count` partials in the scratch. */
static void nt__add_partials(nt__cuda *cuda, void *to, nt__dtype type, size_t width, size_t count) {
    nt__launch_dims grid = {nt__ceil_div<size_t>(width, 32), NT__THREADS, NT__THREADS * sizeof(float)};
    nt__launch(cuda, &nt__add_partials_kernel, grid, to, type, width, (const float *)cuda->scratch, count);
}

/* A copy that adds, from a matrix whose stride is 0: each of its rows is the bias. */
static void nt__cuda_bias_forward(nt__backend *backend, const nt__bias_op *op) {
    nt__copy_op add = {op->rows, op->width, op->y, op->bias, op->type, op->type, op->width, 0, true};
    nt__launch_copy(nt__begin_op(backend, "bias_forward"), &add);
}

/* A thread makes one pack of one partial, which is the sum of every `count`-th row. */
template <typename T, int N>
static __global__ void nt__bias_backward_kernel(nt__bias_op op, float *partials, size_t count) {
    NT__EACH_ITEM(item, count * op.width / N) {
        float sums[N] = {}, dy[N];
#pragma unroll 4
        for (size_t at = item * N; at < op.rows * op.width; at += count * op.width) {
            nt__load(dy, (const T *)op.y + at);
            nt__add_pack(sums, dy);
        }
        nt__store(partials + item * N, sums);
    }
}

static void nt__cuda_bias_backward(nt__backend *backend, const nt__bias_op *op) {
    nt__cuda *cuda = nt__begin_op(backend, "bias_backward");
    if (op->rows == 0 || op->width == 0) return;
    bool wide = nt__aligned(op->y) && nt__whole_packs(op->type, op->width);
    size_t most = nt__min<size_t>(nt__max_partials(cuda, op->width), 512);
    size_t count = nt__min(nt__ceil_div<size_t>(op->rows, 16), most);
    nt__launch_dims grid = nt__pack_grid(count * op->width, op->type, wide);
    nt__launch(cuda, NT__VARIANT(nt__bias_backward_kernel, op->type, wide), grid, *op, (float *)cuda->scratch, count);
    nt__add_partials(cuda, op->d_bias, op->grad_type, op->width, count);
}

/* ---- RMSNorm (Zhang and Sennrich, 2019) ----
 * A group of threads takes a row at a time. It reads the row once to sum over it, and again, from its cache, to write
 * the result. For long rows the group is a whole block. Rows as short as one head, as in QK-norm, would leave most of a
 * block idle, so there a group is eight lanes. */

constexpr unsigned NT__NORM_THREADS = 512, NT__SUBWARP = 8;

struct nt__row_groups {
    unsigned size, count; /* threads in a group; groups in a block */
};

static nt__row_groups nt__rmsnorm_groups(const nt__rmsnorm_op *op, bool wide, size_t most_threads) {
    if (op->width <= NT__MAX_HEAD_DIM) return {NT__SUBWARP, NT__THREADS / NT__SUBWARP};
    return {(unsigned)nt__row_grid(1, op->width / nt__pack_length(op->type, wide), most_threads).threads, 1};
}

static nt__launch_dims nt__rmsnorm_grid(const nt__rmsnorm_op *op, nt__row_groups groups) {
    size_t blocks = nt__min(nt__ceil_div<size_t>(op->rows, groups.count), NT__MAX_BLOCKS);
    return {blocks, (int)(groups.size * groups.count), NT__REDUCE_BYTES};
}

/* The index of this thread's group within its block. */
NT__INLINE unsigned nt__group_id(nt__row_groups groups) { return groups.count > 1 ? threadIdx.x / NT__SUBWARP : 0; }

NT__INLINE float nt__group_sum(nt__row_groups groups, float value) {
    return groups.count > 1 ? nt__warp_reduce<NT__SUBWARP>(value, nt__add_fn()) : nt__block_reduce(value, nt__add_fn());
}

/* A block's groups loop together, so that all can shuffle; `row` may lie past the last one. */
#define NT__EACH_GROUP_ROW(row, rows, groups)                                                                  \
    for (size_t row = blockIdx.x * (groups).count + nt__group_id(groups); row < (rows) + nt__group_id(groups); \
         row += gridDim.x * (groups).count)

/* The first column of each pack that this thread takes in a row. */
#define NT__EACH_PACK(column, columns, N, groups)                                                      \
    for (size_t column = (threadIdx.x - nt__group_id(groups) * NT__SUBWARP) * (N); column < (columns); \
         column += (groups).size * (N))

/* What LayerNorm subtracts from a row of `width` values, and 0 for RMSNorm. */
template <typename T, int N>
NT__INLINE float nt__norm_center(const nt__rmsnorm_op &op, nt__row_groups groups, size_t row, size_t width) {
    if (!op.centers) return 0;
    float x[N], sum = 0;
    NT__EACH_PACK(column, width, N, groups) {
        nt__load(x, (const T *)op.x + row * width + column);
#pragma unroll
        for (int i = 0; i < N; i++) sum += x[i];
    }
    return nt__group_sum(groups, sum) / (float)op.width;
}

/* A group takes a row, and its threads take the packs in turn. With no y it only computes rstd. */
template <typename T, int N>
static __global__ void __launch_bounds__(NT__NORM_THREADS)
    nt__rmsnorm_forward_kernel(nt__rmsnorm_op op, nt__row_groups groups) {
    NT__EACH_GROUP_ROW(row, op.rows, groups) {
        size_t width = row < op.rows ? op.width : 0;
        float x[N], weight[N], squares = 0, center = nt__norm_center<T, N>(op, groups, row, width);
        NT__EACH_PACK(column, width, N, groups) {
            nt__load(x, (const T *)op.x + row * width + column);
#pragma unroll
            for (int i = 0; i < N; i++) squares += (x[i] - center) * (x[i] - center);
        }
        float r = 1 / sqrtf(nt__group_sum(groups, squares) / (float)op.width + op.eps);
        if (row < op.rows && threadIdx.x == nt__group_id(groups) * NT__SUBWARP) op.rstd[row] = r;
        if (!op.y) continue;
        NT__EACH_PACK(column, width, N, groups) {
            nt__load(x, (const T *)op.x + row * width + column);
            nt__load(weight, (const T *)op.weight + column);
#pragma unroll
            for (int i = 0; i < N; i++) x[i] = (weight[i] + op.weight_offset) * (x[i] - center) * r;
            nt__store((T *)op.y + row * width + column, x);
        }
    }
}

/* The table's function is in [cuda-fp8], as the operation may have a fused cast. */
static void nt__launch_rmsnorm(nt__cuda *cuda, const nt__rmsnorm_op *op) {
    bool wide = nt__aligned(op->x, op->weight, op->y) && nt__whole_packs(op->type, op->width);
    nt__row_groups groups = nt__rmsnorm_groups(op, wide, NT__NORM_THREADS / 2);
    nt__launch(cuda, NT__VARIANT(nt__rmsnorm_forward_kernel, op->type, wide), nt__rmsnorm_grid(op, groups), *op,
               groups);
}

/* One row of the backward: writes dx, and adds dy * x * r to `d_weight`, fp32 [width]. */
template <typename T, int N>
NT__INLINE void nt__rmsnorm_backward_row(const nt__rmsnorm_op &op, nt__row_groups groups, size_t row, float *d_weight) {
    size_t width = row < op.rows ? op.width : 0;
    float x[N], dy[N], weight[N], r = width ? op.rstd[row] : 0, dot = 0, total = 0;
    float center = nt__norm_center<T, N>(op, groups, row, width);
    NT__EACH_PACK(column, width, N, groups) {
        nt__load(x, (const T *)op.x + row * op.width + column);
        nt__load(dy, (const T *)op.dy + row * op.width + column);
        nt__load(weight, (const T *)op.weight + column);
#pragma unroll
        for (int i = 0; i < N; i++) {
            float direct = (weight[i] + op.weight_offset) * dy[i];
            dot += direct * (x[i] - center);
            total += direct;
        }
    }
    /* r depends on x too, which subtracts x times `pull` from dx; and so does LayerNorm's center, with `shift`. */
    float pull = r * r * nt__group_sum(groups, dot) / (float)op.width;
    float shift = op.centers ? nt__group_sum(groups, total) / (float)op.width : 0;
    NT__EACH_PACK(column, width, N, groups) {
        size_t at = row * op.width + column;
        float dx[N] = {}, sums[N];
        if (op.addend) nt__load(dx, (const T *)op.addend + at);
        nt__load(x, (const T *)op.x + at);
        nt__load(dy, (const T *)op.dy + at);
        nt__load(weight, (const T *)op.weight + column);
        nt__load(sums, d_weight + column);
#pragma unroll
        for (int i = 0; i < N; i++) {
            dx[i] += r * ((weight[i] + op.weight_offset) * dy[i] - shift - (x[i] - center) * pull);
            sums[i] += dy[i] * (x[i] - center) * r;
        }
        nt__store((T *)op.dx + at, dx);
        nt__store(d_weight + column, sums);
    }
}

/* A group takes a row, and each block sums the weight's gradient over its own rows into partials[block]. With
 * `in_shared`, its groups first keep their sums in shared memory. A thread always has the same columns, so until the
 * end that needs no barrier. */
template <typename T, int N>
static __global__ void __launch_bounds__(NT__NORM_THREADS, 2)
    nt__rmsnorm_backward_kernel(nt__rmsnorm_op op, nt__row_groups groups, float *partials, bool in_shared) {
    float *partial = partials + blockIdx.x * op.width, *of_groups = (float *)(nt__shared_memory() + NT__REDUCE_BYTES);
    float *d_weight = in_shared ? of_groups + nt__group_id(groups) * op.width : partial;
    const float zeros[N] = {};
    NT__EACH_PACK(column, op.width, N, groups) { nt__store(d_weight + column, zeros); }
    NT__EACH_GROUP_ROW(row, op.rows, groups) { nt__rmsnorm_backward_row<T, N>(op, groups, row, d_weight); }
    if (!in_shared) return;
    __syncthreads();
    for (size_t column = threadIdx.x; column < op.width; column += blockDim.x) {
        float sum = 0;
        for (unsigned group = 0; group < groups.count; group++) sum += of_groups[group * op.width + column];
        partial[column] = sum;
    }
}

static void nt__cuda_rmsnorm_backward(nt__backend *backend, const nt__rmsnorm_op *op) {
    nt__cuda *cuda = nt__begin_op(backend, "rmsnorm_backward");
    if (op->rows == 0 || op->width == 0) return;
    bool wide = nt__aligned(op->x, op->weight, op->dy, op->addend, op->dx) && nt__whole_packs(op->type, op->width);
    nt__row_groups groups = nt__rmsnorm_groups(op, wide, NT__NORM_THREADS);
    nt__launch_dims grid = nt__rmsnorm_grid(op, groups);
    /* Only as many blocks as run at once, since each one costs a partial. */
    size_t resident = (size_t)cuda->multiprocessors * nt__min(2 * NT__NORM_THREADS / grid.threads, 8u);
    grid.blocks = nt__min(grid.blocks, nt__min(resident, nt__max_partials(cuda, op->width)));
    size_t sum_bytes = groups.count * op->width * sizeof(float);
    bool in_shared = grid.shared_bytes + sum_bytes <= 48 << 10; /* those of small groups always fit */
    if (in_shared) grid.shared_bytes += sum_bytes;
    float *partials = (float *)cuda->scratch;
    nt__launch(cuda, NT__VARIANT(nt__rmsnorm_backward_kernel, op->type, wide), grid, *op, groups, partials, in_shared);
    nt__add_partials(cuda, op->d_weight, op->grad_type, op->width, grid.blocks);
}

/* ---- RoPE (Su et al., 2021) ----
 * It works in place, and adds the bias of q, k and v in the same pass. */

/* A thread takes a pack a from the first half of a head and the matching pack b from the second, and turns (a, b) into
 * (a cos - b sin, b cos + a sin). Interleaved pairs take packs of one. */
template <typename T, int N> static __global__ void nt__rope_kernel(nt__rope_op op) {
    size_t half = op.head_dim / 2;
    unsigned head_packs = (unsigned)(half / N);
    size_t row_packs = nt__rope_heads(&op) * head_packs;
    NT__EACH_ITEM(item, op.rows * row_packs) {
        size_t row = item / row_packs;
        unsigned pack = (unsigned)(item % row_packs), head = pack / head_packs, column = pack % head_packs * N;
        T *x = (T *)op.x + row * op.stride + head * (op.head_dim + op.gap) + (op.interleaved ? 2 : 1) * column;
        size_t apart = op.interleaved ? 1 : half;
        const float *angles = op.table + row % op.period * op.head_dim + column;
        float a[N], b[N], cosines[N], sines[N];
        nt__load(a, x);
        nt__load(b, x + apart);
        nt__load(cosines, angles);
        nt__load(sines, angles + half);
        if (op.bias) {
            float bias[N];
            nt__load(bias, (const T *)op.bias + head * op.head_dim + column);
            nt__add_pack(a, bias);
            nt__load(bias, (const T *)op.bias + head * op.head_dim + column + half);
            nt__add_pack(b, bias);
        }
#pragma unroll
        for (int i = 0; i < N; i++) {
            if (head >= op.heads) continue;
            float sine = op.inverse ? -sines[i] : sines[i], old_a = a[i];
            a[i] = old_a * cosines[i] - b[i] * sine;
            b[i] = b[i] * cosines[i] + old_a * sine;
        }
        nt__store(x, a);
        nt__store(x + apart, b);
    }
}

static void nt__cuda_rope(nt__backend *backend, const nt__rope_op *op) {
    nt__cuda *cuda = nt__begin_op(backend, "rope");
    bool wide = !op->interleaved && nt__aligned(op->x, op->table, op->bias) &&
                nt__whole_packs(op->type, op->head_dim / 2, op->stride, op->gap);
    nt__launch_dims grid = nt__pack_grid(op->rows * nt__rope_heads(op) * (op->head_dim / 2), op->type, wide);
    nt__launch(cuda, NT__VARIANT(nt__rope_kernel, op->type, wide), grid, *op);
}

/* ---- Activation functions, and SwiGLU (Shazeer, 2020): f(gate) * up ----
 * A thread reads all its inputs before it writes, so outputs may alias inputs. */

/* Every activation is written as f(x) = x * g(x), with a gating function g. So f'(x) = g(x) + x * g'(x). */
struct nt__gating {
    float g, slope; /* g(x) and g'(x) */
};

/* g = sigmoid(u), given du/dx. It is 1 / (1 + e^-u), or e^u / (1 + e^u) for u < 0, so that nothing overflows. */
NT__INLINE nt__gating nt__sigmoid(float u, float u_slope) {
    float small = __expf(-fabsf(u)), high = __fdividef(1, 1 + small), low = small * high;
    return {u < 0 ? low : high, low * high * u_slope};
}

/* The tanh form of GELU is a sigmoid too, as (1 + tanh(u)) / 2 = sigmoid(2u). */
NT__INLINE nt__gating nt__gating_of(nt__activation activation, float x) {
    constexpr float linear = 1.59576912f, cubic = 0.044715f * linear; /* 2 sqrt(2 / pi) */
    float step = x > 0 ? 1 : 0;
    switch (activation) {
    case NT__SILU: return nt__sigmoid(x, 1);
    case NT__GELU: return {0.5f * erfcf(-0.70710678f * x), 0.39894228f * __expf(-0.5f * x * x)};
    case NT__GELU_TANH: return nt__sigmoid(x * (linear + cubic * x * x), linear + 3 * cubic * x * x);
    case NT__QUICK_GELU: return nt__sigmoid(1.702f * x, 1.702f);
    case NT__RELU: return {step, 0};
    default: return {x * step, step};
    }
}

/* nt__gating_of for each value of a pack. SiLU, the usual activation, takes one branch for all of them. */
template <int N> NT__INLINE void nt__activate(nt__gating (&gating)[N], nt__activation activation, const float (&x)[N]) {
    if (activation == NT__SILU) {
#pragma unroll
        for (int i = 0; i < N; i++) gating[i] = nt__gating_of(NT__SILU, x[i]);
    } else {
#pragma unroll
        for (int i = 0; i < N; i++) gating[i] = nt__gating_of(activation, x[i]);
    }
}

template <int N>
NT__INLINE void nt__swiglu(float (&y)[N], nt__activation activation, const float (&gate)[N], const float (&up)[N]) {
    nt__gating gating[N];
    nt__activate(gating, activation, gate);
#pragma unroll
    for (int i = 0; i < N; i++) y[i] = gate[i] * gating[i].g * up[i];
}

/* It recomputes the activation rather than have it saved, and so yields y too. */
template <int N>
NT__INLINE void nt__swiglu_gradients(float (&d_gate)[N], float (&d_up)[N], float (&y)[N], nt__activation activation,
                                     const float (&gate)[N], const float (&up)[N], const float (&dy)[N]) {
    nt__gating gating[N];
    nt__activate(gating, activation, gate);
#pragma unroll
    for (int i = 0; i < N; i++) {
        float f = gate[i] * gating[i].g;
        y[i] = f * up[i];
        d_gate[i] = dy[i] * up[i] * (gating[i].g + gate[i] * gating[i].slope);
        d_up[i] = dy[i] * f;
    }
}

/* A thread takes a pack of y, and the matching packs of gate and up. */
template <typename T, int N> static __global__ void nt__swiglu_forward_kernel(nt__swiglu_op op) {
    size_t packs = op.width / N;
    NT__EACH_ITEM(item, op.rows * packs) {
        size_t at = item * N, gate_at = at + item / packs * op.width;
        float gate[N], up[N], y[N];
        nt__load(gate, (const T *)op.gate_up + gate_at);
        nt__load(up, (const T *)op.gate_up + gate_at + op.width);
        nt__swiglu(y, op.activation, gate, up);
        nt__store((T *)op.y + at, y);
    }
}

/* A thread takes a pack of dy. */
template <typename T, int N> static __global__ void nt__swiglu_backward_kernel(nt__swiglu_op op) {
    size_t packs = op.width / N;
    NT__EACH_ITEM(item, op.rows * packs) {
        size_t at = item * N, gate_at = at + item / packs * op.width;
        float gate[N], up[N], dy[N], y[N], d_gate[N], d_up[N];
        nt__load(gate, (const T *)op.gate_up + gate_at);
        nt__load(up, (const T *)op.gate_up + gate_at + op.width);
        nt__load(dy, (const T *)op.dy + at);
        nt__swiglu_gradients(d_gate, d_up, y, op.activation, gate, up, dy);
        nt__store((T *)op.d_gate_up + gate_at, d_gate);
        nt__store((T *)op.d_gate_up + gate_at + op.width, d_up);
        if (op.y) nt__store((T *)op.y + at, y);
    }
}

/* The table's two functions are in [cuda-fp8], as these operations may have fused casts. */
static void nt__launch_swiglu_forward(nt__cuda *cuda, const nt__swiglu_op *op) {
    bool wide = nt__aligned(op->gate_up, op->y) && nt__whole_packs(op->type, op->width);
    nt__launch_dims grid = nt__pack_grid(op->rows * op->width, op->type, wide);
    nt__launch(cuda, NT__VARIANT(nt__swiglu_forward_kernel, op->type, wide), grid, *op);
}

static void nt__launch_swiglu_backward(nt__cuda *cuda, const nt__swiglu_op *op) {
    bool wide = nt__aligned(op->gate_up, op->y, op->dy, op->d_gate_up) && nt__whole_packs(op->type, op->width);
    nt__launch_dims grid = nt__pack_grid(op->rows * op->width, op->type, wide);
    nt__launch(cuda, NT__VARIANT(nt__swiglu_backward_kernel, op->type, wide), grid, *op);
}

/* ---- The soft cap. A thread takes a pack ---- */

template <typename T, int N> static __global__ void nt__softcap_kernel(nt__softcap_op op) {
    NT__EACH_ITEM(item, op.rows * op.width / N) {
        float x[N], y[N] = {};
        nt__load(x, (const T *)op.x + item * N);
        if (op.backward) nt__load(y, (const T *)op.y + item * N);
#pragma unroll
        for (int i = 0; i < N; i++) {
            float t = tanhf(x[i] / op.cap);
            y[i] = op.backward ? y[i] * (1 - t * t) : t * op.cap;
        }
        nt__store((T *)op.y + item * N, y);
    }
}

static void nt__cuda_softcap(nt__backend *backend, const nt__softcap_op *op) {
    nt__cuda *cuda = nt__begin_op(backend, "softcap");
    bool wide = nt__aligned(op->x, op->y) && nt__whole_packs(op->type, op->rows * op->width);
    nt__launch(cuda, NT__VARIANT(nt__softcap_kernel, op->type, wide),
               nt__pack_grid(op->rows * op->width, op->type, wide), *op);
}

/* ==== [cuda-cross-entropy] ===========================================================================================
 * Cross-entropy over this rank's shard of the vocabulary, fused with its gradient.
 *
 * A block takes a row of logits. One pass, an online softmax, finds the row's summary: its maximum, its sum of
 * exponentials and the label's logit. A second overwrites the row with the gradient, so probabilities are never stored.
 * Under tensor parallelism the first pass is a kernel of its own, and the ranks all-gather their summaries after it. */

/* Large blocks keep few rows in flight, so that the second pass finds much of its row in the cache. To saturate memory
 * bandwidth all the same, a thread loads several packs before it uses any. */
constexpr int NT__LOSS_THREADS = 1024, NT__LOSS_PACKS = 3;

struct nt__logit_summary {
    float largest, sum, label_logit; /* sum is of exp(logit - largest) */
};

/* The column of a row's label; one that is held elsewhere is beyond every column. */
NT__INLINE size_t nt__label_column(const nt__loss_op &op, size_t row) {
    int32_t label = op.labels[row];
    return label >= 0 && (size_t)label >= op.first ? (size_t)label - op.first : SIZE_MAX;
}

/* A row is read in chunks of NT__LOSS_PACKS packs a thread. This is the offset of a thread's pack in its chunk. */
template <int N> NT__INLINE int nt__pack_start(int pack) { return (int)(pack * blockDim.x + threadIdx.x) * N; }

/* A column's offset from the start of a chunk, as an int: negative if it comes before. */
NT__INLINE int nt__column_offset(size_t column, size_t start) {
    return column < start ? -1 : (int)nt__min<size_t>(column - start, INT_MAX);
}

/* The thread's packs of a chunk, with -infinity from `count` on. Other threads may be writing, so a thread that has
 * nothing to load in some pack repeats its own first one, which avoids a branch between the loads. */
template <typename T, int N>
NT__INLINE void nt__load_logits(float (&values)[NT__LOSS_PACKS][N], const T *chunk, int count) {
#pragma unroll
    for (int i = 0; i < NT__LOSS_PACKS * N; i++) values[i / N][i % N] = -INFINITY;
    if (nt__pack_start<N>(0) >= count) return;
#pragma unroll
    for (int pack = 0; pack < NT__LOSS_PACKS; pack++)
        nt__load(values[pack], chunk + nt__pack_start<N>(nt__pack_start<N>(pack) < count ? pack : 0));
    if (nt__pack_start<N>(NT__LOSS_PACKS - 1) + N <= count) return;
#pragma unroll
    for (int i = 0; i < NT__LOSS_PACKS * N; i++)
        if (nt__pack_start<N>(i / N) + i % N >= count) values[i / N][i % N] = -INFINITY;
}

/* The whole block calls. Each thread keeps a running maximum and sum, and rescales the sum when the maximum grows. */
template <typename T, int N> NT__INLINE nt__logit_summary nt__summarize_row(const nt__loss_op &op, size_t row) {
    const T *logits = (const T *)op.logits + row * op.stride;
    size_t label = nt__label_column(op, row);
    float label_logit = label < op.count ? nt__widen(logits[label]) : 0; /* before any thread can overwrite it */
    float largest = -INFINITY, sum = 0;
    for (size_t start = 0; start < op.count; start += NT__LOSS_PACKS * N * blockDim.x) {
        float values[NT__LOSS_PACKS][N], before = largest;
        nt__load_logits(values, logits + start, nt__column_offset(op.count, start));
#pragma unroll
        for (int i = 0; i < NT__LOSS_PACKS * N; i++) largest = fmaxf(largest, values[i / N][i % N]);
        sum *= __expf(before - nt__softmax_shift(largest));
#pragma unroll
        for (int i = 0; i < NT__LOSS_PACKS * N; i++) sum += __expf(values[i / N][i % N] - nt__softmax_shift(largest));
    }
    float overall = nt__block_reduce(largest, nt__max_fn());
    return {overall, nt__block_reduce(sum * __expf(largest - nt__softmax_shift(overall)), nt__add_fn()), label_logit};
}

/* The summary of a whole row, from those of all shards of the vocabulary. */
NT__INLINE nt__logit_summary nt__combine_shards(const nt__loss_op &op, size_t row) {
    const nt__logit_summary *first = (const nt__logit_summary *)op.summaries + row;
    nt__logit_summary whole = {-INFINITY, 0, 0};
    for (size_t shard = 0; shard < op.shards; shard++)
        whole.largest = fmaxf(whole.largest, first[shard * op.rows].largest);
    for (size_t shard = 0; shard < op.shards; shard++) {
        nt__logit_summary part = first[shard * op.rows];
        whole.sum += part.sum * __expf(part.largest - nt__softmax_shift(whole.largest));
        whole.label_logit += part.label_logit;
    }
    return whole;
}

/* A block takes a row. */
template <typename T, int N>
static __global__ void __launch_bounds__(NT__LOSS_THREADS) nt__logit_summary_kernel(nt__loss_op op) {
    NT__EACH_ROW(row, op.rows) {
        nt__logit_summary summary = nt__summarize_row<T, N>(op, row);
        if (threadIdx.x == 0) ((nt__logit_summary *)op.summaries)[op.shard * op.rows + row] = summary;
    }
}

/* Overwrites a row with scale * (boost * softmax - one-hot) in its first `count` columns, and zeros in the rest.
 * `boost` is 1 without z-loss. It goes backwards, because the end of the row is what the cache still holds. */
template <typename T, int N>
NT__INLINE void nt__cross_entropy_grad_row(const nt__loss_op &op, size_t row, size_t count, nt__logit_summary summary,
                                           float boost) {
    T *logits = (T *)op.logits + row * op.stride;
    size_t label = nt__label_column(op, row);
    float scale = nt__loss_grad_scale(&op, row), factor = boost / summary.sum;
    size_t chunk = NT__LOSS_PACKS * N * blockDim.x;
    for (size_t start = nt__round_up(op.stride, chunk); start > 0;) {
        start -= chunk;
        int real = nt__column_offset(count, start), hot = nt__column_offset(label, start),
            end = nt__column_offset(op.stride, start);
        float values[NT__LOSS_PACKS][N];
        nt__load_logits(values, logits + start, real);
#pragma unroll
        for (int pack = 0; pack < NT__LOSS_PACKS; pack++) {
            int column = nt__pack_start<N>(pack);
#pragma unroll
            for (int i = 0; i < N; i++) {
                float boosted = __expf(values[pack][i] - summary.largest) * factor;
                float gradient = scale * (column + i == hot ? boosted - 1 : boosted);
                values[pack][i] = column + i < real ? gradient : 0;
            }
            if (column < end) nt__store(logits + start + column, values[pack]);
        }
    }
}

/* A block takes a row, and its first thread writes the losses. */
template <typename T, int N>
static __global__ void __launch_bounds__(NT__LOSS_THREADS) nt__cross_entropy_kernel(nt__loss_op op) {
    NT__EACH_ROW(row, op.rows) {
        bool has_label = op.labels[row] >= 0;
        nt__logit_summary summary = {0, 1, 0}; /* which gives losses of 0 */
        if (has_label) summary = op.shards > 1 ? nt__combine_shards(op, row) : nt__summarize_row<T, N>(op, row);
        if (threadIdx.x == 0) op.losses[row] = summary.largest - summary.label_logit + logf(summary.sum);
        float z = op.z_losses ? summary.largest + logf(summary.sum) : 0;
        if (threadIdx.x == 0 && op.z_losses) op.z_losses[row] = op.z_loss_coef * z * z;
        if (op.scale)
            nt__cross_entropy_grad_row<T, N>(op, row, has_label ? op.count : 0, summary, 1 + 2 * op.z_loss_coef * z);
    }
}

/* With whole packs in a stride, the pack that holds the last logit ends within the row's padding. */
static bool nt__logits_are_wide(const nt__loss_op *op) {
    return nt__aligned(op->logits) && nt__whole_packs(op->type, op->stride);
}

static nt__launch_dims nt__loss_grid(const nt__loss_op *op) {
    size_t packs = op->stride / nt__pack_length(op->type, nt__logits_are_wide(op));
    return nt__row_grid(op->rows, nt__ceil_div<size_t>(packs, NT__LOSS_PACKS), NT__LOSS_THREADS);
}

static void nt__cuda_logit_summary(nt__backend *backend, const nt__loss_op *op) {
    nt__cuda *cuda = nt__begin_op(backend, "logit_summary");
    nt__launch(cuda, NT__VARIANT(nt__logit_summary_kernel, op->type, nt__logits_are_wide(op)), nt__loss_grid(op), *op);
}

static void nt__cuda_cross_entropy(nt__backend *backend, const nt__loss_op *op) {
    nt__cuda *cuda = nt__begin_op(backend, "cross_entropy");
    nt__launch(cuda, NT__VARIANT(nt__cross_entropy_kernel, op->type, nt__logits_are_wide(op)), nt__loss_grid(op), *op);
}

/* ==== [cuda-optimizer] ===============================================================================================
 * The sum of squares for the gradient norm, and the fused step of AdamW (Loshchilov and Hutter, 2019) or SGD.
 *
 * Both run over a flat buffer of any length: whole packs first, then the few values that are left. The norm stays on
 * the device between them, so the host never waits for it. */

constexpr size_t NT__SUM_BLOCKS = 1024;

/* A thread sums its packs, and each block leaves its sum in partials[block]. */
template <typename T, int N> static __global__ void nt__sum_kernel(nt__sum_op op, double *partials) {
    double sum = 0;
    NT__EACH_ITEM(item, op.count / N) {
        float values[N], of_pack = 0;
        nt__load(values, (const T *)op.x + item * N);
#pragma unroll
        for (int i = 0; i < N; i++) of_pack += op.squares ? values[i] * values[i] : values[i];
        sum += of_pack;
    }
    NT__EACH_ITEM(item, op.count % N) {
        float value = nt__widen(((const T *)op.x)[op.count - 1 - item]);
        sum += op.squares ? value * value : value;
    }
    sum = nt__block_reduce(sum, nt__add_fn());
    if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

/* Runs as a single block. */
static __global__ void nt__sum_partials_kernel(double *total, const double *partials, size_t count) {
    double sum = 0;
    NT__EACH_ITEM(item, count) { sum += partials[item]; }
    sum = nt__block_reduce(sum, nt__add_fn());
    if (threadIdx.x == 0) *total += sum;
}

static void nt__cuda_sum(nt__backend *backend, const nt__sum_op *op) {
    nt__cuda *cuda = nt__begin_op(backend, "sum");
    if (op->count == 0) return;
    const nt__launch_dims one_block = {1, NT__THREADS, NT__REDUCE_BYTES};
    if (op->type == NT__F64) {
        nt__launch(cuda, &nt__sum_partials_kernel, one_block, op->total, (const double *)op->x, op->count);
        return;
    }
    bool wide = nt__aligned(op->x);
    size_t blocks = nt__item_grid(nt__ceil_div(op->count, nt__pack_length(op->type, wide))).blocks;
    nt__launch_dims grid = {nt__min(blocks, NT__SUM_BLOCKS), NT__THREADS, NT__REDUCE_BYTES};
    double *partials = (double *)cuda->scratch;
    nt__launch(cuda, NT__VARIANT(nt__sum_kernel, op->type, wide), grid, *op, partials);
    nt__launch(cuda, &nt__sum_partials_kernel, one_block, op->total, partials, grid.blocks);
}

/* Stochastic rounding to bf16: away from zero, with a probability equal to the dropped fraction. So updates too small
 * for bf16 still add up on average. A NaN is left alone, since the carry could turn it into a number. */
NT__INLINE float nt__round_stochastically(float value, uint32_t sixteen_bits) {
    return isnan(value) ? value : __uint_as_float((__float_as_uint(value) + sixteen_bits) & 0xFFFF0000u);
}

/* Rounds a pack's weights and moments, with noise that depends on their index in the unsharded tensor. */
template <int N>
NT__INLINE void nt__round_state(const nt__optimizer_op &op, size_t at, float (&w)[N], float (&m)[N], float (&v)[N]) {
    /* One division finds the pack's first index, and the others follow by counting. */
    const nt__shard_map &map = op.shard_map;
    size_t index = nt__global_index(map, op.start + at), left = nt__contiguous_count(map, op.start + at, SIZE_MAX);
#pragma unroll
    for (int i = 0; i < N; i++) {
        uint32_t noise = nt__noise(op.key, index++);
        w[i] = nt__round_stochastically(w[i], noise & 0xFFFF);
        m[i] = nt__round_stochastically(m[i], noise >> 16);
        v[i] = nt__round_stochastically(v[i], noise >> 16);
        if (--left == 0) {
            index = op.start + at + i + 1 == map.lead ? map.first : index + map.stride - map.run;
            left = map.run;
        }
    }
}

/* Updates the N elements from `at` on, whose state has the type S. `left` gets what their gradient becomes. */
template <typename S, int N>
NT__INLINE void nt__update_pack(const nt__optimizer_op &op, size_t at, float factor, float (&left)[N]) {
    float w[N] = {}, gradient[N], m[N] = {}, v[N] = {};
    if (op.rule != NT__MUON) nt__load(w, (const S *)op.master + at);
    nt__load(gradient, (const S *)op.gradient + at);
    if (op.rule != NT__SGD) nt__load(m, (const S *)op.exp_avg + at);
    if (op.rule == NT__ADAMW) nt__load(v, (const S *)op.exp_avg_sq + at);
    float step = op.lr / op.bias_correction1, inverse_correction2 = 1 / op.bias_correction2;
#pragma unroll
    for (int i = 0; i < N; i++) {
        float g = gradient[i] * factor;
        m[i] = op.beta1 * m[i] + (1 - op.beta1) * g;
        if (op.rule == NT__ADAMW) {
            v[i] = op.beta2 * v[i] + (1 - op.beta2) * g * g;
            w[i] = w[i] * (1 - op.lr * op.weight_decay) - step * m[i] / (sqrtf(v[i] * inverse_correction2) + op.eps);
        } else if (op.rule == NT__SGD) {
            w[i] -= op.lr * (g + op.weight_decay * w[i]);
        } else {
            left[i] = op.beta1 * m[i] + (1 - op.beta1) * g;
        }
    }
    if constexpr (std::is_same_v<S, nt__bf16>) nt__round_state(op, at, w, m, v);
    if (op.rule != NT__MUON) nt__store((S *)op.master + at, w);
    if (op.rule != NT__MUON && op.weight) nt__store_as(op.type, op.weight, at, w);
    if (op.rule != NT__SGD) nt__store((S *)op.exp_avg + at, m);
    if (op.rule == NT__ADAMW) nt__store((S *)op.exp_avg_sq + at, v);
}

/* A thread takes a pack, counted from the element `first`. A skipped step still zeroes the gradient. */
template <typename S, int N> static __global__ void nt__update_kernel(nt__optimizer_op op, size_t first, size_t packs) {
    double grad_norm_sq = *op.grad_norm_sq;
    bool skips = nt__update_skips(&op);
    float factor = nt__grad_clip_factor(&op, grad_norm_sq);
    NT__EACH_ITEM(item, packs) {
        float left[N] = {};
        if (!skips) nt__update_pack<S, N>(op, first + item * N, factor, left);
        nt__store((S *)op.gradient + first + item * N, left);
    }
}

static void nt__cuda_update(nt__backend *backend, const nt__optimizer_op *op) {
    nt__cuda *cuda = nt__begin_op(backend, "update");
    bool fp32 = op->state_type == NT__F32,
         wide = nt__aligned(op->master, op->gradient, op->exp_avg, op->exp_avg_sq, op->weight);
    size_t length = nt__pack_length(op->state_type, true), packs = wide ? op->count / length : 0;
    size_t rest = op->count - packs * length;
    auto wide_kernel = fp32 ? &nt__update_kernel<float, 4> : &nt__update_kernel<nt__bf16, 8>;
    auto single_kernel = fp32 ? &nt__update_kernel<float, 1> : &nt__update_kernel<nt__bf16, 1>;
    nt__launch(cuda, wide_kernel, nt__item_grid(packs), *op, (size_t)0, packs);
    nt__launch(cuda, single_kernel, nt__item_grid(rest), *op, packs * length, rest);
}

/* ==== [cuda-gemm] ====================================================================================================
 * Matrix multiplication: through cuBLASLt, or with a slow kernel of our own for what that does not support.
 *
 * cuBLASLt is column-major, so it sees each of our matrices transposed. We ask it for out^T = B^T A^T, which only swaps
 * the operands: its A is our B. Choosing a kernel takes longer than running a small one, so the choice is cached as a
 * plan for that shape. It is the heuristic's first choice or, where results may vary from run to run, the autotuned
 * one. */

static bool nt__blas_ok(nt__cuda *cuda, cublasStatus_t status) {
    if (status == CUBLAS_STATUS_SUCCESS) return true;
    return nt__cuda_fail(cuda, "cuBLASLt: %s (status %d)", cuda->blas.GetStatusString(status), (int)status);
}

template <typename V> static bool nt__blas_prefer(nt__cuda *cuda, cublasLtMatmulPreferenceAttributes_t what, V value) {
    nt__blas *blas = &cuda->blas;
    return nt__blas_ok(cuda, blas->MatmulPreferenceSetAttribute(blas->preference, what, &value, sizeof value));
}

static bool nt__blas_open(nt__cuda *cuda, nt_error *err) {
    nt__blas *blas = &cuda->blas;
    char name[32];
    snprintf(name, sizeof name, "libcublasLt.so.%d", CUBLAS_VER_MAJOR);
    blas->library = nt__open_library(name, "libcublasLt.so",
                                     "cuBLASLt comes with the CUDA toolkit: add its folder to LD_LIBRARY_PATH", err);
    if (!blas->library) return false;
#define NT__FIND(name) \
    if (!nt__find_function(blas->name, blas->library, "cublasLt" #name, err)) return false;
    NT__BLAS_FUNCTIONS(NT__FIND)
#undef NT__FIND
    /* A kernel that splits k among blocks must add the parts in fp32 and in a fixed order. */
    if (nt__blas_ok(cuda, blas->Create(&blas->handle)) &&
        nt__blas_ok(cuda, blas->MatmulPreferenceCreate(&blas->preference))) {
        nt__blas_prefer<uint64_t>(cuda, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, NT__BLAS_BYTES);
        nt__blas_prefer<uint32_t>(cuda, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                                  CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    }
    return nt__no_failure(cuda, err);
}

static void nt__blas_free_plan(nt__blas *blas, nt__matmul_plan *plan) {
    if (plan->product) blas->MatmulDescDestroy(plan->product);
    if (plan->a) blas->MatrixLayoutDestroy(plan->a);
    if (plan->b) blas->MatrixLayoutDestroy(plan->b);
    if (plan->out) blas->MatrixLayoutDestroy(plan->out);
    *plan = {};
}

static void nt__blas_close(nt__blas *blas) {
    for (nt__matmul_plan &plan : blas->plans) nt__blas_free_plan(blas, &plan);
    nt__blas_free_plan(blas, &blas->skips_autotune);
    if (blas->preference) blas->MatmulPreferenceDestroy(blas->preference);
    if (blas->handle) blas->Destroy(blas->handle);
    if (blas->library) dlclose(blas->library);
}

/* The largest power of two, up to 256, that divides an address. */
static uint32_t nt__alignment(const void *pointer) {
    uint32_t bits = (uint32_t)(uintptr_t)pointer | 256;
    return bits & (0 - bits);
}

static nt__matmul_shape nt__shape_of(const nt__matmul_op *op) {
    nt__matmul_shape shape;
    shape.m = op->m;
    shape.n = op->n;
    shape.k = op->k;
    shape.a_stride = op->a_stride;
    shape.b_stride = op->b_stride;
    shape.out_stride = op->out_stride;
    shape.a_transposed = op->a_transposed;
    shape.b_transposed = op->b_transposed;
    shape.type = op->type;
    shape.out_type = op->out_type;
    shape.a_alignment = nt__alignment(op->a);
    shape.b_alignment = nt__alignment(op->b);
    shape.addend_alignment = nt__alignment(op->addend ? op->addend : op->out);
    shape.out_alignment = nt__alignment(op->out);
    return shape;
}

static cudaDataType_t nt__blas_type(uint32_t type) {
    if (type == NT__E4M3) return CUDA_R_8F_E4M3;
    if (type == NT__E5M2) return CUDA_R_8F_E5M2;
    return nt__by_type((nt__dtype)type, CUDA_R_32F, CUDA_R_16BF, CUDA_R_16F);
}

/* Describes a matrix that is [rows, columns] to us once any transposition is undone. */
static bool nt__describe_matrix(nt__cuda *cuda, cublasLtMatrixLayout_t *layout, uint32_t type, size_t rows,
                                size_t columns, size_t stride, bool transposed) {
    size_t line = transposed ? rows : columns, lines = transposed ? columns : rows;
    if (lines == 1 && stride < line) stride = line; /* it is never used, but it is checked */
    return nt__blas_ok(cuda, cuda->blas.MatrixLayoutCreate(layout, nt__blas_type(type), line, lines, (int64_t)stride));
}

template <typename V>
static bool nt__blas_set(nt__cuda *cuda, const nt__matmul_plan *plan, cublasLtMatmulDescAttributes_t what, V value) {
    return nt__blas_ok(cuda, cuda->blas.MatmulDescSetAttribute(plan->product, what, &value, sizeof value));
}

/* A plan serves many FP8 products, each with its own scales. They must be named before a kernel is chosen, too. From
 * CUDA 12.9.1 on, the library also wants each scale aligned to 16 bytes. */
static bool nt__describe_scales(nt__cuda *cuda, const nt__matmul_plan *plan, const nt__matmul_op *op) {
    return !nt__is_fp8(op->type) || (nt__blas_set(cuda, plan, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, op->b_scale) &&
                                     nt__blas_set(cuda, plan, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, op->a_scale));
}

/* CUBLAS_COMPUTE_32F means sums in fp32, and for fp32 inputs all their bits: TF32 would have to be asked for. FP8
 * tensor cores keep fewer bits of a sum. The forward pass accepts that (FAST_ACCUM); for gradients the library moves
 * the sum to fp32 now and then, at some cost. */
static bool nt__describe_product(nt__cuda *cuda, nt__matmul_plan *plan) {
    const nt__matmul_shape &s = plan->shape;
    uint32_t b_type = s.type == NT__E5M2 ? (uint32_t)NT__E4M3 : s.type;
    if (!nt__blas_ok(cuda, cuda->blas.MatmulDescCreate(&plan->product, CUBLAS_COMPUTE_32F, CUDA_R_32F))) return false;
    nt__blas_set<int32_t>(cuda, plan, CUBLASLT_MATMUL_DESC_TRANSA, s.b_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    nt__blas_set<int32_t>(cuda, plan, CUBLASLT_MATMUL_DESC_TRANSB, s.a_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (s.type == NT__E4M3) nt__blas_set<int8_t>(cuda, plan, CUBLASLT_MATMUL_DESC_FAST_ACCUM, 1);
    nt__describe_matrix(cuda, &plan->a, s.type, s.m, s.k, s.a_stride, s.a_transposed);
    nt__describe_matrix(cuda, &plan->b, b_type, s.k, s.n, s.b_stride, s.b_transposed);
    nt__describe_matrix(cuda, &plan->out, s.out_type, s.m, s.n, s.out_stride, false);
    return !cuda->failed;
}

/* Asks cuBLASLt's heuristic for at most `capacity` kernels, the most promising first, and returns their number. */
static int nt__blas_heuristics(nt__cuda *cuda, const nt__matmul_plan *plan, const nt__matmul_op *op,
                               cublasLtMatmulHeuristicResult_t *choices, int capacity) {
    nt__blas *blas = &cuda->blas;
    const nt__matmul_shape &s = plan->shape;
    int count = 0;
    nt__describe_scales(cuda, plan, op);
    nt__blas_prefer(cuda, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, s.b_alignment);
    nt__blas_prefer(cuda, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, s.a_alignment);
    nt__blas_prefer(cuda, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, s.addend_alignment);
    nt__blas_prefer(cuda, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, s.out_alignment);
    if (cuda->failed) return 0;
    cublasStatus_t status = blas->MatmulAlgoGetHeuristic(blas->handle, plan->product, plan->b, plan->a, plan->out,
                                                         plan->out, blas->preference, capacity, choices, &count);
    return status != CUBLAS_STATUS_NOT_SUPPORTED && nt__blas_ok(cuda, status) ? count : 0;
}

/* The cached plan for this operation's shape, or else a new one. A one-off GEMM always gets a new one: a cached plan
 * may have been autotuned, and differently on each rank. */
static nt__matmul_plan *nt__blas_plan_for(nt__cuda *cuda, const nt__matmul_op *op) {
    nt__blas *blas = &cuda->blas;
    nt__matmul_shape shape = nt__shape_of(op);
    size_t cached = op->skips_autotune ? 0 : nt__min<size_t>(blas->plans_made, NT__BLAS_PLANS);
    for (size_t i = 0; i < cached; i++)
        if (memcmp(&blas->plans[i].shape, &shape, sizeof shape) == 0) return &blas->plans[i];
    nt__matmul_plan *plan =
        op->skips_autotune ? &blas->skips_autotune : &blas->plans[blas->plans_made++ % NT__BLAS_PLANS];
    cublasLtMatmulHeuristicResult_t choice = {};
    nt__blas_free_plan(blas, plan);
    plan->shape = shape;
    plan->found = nt__describe_product(cuda, plan) && nt__blas_heuristics(cuda, plan, op, &choice, 1) > 0 &&
                  choice.state == CUBLAS_STATUS_SUCCESS;
    plan->algorithm = choice.algo;
    return plan;
}

/* out = alpha A B + addend */
static cublasStatus_t nt__blas_run(nt__cuda *cuda, const nt__matmul_plan *plan, const cublasLtMatmulAlgo_t *algorithm,
                                   const nt__matmul_op *op, float alpha) {
    float beta = op->addend ? 1 : 0;
    return cuda->blas.Matmul(cuda->blas.handle, plan->product, &alpha, op->b, plan->b, op->a, plan->a, &beta,
                             op->addend ? op->addend : op->out, plan->out, op->out, plan->out, algorithm,
                             cuda->workspace, NT__BLAS_BYTES, cuda->stream);
}

constexpr int NT__AUTOTUNE_ALGOS = 8, NT__TIMED_RUNS = 3;
constexpr double NT__AUTOTUNE_THRESHOLD = 1 << 21; /* multiplications; fewer take no longer than a launch */

/* Milliseconds for NT__TIMED_RUNS runs after a warm-up, or infinity if the kernel is refused. The runs write to the
 * real output, as no scratch is large enough. That is harmless: the real product either overwrites the output next, or
 * adds to it, and then the runs have added only 2^-100 of the product, which rounding drops. An alpha of 0 might let
 * the library skip the work. */
static float nt__time_kernel(nt__cuda *cuda, const nt__matmul_plan *plan, const cublasLtMatmulAlgo_t *algorithm,
                             const nt__matmul_op *op, const cudaEvent_t (&marks)[2]) {
    float milliseconds = INFINITY;
    for (int run = 0; run <= NT__TIMED_RUNS; run++) {
        if (nt__blas_run(cuda, plan, algorithm, op, 0x1p-100f) != CUBLAS_STATUS_SUCCESS) return INFINITY;
        if (run % NT__TIMED_RUNS == 0) nt__cuda_ok(cuda, cudaEventRecord(marks[run / NT__TIMED_RUNS], cuda->stream));
    }
    if (nt__sync_event(cuda, marks[1])) nt__cuda_ok(cuda, cudaEventElapsedTime(&milliseconds, marks[0], marks[1]));
    return milliseconds;
}

/* Times the library's suggestions on the operation's own operands and keeps the fastest, once for each plan. The host
 * waits for the timings, so this cannot be done while a graph is being captured. */
static void nt__blas_autotune(nt__cuda *cuda, nt__matmul_plan *plan, const nt__matmul_op *op) {
    cudaStreamCaptureStatus capture;
    if (plan->tuned || (double)op->m * (double)op->n * (double)op->k < NT__AUTOTUNE_THRESHOLD) return;
    if (!nt__cuda_ok(cuda, cudaStreamIsCapturing(cuda->stream, &capture)) || capture != cudaStreamCaptureStatusNone)
        return;
    cublasLtMatmulHeuristicResult_t choices[NT__AUTOTUNE_ALGOS];
    cudaEvent_t marks[2] = {};
    for (cudaEvent_t &mark : marks) nt__cuda_ok(cuda, cudaEventCreateWithFlags(&mark, cudaEventDefault));
    float best = INFINITY;
    for (int i = 0, count = nt__blas_heuristics(cuda, plan, op, choices, NT__AUTOTUNE_ALGOS);
         i < count && !cuda->failed; i++) {
        if (choices[i].state != CUBLAS_STATUS_SUCCESS) continue;
        float milliseconds = nt__time_kernel(cuda, plan, &choices[i].algo, op, marks);
        if (milliseconds < best) {
            best = milliseconds;
            plan->algorithm = choices[i].algo;
        }
    }
    for (cudaEvent_t mark : marks)
        if (mark) cudaEventDestroy(mark);
    plan->tuned = true;
}

/* False if the library does not support the GEMM, which is no failure. */
static bool nt__blas_matmul(nt__cuda *cuda, const nt__matmul_op *op) {
    bool in_range = (op->m | op->n | op->k | op->a_stride | op->b_stride | op->out_stride) <= INT_MAX;
    if (op->k == 0 || !in_range) return false;
    nt__matmul_plan *plan = nt__blas_plan_for(cuda, op);
    if (!plan->found) return false;
    if (cuda->table.nondeterministic && !op->skips_autotune) nt__blas_autotune(cuda, plan, op);
    if (!nt__describe_scales(cuda, plan, op)) return false;
    cublasStatus_t status = nt__blas_run(cuda, plan, &plan->algorithm, op, 1);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) return false;
    nt__blas_ok(cuda, status);
    return true;
}

/* ---- Register tiles, and their product on the ordinary fp32 units (SIMT) ----
 * A block has four warps, and each holds its own 16 M rows of a result with 8 N columns as `float c[M][N][4]`. This is
 * the tensor cores' accumulator layout. The SIMT kernels adopt it, so that both attentions can share a softmax:
 *
 *     c[m][n][i] is row 16m + 8 (i / 2) + lane / 4 and column 8n + 2 (lane % 4) + i % 2
 *
 * So a row lives in four neighbouring lanes. Loops over such arrays are always unrolled, as registers have no index. */

constexpr int NT__TILE_THREADS = 128;

NT__INLINE int nt__row_of(int m, int i) { return 16 * m + 8 * (i / 2) + nt__lane() / 4; }
NT__INLINE int nt__column_of(int n, int i) { return 8 * n + 2 * (nt__lane() % 4) + i % 2; }

/* Calls visit(m, n, i) for each value that the thread holds. */
template <int M, int N, typename Visit> NT__INLINE void nt__each_value(Visit visit) {
#pragma unroll
    for (int m = 0; m < M; m++) {
#pragma unroll
        for (int n = 0; n < N; n++) {
#pragma unroll
            for (int i = 0; i < 4; i++) visit(m, n, i);
        }
    }
}

/* A matrix in device memory, or the part of one from some row and column on. */
template <typename T> struct nt__matrix_view {
    T *at;
    size_t stride;
    __device__ nt__matrix_view from(size_t row, size_t column = 0) const {
        return {at + row * stride + column, stride};
    }
};

/* The SIMT product multiplies 64 x 32 by 32 x 32 values in shared memory. That has 32 banks of 4 bytes, and lanes that
 * read different words of one bank conflict. Rows of 36 floats put eight neighbouring rows in different banks. */
constexpr int NT__SIMT_ROWS = 64, NT__SIMT_STEP = 32;

struct nt__simt_tiles {
    float a[NT__SIMT_ROWS][NT__SIMT_STEP + 4], b[NT__SIMT_STEP][NT__SIMT_STEP + 4];
};

/* tile[r][c] = from[r][c], or from[c][r], for r < rows and c < columns; zeros elsewhere. Either way, neighbouring
 * threads read neighbouring addresses. */
template <typename T, int ROWS>
NT__INLINE void nt__simt_fill(float (&tile)[ROWS][NT__SIMT_STEP + 4], nt__matrix_view<T> from, bool transposed,
                              int rows, int columns) {
#pragma unroll 4
    for (int done = 0; done < ROWS * NT__SIMT_STEP; done += NT__TILE_THREADS) {
        int i = done + 32 * nt__warp() + nt__lane();
        int r = transposed ? i % ROWS : i / NT__SIMT_STEP, c = transposed ? i / ROWS : i % NT__SIMT_STEP;
        size_t at = transposed ? c * from.stride + r : r * from.stride + c;
        tile[r][c] = r < rows && c < columns ? nt__widen(from.at[at]) : 0;
    }
}

/* c[0..4) += a b^T for the warp's rows, between two barriers: the tiles have just been filled, and will be again. */
NT__INLINE void nt__simt_product(float (*c)[4], const nt__simt_tiles &tiles) {
    __syncthreads();
#pragma unroll 2
    for (int k = 0; k < NT__SIMT_STEP; k += 4) {
        float a[2][4], b[8][4];
#pragma unroll
        for (int i = 0; i < 2; i++) nt__load(a[i], &tiles.a[nt__row_of(nt__warp(), 2 * i)][k]);
#pragma unroll
        for (int i = 0; i < 8; i++) nt__load(b[i], &tiles.b[nt__column_of(i / 2, i % 2)][k]);
        nt__each_value<1, 4>([&](int, int n, int i) {
#pragma unroll
            for (int j = 0; j < 4; j++) c[n][i] += a[i / 2][j] * b[2 * n + i % 2][j];
        });
    }
    __syncthreads();
}

/* ---- The fallback GEMM ----
 * It runs for k = 0, and for any odd shape or alignment that cuBLASLt has no kernel for. */

/* A block makes 64 rows by 32 columns of the output, and walks along k in steps of 32. */
template <typename A, typename B = A> static __global__ void nt__simt_gemm_kernel(nt__matmul_op op) {
    nt__simt_tiles &tiles = *(nt__simt_tiles *)nt__shared_memory();
    nt__matrix_view<const A> a = {(const A *)op.a, op.a_stride};
    nt__matrix_view<const B> b = {(const B *)op.b, op.b_stride};
    float scale = sizeof(A) == 1 ? *op.a_scale * *op.b_scale : 1;
    size_t across = nt__ceil_div<size_t>(op.n, NT__SIMT_STEP);
    size_t row = blockIdx.x / across * NT__SIMT_ROWS, column = blockIdx.x % across * NT__SIMT_STEP;
    int rows = (int)nt__min<size_t>(op.m - row, NT__SIMT_ROWS);
    int columns = (int)nt__min<size_t>(op.n - column, NT__SIMT_STEP);
    float sums[4][4] = {};
    for (size_t k = 0; k < op.k; k += NT__SIMT_STEP) {
        int depth = (int)nt__min<size_t>(op.k - k, NT__SIMT_STEP);
        nt__simt_fill(tiles.a, op.a_transposed ? a.from(k, row) : a.from(row, k), op.a_transposed, rows, depth);
        nt__simt_fill(tiles.b, op.b_transposed ? b.from(column, k) : b.from(k, column), !op.b_transposed, columns,
                      depth);
        nt__simt_product(sums, tiles);
    }
    nt__each_value<1, 4>([&](int, int n, int i) {
        int r = nt__row_of(nt__warp(), i), c = nt__column_of(n, i);
        if (r >= rows || c >= columns) return;
        size_t at = (row + r) * op.out_stride + column + c;
        float addend = op.addend ? nt__load_one(op.out_type, op.addend, at) : 0;
        nt__store_one(op.out_type, op.out, at, addend + scale * sums[n][i]);
    });
}

constexpr double NT__FALLBACK_WARN_THRESHOLD =
    1 << 16; /* multiplications; fewer take no longer than a launch either way */

static void nt__warn_of_gemm_fallback(nt__cuda *cuda, const nt__matmul_op *op) {
    bool fp8 = nt__is_fp8(op->type);
    double multiplications = (double)op->m * (double)op->n * (double)op->k;
    if (cuda->failed || cuda->blas.warned || multiplications < (fp8 ? 1 : NT__FALLBACK_WARN_THRESHOLD)) return;
    nt__cuda_report(
        &cuda->table.warning, 1,
        "%scuBLASLt has no kernel for a product of %zu x %zu x %zu, so a far slower one runs: update CUDA%s",
        fp8 ? "model.fp8: " : "", op->m, op->n, op->k, fp8 ? ", or set model.fp8=false" : "");
    cuda->blas.warned = true;
}

/* One GEMM, which has no groups. */
static void nt__single_matmul(nt__cuda *cuda, const nt__matmul_op *op) {
    if (cuda->failed || op->m == 0 || op->n == 0) return;
    if (nt__blas_matmul(cuda, op)) return;
    nt__warn_of_gemm_fallback(cuda, op);
    size_t blocks = nt__ceil_div<size_t>(op->m, NT__SIMT_ROWS) * nt__ceil_div<size_t>(op->n, NT__SIMT_STEP);
    auto kernel = NT__TYPED(nt__simt_gemm_kernel, op->type);
    if (op->type == NT__E4M3) kernel = &nt__simt_gemm_kernel<__nv_fp8_e4m3>;
    if (op->type == NT__E5M2) kernel = &nt__simt_gemm_kernel<__nv_fp8_e5m2, __nv_fp8_e4m3>;
    nt__launch(cuda, kernel, {blocks, NT__TILE_THREADS, sizeof(nt__simt_tiles)}, *op);
}

/* ==== [cuda-attention] ===============================================================================================
 * Our two attention implementations, SIMT and tensor-core, after what they share: masks, the order of blocks, and the
 * online softmax.
 *
 * Both follow FlashAttention-2 (Dao, 2023), and never store the scores S = scale Q K^T. In the forward pass a block
 * owns some queries of one head, and loops over tiles of keys while it keeps an online softmax. The backward pass
 * recomputes each tile of probabilities from the saved log-sum-exp:
 *
 *     P = exp(S - lse)    dP = dO V^T    dS = P * (dP - delta), where delta is each row's sum of dO * O
 *     dQ = scale dS K     dK = scale dS^T Q     dV = P^T dO
 *
 * dQ is a sum over keys, while dK and dV are sums over queries. One kernel for all three would need atomic adds, so
 * there are two: blocks that own queries compute dQ, and blocks that own keys compute dK and dV from transposed tiles.
 * That costs seven products instead of five, and gives the same bits every time. */

/* Under every mask a query sees one span of keys, and a key is seen by one span of queries. Neither end of the span
 * ever moves back from one row to the next, so the first and last rows of a tile tell which tiles it has to visit. */
struct nt__span {
    int first, end;
};

/* The row, from 0 to `rows`, that is nearest to a position. */
NT__INLINE int nt__row_at(size_t position, size_t offset, size_t rows) {
    return position < offset ? 0 : (int)nt__min(position - offset, rows);
}

NT__INLINE nt__span nt__keys_seen(const nt__attention_op &op, size_t sequence, int query) {
    size_t end = op.query_offset + query + 1;
    size_t first = op.window > 0 && end > op.window ? end - op.window : 0;
    int32_t start = op.doc_starts ? op.doc_starts[sequence * op.queries + query] : 0;
    if (start > 0 && (size_t)start > first) first = (size_t)start;
    return {nt__row_at(first, op.key_offset, op.keys), nt__row_at(end, op.key_offset, op.keys)};
}

/* The span ends at the first query whose own span starts after this key, which a binary search finds. */
NT__INLINE nt__span nt__queries_seeing(const nt__attention_op &op, size_t sequence, int key) {
    int low = op.doc_starts || op.window ? 0 : (int)op.queries, high = (int)op.queries;
    while (low < high) {
        int middle = low + (high - low) / 2;
        if (nt__keys_seen(op, sequence, middle).first > key) high = middle;
        else low = middle + 1;
    }
    return {nt__row_at(op.key_offset + key, op.query_offset, op.queries), low};
}

/* A block's job: the rows that it owns, either queries or keys, and the span of the other kind that they attend
 * with. */
struct nt__attn_job {
    size_t sequence;
    int head, kv_head; /* for keys, `head` is the first of the query heads that read them */
    int first, rows;
    nt__span others;
};

enum nt__attention_side { NT__QUERIES, NT__KEYS };

static size_t nt__attn_job_count(const nt__attention_op *op, nt__attention_side side, size_t rows) {
    if (side == NT__QUERIES) return op->batch * op->heads * nt__ceil_div(op->queries, rows);
    return op->batch * op->kv_heads * nt__ceil_div(op->keys, rows);
}

NT__INLINE int nt__gqa_group_size(const nt__attention_op &op) { return (int)op.heads / (int)op.kv_heads; }

/* Finds the block's job and fills in a span for each of its ROWS rows; those past the end repeat the last.
 *
 * Blocks start roughly in order. The longest jobs (late queries, early keys) should come first, so that no long one is
 * left running alone; but only a few heads should be in flight at once, so that their rows stay in the cache. Hence
 * heads go in bundles, and the longest jobs first within each bundle. `splits` neighbouring blocks get the same job. */
template <int ROWS>
NT__INLINE nt__attn_job nt__find_attn_job(const nt__attention_op &op, nt__attention_side side, nt__span *spans,
                                          unsigned splits = 1) {
    constexpr unsigned bundle = 16;
    unsigned number = blockIdx.x / splits;
    bool queries = side == NT__QUERIES;
    unsigned heads = (unsigned)(queries ? op.heads : op.kv_heads), rows = (unsigned)(queries ? op.queries : op.keys);
    unsigned tiles = nt__ceil_div<unsigned>(rows, ROWS), earlier_heads = number / tiles / bundle * bundle;
    unsigned in_bundle = number - earlier_heads * tiles;
    unsigned bundle_heads = nt__min(bundle, (unsigned)op.batch * heads - earlier_heads);
    unsigned head = earlier_heads + in_bundle % bundle_heads, turn = in_bundle / bundle_heads;

    nt__attn_job job;
    job.sequence = head / heads;
    job.head = (int)(head % heads) * (queries ? 1 : nt__gqa_group_size(op));
    job.kv_head = (int)(head % heads) / (queries ? nt__gqa_group_size(op) : 1);
    job.first = (int)(queries ? tiles - 1 - turn : turn) * ROWS;
    job.rows = nt__min((int)rows - job.first, ROWS);
    if (threadIdx.x < ROWS) {
        int row = job.first + nt__min((int)threadIdx.x, job.rows - 1);
        spans[threadIdx.x] = queries ? nt__keys_seen(op, job.sequence, row) : nt__queries_seeing(op, job.sequence, row);
    }
    __syncthreads();
    job.others = {spans[0].first, spans[ROWS - 1].end};
    return job;
}

/* These four find one head of the job's sequence: in q or dq; in k, v, dk or dv; in out or d_out; in lse or delta. */
template <typename T>
NT__INLINE nt__matrix_view<T> nt__q_head(const nt__attention_op &op, const void *q, const nt__attn_job &job, int head) {
    return nt__matrix_view<T>{(T *)q, op.q_stride}.from(job.sequence * op.queries, head * op.head_dim);
}

template <typename T>
NT__INLINE nt__matrix_view<T> nt__kv_head(const nt__attention_op &op, const void *kv, const nt__attn_job &job) {
    return nt__matrix_view<T>{(T *)kv, op.kv_stride}.from(job.sequence * op.keys, job.kv_head * op.head_dim);
}

template <typename T>
NT__INLINE nt__matrix_view<T> nt__out_head(const nt__attention_op &op, const void *out, const nt__attn_job &job,
                                           int head) {
    return nt__matrix_view<T>{(T *)out, op.heads * op.head_dim}.from(job.sequence * op.queries, head * op.head_dim);
}

NT__INLINE size_t nt__lse_index(const nt__attention_op &op, const nt__attn_job &job, int head, int query) {
    return (job.sequence * op.heads + head) * op.queries + query;
}

/* Puts `hidden` wherever a column, counted from `first`, is outside its row's span. Most tiles have no such place. */
template <int M, int N>
NT__INLINE void nt__apply_mask(float (&tile)[M][N][4], const nt__span *block_spans, int first, float hidden) {
    const nt__span *spans = block_spans + 16 * M * nt__warp();
    if ((first >= spans[16 * M - 1].first) & (first + 8 * N <= spans[0].end)) return;
    int leftmost = first + nt__column_of(0, 0); /* counted from here, the thread's columns are constants */
    nt__each_value<M, N>([&](int m, int n, int i) {
        nt__span span = spans[nt__row_of(m, i)];
        int column = 8 * n + i % 2;
        bool seen = (column >= span.first - leftmost) & (column < span.end - leftmost);
        tile[m][n][i] = seen ? tile[m][n][i] : hidden;
    });
}

/* For each of a thread's rows, the largest score so far and the thread's part of the sum of 2^(score - largest). Scores
 * count in base 2, because that is the hardware's exponential. */
template <int M> struct nt__softmax_state { float largest[M][2], sum[M][2]; };

template <int M> NT__INLINE nt__softmax_state<M> nt__softmax_start() {
    nt__softmax_state<M> softmax = {};
#pragma unroll
    for (int m = 0; m < M; m++) softmax.largest[m][0] = softmax.largest[m][1] = -INFINITY;
    return softmax;
}

/* Turns a tile into the weights 2^(factor * tile - largest), with factor > 0. Where it raises a row's maximum, the
 * earlier sums are rescaled to match. */
template <int M, int N, int W>
NT__INLINE void nt__softmax_step(nt__softmax_state<M> &softmax, float (&tile)[M][N][4], float factor,
                                 float (&out)[M][W][4]) {
#pragma unroll
    for (int row = 0; row < 2 * M; row++) {
        int m = row / 2, half = row % 2;
        float top = -INFINITY;
#pragma unroll
        for (int j = 0; j < 2 * N; j++) top = fmaxf(top, tile[m][j / 2][2 * half + j % 2]);
        float largest = fmaxf(softmax.largest[m][half], factor * nt__warp_reduce<4>(top, nt__max_fn()));
        float shift = nt__softmax_shift(largest), shrink = nt__exp2(softmax.largest[m][half] - shift), sum = 0;
#pragma unroll
        for (int j = 0; j < 2 * N; j++) {
            float &value = tile[m][j / 2][2 * half + j % 2];
            value = nt__exp2(factor * value - shift);
            sum += value;
        }
#pragma unroll
        for (int j = 0; j < 2 * W; j++) out[m][j / 2][2 * half + j % 2] *= shrink;
        softmax.largest[m][half] = largest;
        softmax.sum[m][half] = softmax.sum[m][half] * shrink + sum;
    }
}

/* Divides each row by its sum, and stores its log-sum-exp. A row that saw nothing gets zeros and -infinity. */
template <int M, int W>
NT__INLINE void nt__softmax_finish(const nt__softmax_state<M> &softmax, float (&out)[M][W][4],
                                   const nt__attention_op &op, const nt__attn_job &job) {
#pragma unroll
    for (int row = 0; row < 2 * M; row++) {
        int m = row / 2, half = row % 2, query = nt__row_of(M * nt__warp() + m, 2 * half);
        float sum = nt__warp_reduce<4>(softmax.sum[m][half], nt__add_fn()), inverse = sum == 0 ? 0 : 1 / sum;
#pragma unroll
        for (int j = 0; j < 2 * W; j++) out[m][j / 2][2 * half + j % 2] *= inverse;
        if (query < job.rows && nt__lane() % 4 == 0)
            op.lse[nt__lse_index(op, job, job.head, job.first + query)] =
                softmax.largest[m][half] * NT__LN_2 + logf(sum);
    }
}

/* Before the backward pass: writes delta to op.scratch, laid out like lse. Eight lanes take one head of one query.
 * Whole warps loop, so that all can shuffle. */
template <typename T, int N> static __global__ void nt__delta_kernel(nt__attention_op op) {
    size_t heads = op.batch * op.queries * op.heads;
    NT__EACH_ITEM(item, nt__round_up(8 * heads, 32)) {
        size_t head = item / 8;
        float delta = 0;
        for (size_t column = item % 8 * N; head < heads && column < op.head_dim; column += 8 * N) {
            float out[N], d_out[N];
            nt__load(out, (const T *)op.out + head * op.head_dim + column);
            nt__load(d_out, (const T *)op.d_out + head * op.head_dim + column);
#pragma unroll
            for (int i = 0; i < N; i++) delta += out[i] * d_out[i];
        }
        delta = nt__warp_reduce<8>(delta, nt__add_fn());
        size_t row = head / op.heads, sequence = row / op.queries;
        if (head < heads && item % 8 == 0)
            op.scratch[(sequence * op.heads + head % op.heads) * op.queries + row % op.queries] = delta;
    }
}

/* ---- SIMT attention, for any type, alignment and GPU. It is the easier of the two to read ----
 * D is head_dim rounded up to 64, 128 or 256. Heads pass through shared memory 32 columns at a time, so 15 KB of it
 * serve every size. `own` rows are those of the block's job, and `other` rows those of the current tile. */

struct nt__simt_shared {
    nt__simt_tiles tiles;
    nt__span spans[NT__SIMT_ROWS];
};

/* tile = own other^T, of [own_rows, width] and [other_rows, width]. */
template <typename T>
NT__INLINE void nt__simt_scores(float (&tile)[1][4][4], nt__simt_tiles &tiles, nt__matrix_view<T> own, int own_rows,
                                nt__matrix_view<T> other, int other_rows, int width) {
    nt__each_value<1, 4>([&](int m, int n, int i) { tile[m][n][i] = 0; });
    for (int column = 0; column < width; column += NT__SIMT_STEP) {
        nt__simt_fill(tiles.a, own.from(0, column), false, own_rows, width - column);
        nt__simt_fill(tiles.b, other.from(0, column), false, other_rows, width - column);
        nt__simt_product(tile[0], tiles);
    }
}

/* sums += weights other, where `other` is [other_rows, width]. */
template <typename T, int W>
NT__INLINE void nt__simt_accumulate(float (&sums)[1][W][4], nt__simt_tiles &tiles, const float (&weights)[1][4][4],
                                    nt__matrix_view<T> other, int other_rows, int width) {
    nt__each_value<1, 4>(
        [&](int m, int n, int i) { tiles.a[nt__row_of(nt__warp(), i)][nt__column_of(n, i)] = weights[m][n][i]; });
#pragma unroll
    for (int column = 0; column < 8 * W; column += NT__SIMT_STEP) {
        if (column > 0 && column >= width) break;
        nt__simt_fill(tiles.b, other.from(0, column), true, width - column, other_rows);
        nt__simt_product(sums[0] + column / 8, tiles);
    }
}

template <typename T, int W>
NT__INLINE void nt__simt_store(nt__matrix_view<T> to, int rows, int width, const float (&sums)[1][W][4], float factor) {
    nt__each_value<1, W>([&](int m, int n, int i) {
        int row = nt__row_of(nt__warp(), i), column = nt__column_of(n, i);
        if (row < rows && column < width) to.at[row * to.stride + column] = nt__narrow<T>(factor * sums[m][n][i]);
    });
}

/* A score from its product, scaled and perhaps capped, and the cap's derivative. Only these kernels have the cap. */
struct nt__score {
    float value, slope;
};

/* An exact division would need more registers than the widest backward kernel has left. */
NT__INLINE nt__score nt__scaled_score(const nt__attention_op &op, float product) {
    if (!(op.softcap > 0)) return {op.scale * product, 1};
    float t = tanhf(__fdividef(op.scale * product, op.softcap));
    return {op.softcap * t, 1 - t * t};
}

/* A block takes 64 queries of one head, 16 to a warp, and walks over their keys 32 at a time. */
template <typename T, int D>
static __global__ void __launch_bounds__(NT__TILE_THREADS, 2) nt__simt_forward_kernel(nt__attention_op op) {
    nt__simt_shared &shared = *(nt__simt_shared *)nt__shared_memory();
    nt__attn_job job = nt__find_attn_job<NT__SIMT_ROWS>(op, NT__QUERIES, shared.spans);
    nt__matrix_view<T> q = nt__q_head<T>(op, op.q, job, job.head).from(job.first);
    nt__matrix_view<T> k = nt__kv_head<T>(op, op.k, job), v = nt__kv_head<T>(op, op.v, job);
    int width = (int)op.head_dim;
    nt__softmax_state<1> softmax = nt__softmax_start<1>();
    float out[1][D / 8][4] = {}, tile[1][4][4];
    for (int key = job.others.first; key < job.others.end; key += NT__SIMT_STEP) {
        nt__simt_scores(tile, shared.tiles, q, job.rows, k.from(key), job.others.end - key, width);
        nt__each_value<1, 4>([&](int m, int n, int i) { tile[m][n][i] = nt__scaled_score(op, tile[m][n][i]).value; });
        nt__apply_mask(tile, shared.spans, key, -INFINITY);
        nt__softmax_step(softmax, tile, NT__LOG2_E, out);
        nt__simt_accumulate(out, shared.tiles, tile, v.from(key), job.others.end - key, width);
    }
    nt__softmax_finish(softmax, out, op, job);
    nt__simt_store(nt__out_head<T>(op, op.out, job, job.head).from(job.first), job.rows, width, out, 1);
}

/* A thread has registers for only one wide gradient, so each of the three gets a launch of its own. */
enum nt__attention_grad { NT__DQ, NT__DK, NT__DV };

/* Adds to `sums` what one query head and the tile from `first` on give to the job's gradient. Queries and keys swap
 * their roles between dQ and the other two, and so do dO and V. */
template <typename T, int W>
NT__INLINE void nt__simt_backward_step(float (&sums)[1][W][4], const nt__attention_op &op, nt__attention_grad which,
                                       const nt__attn_job &job, int head, int first) {
    nt__simt_shared &shared = *(nt__simt_shared *)nt__shared_memory();
    bool dq = which == NT__DQ;
    int width = (int)op.head_dim, others = job.others.end - first;
    int query = dq ? job.first : first, key = dq ? first : job.first, queries = dq ? job.rows : others;
    nt__matrix_view<T> q = nt__q_head<T>(op, op.q, job, head).from(query), k = nt__kv_head<T>(op, op.k, job).from(key);
    nt__matrix_view<T> d_out = nt__out_head<T>(op, op.d_out, job, head).from(query);
    auto of_query = [&](const float *statistic, int n, int i) {
        int index = dq ? nt__row_of(nt__warp(), i) : nt__column_of(n, i);
        return statistic[nt__lse_index(op, job, head, query) + nt__min(index, queries - 1)];
    };

    float tile[1][4][4], dp[1][4][4];
    nt__simt_scores(tile, shared.tiles, dq ? q : k, job.rows, dq ? k : q, others, width);
    nt__each_value<1, 4>([&](int m, int n, int i) {
        nt__score score = nt__scaled_score(op, tile[m][n][i]);
        tile[m][n][i] = nt__exp2((score.value - of_query(op.lse, n, i)) * NT__LOG2_E);
        if (which != NT__DV) tile[m][n][i] *= score.slope;
    });
    if (which != NT__DV) {
        nt__matrix_view<T> v = nt__kv_head<T>(op, op.v, job).from(key);
        nt__simt_scores(dp, shared.tiles, dq ? d_out : v, job.rows, dq ? v : d_out, others, width);
        nt__each_value<1, 4>([&](int m, int n, int i) { tile[m][n][i] *= dp[m][n][i] - of_query(op.scratch, n, i); });
    }
    nt__apply_mask(tile, shared.spans, first, 0);
    nt__matrix_view<T> of_queries = which == NT__DK ? q : d_out;
    nt__simt_accumulate(sums, shared.tiles, tile, dq ? k : of_queries, others, width);
}

/* For dQ a block takes 64 queries of one head. For dK or dV it takes 64 keys, and walks over the queries of every head
 * that reads them. */
template <typename T, int D>
static __global__ void __launch_bounds__(NT__TILE_THREADS, 2)
    nt__simt_backward_kernel(nt__attention_op op, nt__attention_grad which) {
    nt__simt_shared &shared = *(nt__simt_shared *)nt__shared_memory();
    nt__attn_job job = nt__find_attn_job<NT__SIMT_ROWS>(op, which == NT__DQ ? NT__QUERIES : NT__KEYS, shared.spans);
    int heads = which == NT__DQ ? 1 : nt__gqa_group_size(op);
    float sums[1][D / 8][4] = {};
    for (int head = job.head; head < job.head + heads; head++) {
        for (int first = job.others.first; first < job.others.end; first += NT__SIMT_STEP)
            nt__simt_backward_step<T>(sums, op, which, job, head, first);
    }
    nt__matrix_view<T> to = which == NT__DQ ? nt__q_head<T>(op, op.dq, job, job.head)
                                            : nt__kv_head<T>(op, which == NT__DK ? op.dk : op.dv, job);
    nt__simt_store(to.from(job.first), job.rows, (int)op.head_dim, sums, which == NT__DV ? 1 : op.scale);
}

template <typename T, int D> static void nt__simt_attention(nt__cuda *cuda, const nt__attention_op *op, nt__pass pass) {
    nt__launch_dims by_queries = {nt__attn_job_count(op, NT__QUERIES, NT__SIMT_ROWS), NT__TILE_THREADS,
                                  sizeof(nt__simt_shared)};
    nt__launch_dims by_keys = {nt__attn_job_count(op, NT__KEYS, NT__SIMT_ROWS), NT__TILE_THREADS,
                               sizeof(nt__simt_shared)};
    if (pass == NT__FORWARD) {
        nt__launch(cuda, &nt__simt_forward_kernel<T, D>, by_queries, *op);
    } else {
        nt__launch(cuda, &nt__simt_backward_kernel<T, D>, by_queries, *op, NT__DQ);
        nt__launch(cuda, &nt__simt_backward_kernel<T, D>, by_keys, *op, NT__DK);
        nt__launch(cuda, &nt__simt_backward_kernel<T, D>, by_keys, *op, NT__DV);
    }
}

/* ---- Tensor-core attention, for 16-bit types and a head_dim D of 64 or 128, from sm_80 on ----
 * It has the same steps as SIMT attention. Each warp owns 16 M rows and each step takes 8 N others. A larger M reuses
 * each operand from shared memory more often, and the limit is a thread's 255 registers. Tiles are double-buffered with
 * asynchronous copies. Above each kernel, a struct lays out its shared memory. */

/* Rows of D 16-bit values in shared memory, in chunks of 16 bytes. ldmatrix reads the same chunk of eight rows at once,
 * and those would all lie in the same banks. So the tile is swizzled: row r keeps chunk c at position c ^ (r % 8). */
template <int ROWS, int D> struct nt__flash_tile {
    uint4 chunks[ROWS * D / 8];

    /* The chunk at (row + lane_row, chunk + lane_chunk), where row is a multiple of 8 and the two chunk numbers have no
     * bit in common. Spelt so, all that varies by lane takes few registers, and the rest is a constant offset. */
    __device__ __forceinline__ uint4 *at(int row, int chunk, int lane_row, int lane_chunk) {
        int of_lane = lane_row * (D / 8) + (lane_chunk ^ (lane_row % 8));
        return chunks + (of_lane ^ (chunk % 8)) + (row * (D / 8) + chunk / 8 * 8);
    }
};

/* The block starts to copy `rows` rows into a tile, and zeros after them. */
template <typename T, int ROWS, int D>
NT__INLINE void nt__flash_load(nt__flash_tile<ROWS, D> &tile, nt__matrix_view<T> from, int rows) {
    constexpr int at_once = NT__TILE_THREADS / (D / 8);
    int own_row = (int)threadIdx.x / (D / 8), chunk = (int)threadIdx.x % (D / 8);
    const T *source = from.at + own_row * from.stride + 8 * chunk;
#pragma unroll
    for (int row = 0; row < ROWS; row += at_once, source += at_once * from.stride) {
        bool valid = own_row < rows - row;
        nt__copy_async(tile.at(row, 0, own_row, chunk), valid ? source : from.at, valid);
    }
    nt__copy_commit();
}

/* After this, every thread's copies have arrived, and no warp still reads the previous tiles. */
NT__INLINE void nt__flash_wait() {
    nt__copy_wait<0>();
    __syncthreads();
}

/* tile = own other^T, for the warp's rows of `own`. */
template <typename T, int M, int N, int D>
NT__INLINE void nt__flash_scores(float (&tile)[M][N][4], nt__flash_tile<64 * M, D> &own,
                                 nt__flash_tile<8 * N, D> &other) {
    int lane = nt__lane(), own_row = 16 * M * nt__warp() + lane % 16;
    nt__each_value<M, N>([&](int m, int n, int i) { tile[m][n][i] = 0; });
    /* Fully unrolled for a large tile, the compiler loads so far ahead that it runs out of registers. */
#pragma unroll(N > 4 ? 4 : D / 16)
    for (int chunk = 0; chunk < D / 8; chunk += 2) {
        uint32_t a[M][4], b[4];
#pragma unroll
        for (int m = 0; m < M; m++) nt__ldmatrix(a[m], own.at(16 * m, chunk, own_row, lane / 16));
#pragma unroll
        for (int n = 0; n < N; n += 2) {
            nt__ldmatrix(b, other.at(8 * n, chunk, lane % 8 + lane / 16 * 8, lane / 8 % 2));
#pragma unroll
            for (int m = 0; m < M; m++) {
                nt__mma<T>(tile[m][n], a[m], b[0], b[1]);
                nt__mma<T>(tile[m][n + 1], a[m], b[2], b[3]);
            }
        }
    }
}

/* sums += weights other. Two neighbouring results, rounded to T, have just the layout of a left operand, so the weights
 * never leave the registers. */
template <typename T, int M, int N, int D>
NT__INLINE void nt__flash_accumulate(float (&sums)[M][D / 8][4], const float (&weights)[M][N][4],
                                     nt__flash_tile<8 * N, D> &other) {
    int lane = nt__lane();
#pragma unroll
    for (int n = 0; n < N; n += 2) {
        uint32_t a[M][4], b[4];
        nt__each_value<M, 1>([&](int m, int, int r) {
            const float *pair = &weights[m][n + r / 2][2 * (r % 2)];
            a[m][r] = nt__pack2<T>(pair[0], pair[1]);
        });
#pragma unroll
        for (int chunk = 0; chunk < D / 8; chunk += 2) {
            nt__ldmatrix_trans(b, other.at(8 * n, chunk, lane % 16, lane / 16));
#pragma unroll
            for (int m = 0; m < M; m++) {
                nt__mma<T>(sums[m][chunk], a[m], b[0], b[1]);
                nt__mma<T>(sums[m][chunk + 1], a[m], b[2], b[3]);
            }
        }
    }
}

/* Stores factor * sums. Each warp first lays its rows out in `tile`, which is no longer needed, so that it can write
 * them 16 bytes a lane. */
template <typename T, int M, int D>
NT__INLINE void nt__flash_store(nt__matrix_view<T> to, int rows, const float (&sums)[M][D / 8][4], float factor,
                                nt__flash_tile<64 * M, D> &tile) {
    int lane = nt__lane(), first = 16 * M * nt__warp();
    __syncwarp(); /* only this warp has read these rows */
    nt__each_value<M, D / 8>([&](int m, int n, int i) {
        if (i % 2) return;
        uint32_t *pairs = (uint32_t *)tile.at(16 * m + 4 * i, n, first + lane / 4, 0);
        pairs[lane % 4] = nt__pack2<T>(factor * sums[m][n][i], factor * sums[m][n][i + 1]);
    });
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 16 * M * (D / 8); i += 32) {
        int row = first + (i + lane) / (D / 8), chunk = lane % (D / 8);
        if (row < rows) *(uint4 *)to.from(row, 8 * chunk).at = *tile.at(0, 0, row, chunk);
    }
}

/* Moves the job to shared memory, where it takes no registers between its uses. */
NT__INLINE const nt__attn_job &nt__job_to_shared(nt__attn_job &place, const nt__attn_job &job) {
    if (threadIdx.x == 0) place = job;
    __syncthreads();
    return place;
}

template <int D> struct nt__flash_forward {
    static constexpr int M = 2, N = 8, ROWS = 64 * M, STEP = 8 * N;
    nt__flash_tile<ROWS, D> q;
    nt__flash_tile<STEP, D> k, v;
    nt__span spans[ROWS];
    nt__attn_job job;
};

/* A block takes 128 queries of one head, and walks over their keys 64 at a time. V arrives while K is in use, and the
 * next K while V is. */
template <typename T, int D>
static __global__ void __launch_bounds__(NT__TILE_THREADS) nt__flash_forward_kernel(nt__attention_op op) {
    using Shared = nt__flash_forward<D>;
    constexpr int M = Shared::M, N = Shared::N, STEP = Shared::STEP;
    Shared &shared = *(Shared *)nt__shared_memory();
    const nt__attn_job &job =
        nt__job_to_shared(shared.job, nt__find_attn_job<Shared::ROWS>(op, NT__QUERIES, shared.spans));
    int key = job.others.first, end = job.others.end;
    if (key < end) {
        nt__flash_load(shared.q, nt__q_head<T>(op, op.q, job, job.head).from(job.first), job.rows);
        nt__flash_load(shared.k, nt__kv_head<T>(op, op.k, job).from(key), end - key);
    }
    nt__softmax_state<M> softmax = nt__softmax_start<M>();
    float out[M][D / 8][4] = {}, tile[M][N][4];
    while (key < end) {
        nt__flash_wait();
        nt__flash_load(shared.v, nt__kv_head<T>(op, op.v, job).from(key), end - key);
        nt__flash_scores<T>(tile, shared.q, shared.k);
        nt__apply_mask(tile, shared.spans, key, -INFINITY);
        nt__softmax_step(softmax, tile, op.scale * NT__LOG2_E, out);

        nt__flash_wait();
        key += STEP;
        if (key < end) nt__flash_load(shared.k, nt__kv_head<T>(op, op.k, job).from(key), end - key);
        nt__flash_accumulate<T>(out, tile, shared.v);
    }
    nt__softmax_finish(softmax, out, op, job);
    nt__flash_store(nt__out_head<T>(op, op.out, job, job.head).from(job.first), job.rows, out, 1, shared.q);
}

/* At D = 128 this is 81 KB, and two blocks fit on an A100's multiprocessor to the byte, with no space for the job. */
template <int D> struct nt__flash_dq {
    static constexpr int M = 2, N = D == 64 ? 8 : 4, ROWS = 64 * M, STEP = 8 * N;
    nt__flash_tile<ROWS, D> q, d_out;
    nt__flash_tile<STEP, D> k, v;
    nt__span spans[ROWS];
};

/* A block makes dQ for 128 queries of one head, and walks over their keys. K arrives while V is in use, and the next V
 * while K is. */
template <typename T, int D>
static __global__ void __launch_bounds__(NT__TILE_THREADS) nt__flash_dq_kernel(nt__attention_op op) {
    using Shared = nt__flash_dq<D>;
    constexpr int M = Shared::M, N = Shared::N, STEP = Shared::STEP;
    Shared &shared = *(Shared *)nt__shared_memory();
    nt__attn_job job = nt__find_attn_job<Shared::ROWS>(op, NT__QUERIES, shared.spans);
    nt__matrix_view<T> k = nt__kv_head<T>(op, op.k, job), v = nt__kv_head<T>(op, op.v, job);
    int key = job.others.first, end = job.others.end;
    if (key < end) {
        nt__flash_load(shared.q, nt__q_head<T>(op, op.q, job, job.head).from(job.first), job.rows);
        nt__flash_load(shared.d_out, nt__out_head<T>(op, op.d_out, job, job.head).from(job.first), job.rows);
        nt__flash_load(shared.v, v.from(key), end - key);
    }
    float lse[M][2], delta[M][2], factor = op.scale * NT__LOG2_E;
#pragma unroll
    for (int row = 0; row < 2 * M; row++) {
        int query = nt__min(nt__row_of(M * nt__warp() + row / 2, 2 * (row % 2)), job.rows - 1);
        size_t at = nt__lse_index(op, job, job.head, job.first + query);
        lse[row / 2][row % 2] = op.lse[at] * NT__LOG2_E;
        delta[row / 2][row % 2] = op.scratch[at];
    }
    float dq[M][D / 8][4] = {}, tile[M][N][4], dp[M][N][4];
    for (; key < end; key += STEP) {
        nt__flash_wait();
        nt__flash_load(shared.k, k.from(key), end - key);
        nt__flash_scores<T>(dp, shared.d_out, shared.v);

        nt__flash_wait();
        if (key + STEP < end) nt__flash_load(shared.v, v.from(key + STEP), end - key - STEP);
        nt__flash_scores<T>(tile, shared.q, shared.k);
        nt__each_value<M, N>([&](int m, int n, int i) {
            tile[m][n][i] = nt__exp2(factor * tile[m][n][i] - lse[m][i / 2]) * (dp[m][n][i] - delta[m][i / 2]);
        });
        nt__apply_mask(tile, shared.spans, key, 0);
        nt__flash_accumulate<T>(dq, tile, shared.k);
    }
    nt__flash_store(nt__q_head<T>(op, op.dq, job, job.head).from(job.first), job.rows, dq, op.scale, shared.q);
}

template <int D> struct nt__flash_dkv {
    static constexpr int M = D == 64 ? 2 : 1, N = 4, ROWS = 64 * M, STEP = 8 * N;
    nt__flash_tile<ROWS, D> k, v;
    struct Queries {
        nt__flash_tile<STEP, D> q, d_out;
        float statistics[2 * STEP]; /* lse in base 2, then delta */
    } buffers[2];
    nt__span spans[ROWS];
    nt__attn_job job;
};

/* Starts to load the queries from `query` on. Their statistics may be unaligned, so they go through a register: the
 * result belongs in statistics[threadIdx.x], and storing it late hides the load's latency. */
template <typename T, int D>
NT__INLINE float nt__flash_load_queries(typename nt__flash_dkv<D>::Queries &buffer, const nt__attention_op &op,
                                        const nt__attn_job &job, int head, int query) {
    constexpr int STEP = nt__flash_dkv<D>::STEP;
    int rows = job.others.end - query, thread = (int)threadIdx.x;
    nt__flash_load(buffer.q, nt__q_head<T>(op, op.q, job, head).from(query), rows);
    nt__flash_load(buffer.d_out, nt__out_head<T>(op, op.d_out, job, head).from(query), rows);
    if (thread >= 2 * STEP || thread % STEP >= rows) return 0;
    return (thread < STEP ? op.lse : op.scratch)[nt__lse_index(op, job, head, query + thread % STEP)];
}

/* With few kv heads there are too few dK and dV jobs to fill a GPU. Then each is split among `count` blocks, which take
 * its steps in turn, as in split-K. They leave their sums in fp32, and a second kernel adds those in a fixed order. */
struct nt__dkv_splits {
    int count;
    float *sums; /* [count, 2, batch * keys, kv_heads * head_dim]: dK, then dV */
};

NT__HOST_DEVICE size_t nt__kv_values(const nt__attention_op &op) {
    return op.batch * op.keys * op.kv_heads * op.head_dim;
}

template <int M, int W>
NT__INLINE void nt__store_split(float *to, const nt__attention_op &op, const nt__attn_job &job,
                                const float (&sums)[M][W][4], float factor) {
    nt__matrix_view<float> all = {to, op.kv_heads * op.head_dim};
    nt__matrix_view<float> own = all.from(job.sequence * op.keys + job.first, job.kv_head * op.head_dim);
    nt__each_value<M, W>([&](int m, int n, int i) {
        int row = nt__row_of(M * nt__warp() + m, i);
        if (i % 2 || row >= job.rows) return;
        *(float2 *)own.from(row, nt__column_of(n, i)).at = float2{factor * sums[m][n][i], factor * sums[m][n][i + 1]};
    });
}

/* A thread adds up the splits of 8 values of dK or dV. */
template <typename T> static __global__ void nt__reduce_splits_kernel(nt__attention_op op, nt__dkv_splits splits) {
    size_t values = nt__kv_values(op), width = op.kv_heads * op.head_dim;
    NT__EACH_ITEM(item, 2 * values / 8) {
        float sums[8] = {}, split[8];
        for (int i = 0; i < splits.count; i++) {
            nt__load(split, splits.sums + 2 * values * i + 8 * item);
            nt__add_pack(sums, split);
        }
        bool dv = 8 * item >= values;
        size_t at = 8 * item - (dv ? values : 0);
        nt__store((T *)(dv ? op.dv : op.dk) + at / width * op.kv_stride + at % width, sums);
    }
}

/* A block makes dK and dV for 64 or 128 keys, and walks over the queries of every head that reads them. Tiles here are
 * transposed: a row is a key, and a column a query. Q and dO are each needed twice a step, so there are two buffers for
 * both. */
template <typename T, int D>
static __global__ void __launch_bounds__(NT__TILE_THREADS)
    nt__flash_dkv_kernel(nt__attention_op op, nt__dkv_splits splits) {
    using Shared = nt__flash_dkv<D>;
    constexpr int M = Shared::M, N = Shared::N, STEP = Shared::STEP;
    Shared &shared = *(Shared *)nt__shared_memory();
    nt__attn_job taken = nt__find_attn_job<Shared::ROWS>(op, NT__KEYS, shared.spans, splits.count);
    taken.others.first += (int)(blockIdx.x % splits.count) * STEP;
    const nt__attn_job &job = nt__job_to_shared(shared.job, taken);
    int head = job.head, query = job.others.first;
    int end_head = query < job.others.end ? head + nt__gqa_group_size(op) : head;
    float statistic = 0, factor = op.scale * NT__LOG2_E;
    if (head < end_head) {
        nt__flash_load(shared.k, nt__kv_head<T>(op, op.k, job).from(job.first), job.rows);
        nt__flash_load(shared.v, nt__kv_head<T>(op, op.v, job).from(job.first), job.rows);
        statistic = nt__flash_load_queries<T, D>(shared.buffers[0], op, job, head, query);
    }
    float dk[M][D / 8][4] = {}, dv[M][D / 8][4] = {}, tile[M][N][4], dp[M][N][4];
    for (int turn = 0; head < end_head; turn ^= 1) {
        typename Shared::Queries &now = shared.buffers[turn];
        if (threadIdx.x < 2 * STEP) now.statistics[threadIdx.x] = statistic * (threadIdx.x < STEP ? NT__LOG2_E : 1);
        nt__flash_wait();
        int first = query;
        query += splits.count * STEP;
        if (query >= job.others.end) {
            query = job.others.first;
            head++;
        }
        if (head < end_head) statistic = nt__flash_load_queries<T, D>(shared.buffers[turn ^ 1], op, job, head, query);

        nt__flash_scores<T>(tile, shared.k, now.q);
        nt__each_value<M, N>([&](int m, int n, int i) {
            tile[m][n][i] = nt__exp2(factor * tile[m][n][i] - now.statistics[nt__column_of(n, i)]);
        });
        nt__apply_mask(tile, shared.spans, first, 0);
        nt__flash_accumulate<T>(dv, tile, now.d_out);
        nt__flash_scores<T>(dp, shared.v, now.d_out);
        nt__each_value<M, N>(
            [&](int m, int n, int i) { tile[m][n][i] *= dp[m][n][i] - now.statistics[STEP + nt__column_of(n, i)]; });
        nt__flash_accumulate<T>(dk, tile, now.q);
    }
    if (splits.count > 1) {
        float *sums = splits.sums + blockIdx.x % splits.count * 2 * nt__kv_values(op);
        nt__store_split(sums, op, job, dk, op.scale);
        nt__store_split(sums + nt__kv_values(op), op, job, dv, 1);
        return;
    }
    nt__flash_store(nt__kv_head<T>(op, op.dk, job).from(job.first), job.rows, dk, op.scale, shared.k);
    nt__flash_store(nt__kv_head<T>(op, op.dv, job).from(job.first), job.rows, dv, 1, shared.v);
}

template <typename Shared> static nt__launch_dims nt__flash_grid(const nt__attention_op *op, nt__attention_side side) {
    static_assert(sizeof(Shared) <= 99 << 10, "a block on sm_86 or sm_89 gets no more shared memory than this");
    return {nt__attn_job_count(op, side, Shared::ROWS), NT__TILE_THREADS, sizeof(Shared)};
}

/* Chooses the number of splits of each dK and dV job. A multiprocessor has registers for two blocks, but on some GPUs
 * shared memory for only one; CUDA keeps 1 KB of that for each. Under a causal mask the longest job is twice the
 * average, so with twice the blocks that the GPU holds at once, none runs longer than an even share of the work. But a
 * block needs 128 queries to be worth launching. */
static nt__dkv_splits nt__choose_splits(const nt__cuda *cuda, const nt__attention_op *op, nt__launch_dims jobs,
                                        size_t step) {
    if (jobs.blocks == 0) return {1, NULL};
    size_t resident = 2 * (jobs.shared_bytes + 1024) <= cuda->shared_bytes ? 2 : 1;
    size_t wanted = nt__ceil_div(2 * resident * (size_t)cuda->multiprocessors, jobs.blocks);
    size_t useful = nt__min(op->heads / op->kv_heads * op->queries / 128, op->queries / step);
    size_t fit = NT__SCRATCH_BYTES / (2 * nt__kv_values(*op) * sizeof(float));
    size_t count = nt__min(wanted, nt__min(useful, fit));
    return {count > 1 ? (int)count : 1, (float *)cuda->scratch};
}

template <typename T, int D>
static void nt__flash_attention(nt__cuda *cuda, const nt__attention_op *op, nt__pass pass) {
    if (pass == NT__FORWARD) {
        nt__launch(cuda, &nt__flash_forward_kernel<T, D>, nt__flash_grid<nt__flash_forward<D>>(op, NT__QUERIES), *op);
        return;
    }
    nt__launch(cuda, &nt__flash_dq_kernel<T, D>, nt__flash_grid<nt__flash_dq<D>>(op, NT__QUERIES), *op);
    nt__launch_dims grid = nt__flash_grid<nt__flash_dkv<D>>(op, NT__KEYS);
    nt__dkv_splits splits = nt__choose_splits(cuda, op, grid, nt__flash_dkv<D>::STEP);
    grid.blocks *= splits.count;
    nt__launch(cuda, &nt__flash_dkv_kernel<T, D>, grid, *op, splits);
    if (splits.count > 1)
        nt__launch(cuda, &nt__reduce_splits_kernel<T>, nt__item_grid(2 * nt__kv_values(*op) / 8), *op, splits);
}

/* ==== [cudnn] ========================================================================================================
 * Attention through cuDNN's fused kernels, for the shapes that have passed the trial in [cuda-attention-dispatch].
 *
 * cuDNN gets attention as a graph of small operations over tensors of [batch, heads, rows, columns]. It recognises the
 * pattern as a whole, and compiles a plan for it that never stores the tensors marked as virtual. The graphs below must
 * stay just as they are: an equivalent one that is written differently gets a worse kernel, or none. They have nothing
 * to do with [cuda-graphs].
 *
 * Document masks use cuDNN's packed or "ragged" layout. There its batch is a number of slots, each for one document,
 * and tables on the device say where each document starts and how long it is. */

/* The toolkit does not include cudnn.h, so we declare what we use of version 9. All its objects are descriptors, which
 * are created, given attributes and finalized. Statuses and the constants below are enums there. */
#define NT__CUDNN_FUNCTIONS(X)                                                                                      \
    X(size_t, GetCudartVersion, (void))                                                                             \
    X(size_t, GetVersion, (void))                                                                                   \
    X(const char *, GetErrorString, (int status))                                                                   \
    X(int, Create, (void **handle))                                                                                 \
    X(int, Destroy, (void *handle))                                                                                 \
    X(int, SetStream, (void *handle, cudaStream_t))                                                                 \
    X(int, BackendCreateDescriptor, (int kind, void **descriptor))                                                  \
    X(int, BackendDestroyDescriptor, (void *descriptor))                                                            \
    X(int, BackendSetAttribute, (void *descriptor, int name, int type, int64_t count, const void *values))          \
    X(int, BackendGetAttribute, (void *descriptor, int name, int type, int64_t capacity, int64_t *count, void *to)) \
    X(int, BackendFinalize, (void *descriptor))                                                                     \
    X(int, BackendExecute, (void *handle, void *plan, void *pack))

/* clang-format off */
namespace nt__dnn {
enum Kind { POINTWISE = 0, ENGINE = 2, CONFIG = 3, HEURISTIC = 4, PLAN = 5, KNOB = 7, POINTWISE_OP = 13, GRAPH = 15,
            PACK = 16, TENSOR = 17, MATMUL = 18, MATMUL_OP = 19, REDUCTION = 21, REDUCTION_OP = 22, RESHAPE_OP = 31 };
enum Name { POINTWISE_MODE = 0, POINTWISE_MATH = 1, POINTWISE_AXIS = 9,
            HEURISTIC_MODE = 200, HEURISTIC_GRAPH = 201, HEURISTIC_RESULTS = 202,
            CONFIG_ENGINE = 300, CONFIG_KNOBS = 302, CONFIG_WORKSPACE = 303,
            PLAN_HANDLE = 400, PLAN_CONFIG = 401, PLAN_WORKSPACE = 402, KNOB_KIND = 600, KNOB_VALUE = 601,
            POINTWISE_HOW = 750, POINTWISE_X = 751, POINTWISE_B = 752, POINTWISE_Y = 753, POINTWISE_T = 758,
            GRAPH_HANDLE = 800, GRAPH_OPS = 801,
            TENSOR_ALIGNMENT = 900, TENSOR_TYPE = 901, TENSOR_SIZES = 902, TENSOR_STRIDES = 903, TENSOR_ID = 906,
            TENSOR_IS_VIRTUAL = 907, TENSOR_IS_BY_VALUE = 908, TENSOR_OFFSETS = 913,
            PACK_IDS = 1000, PACK_POINTERS = 1001, PACK_WORKSPACE = 1003,
            ENGINE_GRAPH = 1300, ENGINE_NUMBER = 1301, ENGINE_NOTES = 1303,
            MATMUL_MATH = 1500, MATMUL_A = 1520, MATMUL_B = 1521, MATMUL_C = 1522, MATMUL_HOW = 1523,
            MATMUL_M = 1525, MATMUL_N = 1526, MATMUL_K = 1527,
            REDUCTION_OPERATOR = 1600, REDUCTION_MATH = 1601, REDUCTION_X = 1610, REDUCTION_Y = 1611,
            REDUCTION_HOW = 1612, RESHAPE_X = 2200, RESHAPE_Y = 2201 };
enum Holds { A_HANDLE = 0, A_DATA_TYPE = 1, A_BOOL = 2, AN_INT64 = 3, A_POINTER = 6, A_HEURISTIC_MODE = 8,
             A_KNOB_KIND = 9, A_NOTE = 11, A_MODE = 14, A_DESCRIPTOR = 15, AN_OPERATOR = 18 };
enum Data { F32 = 0, F16 = 2, INT32 = 4, BF16 = 9, INT64 = 10, BOOL = 11 };
enum Mode { ADD = 0, MUL = 1, DIV = 6, SUB = 9, EXP = 13, LOG = 15, IDENTITY = 21, AT_LEAST = 303, BELOW = 304,
            AND = 400, INDEX = 501, SELECT = 601 };
enum Operator { SUM = 0, MAX = 3 };
enum { HEURISTIC_A = 3, NOTE_NONDETERMINISTIC = 4, KNOB_STAGES = 14, KNOB_KERNEL = 24 };
/* Our own numbers for the tensors that are in memory. The last three are single floats on the host. */
enum Id { VIRTUAL, Q, K, V, OUT, LSE, D_OUT, DQ, DK, DV, DELTA, DQ_SUMS, HEADS_DK, HEADS_DV, QUERY_LENGTHS, KEY_LENGTHS,
          Q_OFFSETS, KV_OFFSETS, OUT_OFFSETS, LSE_OFFSETS, SCALE, ONE, MINUS_INFINITY, IDS };
} // namespace nt__dnn
/* clang-format on */

struct nt__cudnn_attribute {
    nt__dnn::Name name;
    nt__dnn::Holds holds;
    const void *values;
    int64_t count = 1; /* 0 leaves it out */
};

/* One direction of one shape. Its plan takes a slice of `batch` sequences or documents, and `kv_heads`, at a time. */
struct nt__cudnn_graph {
    struct nt__cudnn *cudnn;
    nt__attention_op whole; /* of its pointers, only whether `doc_starts` is NULL means anything */
    size_t batch, kv_heads;
    nt__pass pass;
    bool names_engine; /* rather than ask cuDNN's heuristic */
    void *descriptors[160], *operations[40], *plan;
    void *shared[nt__dnn::IDS]; /* the tensors that several operations name */
    int64_t ids[nt__dnn::IDS];
    int descriptor_count, operation_count, id_count;
    int status; /* the first failure in describing it */
    nt__cudnn_graph *next;
};

struct nt__cudnn {
    void *library, *handle;
#define NT__DECLARE(result, name, parameters) result(*name) parameters;
    NT__CUDNN_FUNCTIONS(NT__DECLARE)
#undef NT__DECLARE
    nt__cudnn_graph *graphs; /* those that are in use */
};

static int nt__set_and_finalize(const nt__cudnn *cudnn, void *descriptor,
                                std::initializer_list<nt__cudnn_attribute> all) {
    for (const nt__cudnn_attribute &a : all) {
        int status = a.count ? cudnn->BackendSetAttribute(descriptor, a.name, a.holds, a.count, a.values) : 0;
        if (status) return status;
    }
    return cudnn->BackendFinalize(descriptor);
}

/* A descriptor that lives as long as the graph. One with no attributes is for cuDNN to fill in. */
static void *nt__descriptor(nt__cudnn_graph *g, nt__dnn::Kind kind,
                            std::initializer_list<nt__cudnn_attribute> attributes = {}) {
    void *descriptor = NULL;
    if (!g->status) g->status = g->cudnn->BackendCreateDescriptor(kind, &descriptor);
    if (g->status) return NULL;
    g->descriptors[g->descriptor_count++] = descriptor;
    if (attributes.size()) g->status = nt__set_and_finalize(g->cudnn, descriptor, attributes);
    return descriptor;
}

static void nt__cudnn_clear_graph(nt__cudnn_graph *g) {
    if (g->plan) g->cudnn->BackendDestroyDescriptor(g->plan);
    while (g->descriptor_count) g->cudnn->BackendDestroyDescriptor(g->descriptors[--g->descriptor_count]);
    g->plan = NULL;
    memset(g->shared, 0, sizeof g->shared);
    g->operation_count = g->id_count = g->status = 0;
}

static void nt__cudnn_free_graph(nt__cudnn_graph *g) {
    if (g) nt__cudnn_clear_graph(g);
    free(g);
}

static void nt__cudnn_close(nt__cudnn *cudnn) {
    if (!cudnn) return;
    while (nt__cudnn_graph *g = cudnn->graphs) {
        cudnn->graphs = g->next;
        nt__cudnn_free_graph(g);
    }
    if (cudnn->handle) cudnn->Destroy(cudnn->handle);
    if (cudnn->library) dlclose(cudnn->library);
    free(cudnn);
}

/* ---- Tensors and operations ---- */

namespace nt__dnn {

struct Layout {
    int64_t sizes[4], strides[4];
    Id offsets; /* in the packed layout, the table of where each document starts; else VIRTUAL */
};

struct Tensor {
    void *descriptor;
    Layout layout;
};

static Layout dense(int64_t batch, int64_t heads, int64_t rows, int64_t columns) {
    return {{batch, heads, rows, columns}, {heads * rows * columns, rows * columns, columns, 1}, VIRTUAL};
}

static Layout dense(const Layout &like, int64_t columns) {
    return dense(like.sizes[0], like.sizes[1], like.sizes[2], columns);
}

/* As the model keeps them: a row for each token, with its heads side by side. */
static Layout by_token(const nt__cudnn_graph *g, size_t heads, size_t head_dim, size_t stride, Id offsets) {
    int64_t rows = (int64_t)g->whole.queries, columns = (int64_t)head_dim;
    return {{(int64_t)g->batch, (int64_t)heads, rows, columns},
            {rows * (int64_t)stride, columns, (int64_t)stride, 1},
            g->whole.doc_starts ? offsets : VIRTUAL};
}

static Layout transposed(Layout x) {
    std::swap(x.sizes[2], x.sizes[3]);
    std::swap(x.strides[2], x.strides[3]);
    return x;
}

/* An attribute that names another descriptor, and is left out if that is NULL. */
static nt__cudnn_attribute port(Name name, void *const &descriptor) {
    return {name, A_DESCRIPTOR, &descriptor, !!descriptor};
}

static Tensor column(nt__cudnn_graph *g, Id id);

/* A tensor with an id lies in memory, and is given its address when the graph runs. Any other is virtual. */
static Tensor tensor(nt__cudnn_graph *g, Layout layout, Data type = F32, Id id = VIRTUAL) {
    void *offsets = layout.offsets ? column(g, layout.offsets).descriptor : NULL;
    int64_t number = id ? id : IDS + g->descriptor_count, alignment = 16;
    bool is_virtual = id == VIRTUAL, by_value = id >= SCALE;
    if (id) g->ids[g->id_count++] = id;
    return {nt__descriptor(g, TENSOR,
                           {{TENSOR_TYPE, A_DATA_TYPE, &type},
                            {TENSOR_SIZES, AN_INT64, layout.sizes, 4},
                            {TENSOR_STRIDES, AN_INT64, layout.strides, 4},
                            {TENSOR_ID, AN_INT64, &number},
                            {TENSOR_ALIGNMENT, AN_INT64, &alignment},
                            {TENSOR_IS_VIRTUAL, A_BOOL, &is_virtual},
                            {TENSOR_IS_BY_VALUE, A_BOOL, &by_value},
                            port(TENSOR_OFFSETS, offsets)}),
            layout};
}

/* A table of lengths or of offsets, or a scalar. Each is described once. */
static Tensor column(nt__cudnn_graph *g, Id id) {
    bool is_scalar = id >= SCALE, has_offsets = !is_scalar && id >= Q_OFFSETS;
    Layout layout = dense(is_scalar ? 1 : (int64_t)g->batch + has_offsets, 1, 1, 1);
    if (!g->shared[id]) g->shared[id] = tensor(g, layout, is_scalar ? F32 : has_offsets ? INT64 : INT32, id).descriptor;
    return {g->shared[id], layout};
}

static Tensor like(nt__cudnn_graph *g, const Tensor &x, Data type = F32, Id id = VIRTUAL) {
    return tensor(g, dense(x.layout, x.layout.sizes[3]), type, id);
}

static void add_operation(nt__cudnn_graph *g, Kind kind, std::initializer_list<nt__cudnn_attribute> ports) {
    g->operations[g->operation_count++] = nt__descriptor(g, kind, ports);
}

/* Each of these adds an operation that writes y, and yields y. SELECT takes x where t holds, and else b. */
static Tensor pointwise(nt__cudnn_graph *g, Tensor y, Mode mode, Tensor x, Tensor b = {}, Tensor t = {},
                        int64_t axis = 0, Data math = F32) {
    void *how = nt__descriptor(g, POINTWISE,
                               {{POINTWISE_MODE, A_MODE, &mode},
                                {POINTWISE_MATH, A_DATA_TYPE, &math},
                                {POINTWISE_AXIS, AN_INT64, &axis, mode == INDEX}});
    add_operation(g, POINTWISE_OP,
                  {port(POINTWISE_HOW, how), port(POINTWISE_X, x.descriptor), port(POINTWISE_B, b.descriptor),
                   port(POINTWISE_T, t.descriptor), port(POINTWISE_Y, y.descriptor)});
    return y;
}

/* In the packed layout, which of a product's sizes are those of each document's queries or keys. */
struct Extents {
    Id m, n, k;
};
constexpr Extents OF_SCORES = {QUERY_LENGTHS, KEY_LENGTHS, VIRTUAL};
constexpr Extents OF_QUERIES = {QUERY_LENGTHS, VIRTUAL, KEY_LENGTHS};
constexpr Extents OF_KEYS = {KEY_LENGTHS, VIRTUAL, QUERY_LENGTHS};

static Tensor matmul(nt__cudnn_graph *g, Tensor y, Tensor a, Tensor b, Extents extents) {
    auto lengths = [g](Id id) { return id && g->whole.doc_starts ? column(g, id).descriptor : NULL; };
    Data math = F32;
    void *how = nt__descriptor(g, MATMUL, {{MATMUL_MATH, A_DATA_TYPE, &math}});
    void *m = lengths(extents.m), *n = lengths(extents.n), *k = lengths(extents.k);
    add_operation(g, MATMUL_OP,
                  {port(MATMUL_A, a.descriptor), port(MATMUL_B, b.descriptor), port(MATMUL_C, y.descriptor),
                   port(MATMUL_HOW, how), port(MATMUL_M, m), port(MATMUL_N, n), port(MATMUL_K, k)});
    return y;
}

static Tensor reduce(nt__cudnn_graph *g, Tensor y, Operator which, Tensor x) {
    Data math = F32;
    void *how =
        nt__descriptor(g, REDUCTION, {{REDUCTION_OPERATOR, AN_OPERATOR, &which}, {REDUCTION_MATH, A_DATA_TYPE, &math}});
    add_operation(g, REDUCTION_OP,
                  {port(REDUCTION_HOW, how), port(REDUCTION_X, x.descriptor), port(REDUCTION_Y, y.descriptor)});
    return y;
}

/* The operations from here on make their own result, a virtual tensor. */
static Tensor apply(nt__cudnn_graph *g, Mode mode, Tensor x, Tensor b = {}) {
    return pointwise(g, like(g, x), mode, x, b);
}
static Tensor of_rows(nt__cudnn_graph *g, Operator which, Tensor x) {
    return reduce(g, tensor(g, dense(x.layout, 1)), which, x);
}
static Tensor product(nt__cudnn_graph *g, Tensor a, Tensor b, Extents extents, Data type = F32) {
    return matmul(g, tensor(g, dense(a.layout, b.layout.sizes[3]), type), a, b, extents);
}

static Tensor flip(nt__cudnn_graph *g, Tensor x, Data type) {
    Tensor y = tensor(g, transposed(x.layout), type);
    add_operation(g, RESHAPE_OP, {port(RESHAPE_X, x.descriptor), port(RESHAPE_Y, y.descriptor)});
    return y;
}

static Tensor index(nt__cudnn_graph *g, Tensor x, int64_t axis, Data math) {
    return pointwise(g, like(g, x, INT32), INDEX, x, {}, {}, axis, math);
}
static Tensor test(nt__cudnn_graph *g, Mode mode, Tensor x, Tensor b) {
    return pointwise(g, like(g, x, BOOL), mode, x, b, {}, 0, BOOL);
}
static Tensor hide(nt__cudnn_graph *g, Tensor x, Tensor seen) {
    Tensor hidden = column(g, MINUS_INFINITY);
    return pointwise(g, like(g, x), SELECT, x, hidden, seen);
}

static Tensor causal(nt__cudnn_graph *g, Tensor x) {
    if (nt__keys_precede(&g->whole)) return x;
    Tensor row = index(g, x, 2, F32), key = index(g, x, 3, F32);
    return hide(g, x, test(g, AT_LEAST, row, key));
}

/* In the packed layout, hides what lies past each document's end. */
static Tensor within_documents(nt__cudnn_graph *g, Tensor x) {
    if (!g->whole.doc_starts) return x;
    Tensor row = index(g, x, 2, INT32), key = index(g, x, 3, INT32);
    Tensor has_row = test(g, BELOW, row, column(g, QUERY_LENGTHS));
    Tensor has_key = test(g, BELOW, key, column(g, KEY_LENGTHS));
    return hide(g, x, test(g, AND, has_row, has_key));
}

/* ---- The two graphs. Their formulas are those of [cuda-attention]. ---- */

struct Common {
    Data type;
    Layout queries, keys;
    Tensor q, k_transposed, out, lse, scale;
};

/* In the packed layout cuDNN wants the log-sum-exp by token too. */
static Common common(nt__cudnn_graph *g) {
    const nt__attention_op &op = g->whole;
    size_t heads = g->kv_heads * (op.heads / op.kv_heads), D = op.head_dim;
    Data type = op.type == NT__BF16 ? BF16 : F16;
    Layout queries = by_token(g, heads, D, op.q_stride, Q_OFFSETS);
    Layout keys = by_token(g, g->kv_heads, D, op.kv_stride, KV_OFFSETS);
    return {type,
            queries,
            keys,
            tensor(g, queries, type, Q),
            tensor(g, transposed(keys), type, K),
            tensor(g, by_token(g, heads, D, op.heads * D, OUT_OFFSETS), type, OUT),
            tensor(g, op.doc_starts ? by_token(g, heads, 1, heads, LSE_OFFSETS) : dense(queries, 1), F32, LSE),
            column(g, SCALE)};
}

static Tensor scores(nt__cudnn_graph *g, const Common &c) {
    return within_documents(g, apply(g, MUL, product(g, c.q, c.k_transposed, OF_SCORES), c.scale));
}

static void describe_forward(nt__cudnn_graph *g) {
    Common c = common(g);
    Tensor v = tensor(g, c.keys, c.type, V);
    Tensor seen = causal(g, scores(g, c));
    Tensor largest = of_rows(g, MAX, seen);
    Tensor weights = apply(g, EXP, apply(g, SUB, seen, largest));
    Tensor sum = of_rows(g, SUM, weights);
    pointwise(g, c.lse, ADD, largest, apply(g, LOG, sum));
    matmul(g, c.out, pointwise(g, like(g, weights, c.type), DIV, weights, sum), v, OF_QUERIES);
}

/* dK or dV = tile^T rows, summed over the query heads that share a kv head. In the packed layout each query head's own
 * must lie in memory, with the offsets of k and v but rows that are longer by as much as there are more heads. */
static void describe_kv_gradient(nt__cudnn_graph *g, const Common &c, Id id, Tensor tile, Tensor rows) {
    const nt__attention_op &op = g->whole;
    Tensor gradient = tensor(g, c.keys, c.type, id), flipped = flip(g, tile, c.type);
    if (op.heads == op.kv_heads) {
        matmul(g, gradient, flipped, rows, OF_KEYS);
    } else if (op.doc_starts) {
        Layout of_heads = by_token(g, op.heads, op.head_dim, op.heads / op.kv_heads * op.kv_stride, KV_OFFSETS);
        Tensor each = tensor(g, of_heads, c.type, id == DK ? HEADS_DK : HEADS_DV);
        reduce(g, gradient, SUM, matmul(g, each, flipped, rows, OF_KEYS));
    } else {
        reduce(g, gradient, SUM, product(g, flipped, rows, OF_KEYS, c.type));
    }
}

/* Given fp32 sums for dQ, cuDNN adds to them in any order. Without, it keeps all of dS in its workspace instead. */
static void describe_backward(nt__cudnn_graph *g, bool nondeterministic) {
    Common c = common(g);
    Tensor v_transposed = tensor(g, transposed(c.keys), c.type, V), d_out = tensor(g, c.out.layout, c.type, D_OUT);
    Tensor dq = tensor(g, c.queries, c.type, DQ), delta = tensor(g, c.lse.layout, F32, DELTA), one = column(g, ONE);
    pointwise(g, delta, MUL, of_rows(g, SUM, apply(g, MUL, d_out, c.out)), one);
    Tensor p = apply(g, EXP, causal(g, apply(g, SUB, scores(g, c), c.lse)));
    describe_kv_gradient(g, c, DV, p, d_out);
    Tensor dp = product(g, d_out, v_transposed, OF_SCORES);
    Tensor ds = apply(g, MUL, apply(g, MUL, apply(g, SUB, dp, delta), p), c.scale);
    describe_kv_gradient(g, c, DK, ds, c.q);
    Tensor k = flip(g, c.k_transposed, F32);
    if (nondeterministic) {
        Tensor sums = g->whole.doc_starts ? tensor(g, c.queries, F32, DQ_SUMS) : like(g, dq, F32, DQ_SUMS);
        pointwise(g, dq, IDENTITY, matmul(g, sums, ds, k, OF_QUERIES));
    } else {
        matmul(g, dq, ds, k, OF_QUERIES);
    }
}

/* ---- Memory ---- */

/* Where things lie in the scratch, in bytes from its start. The backward pass has the operation's scratch, which starts
 * with delta. The forward pass has the back end's, after the tables of the packed layout. */
struct Scratch {
    size_t lse, dq_sums, heads_dkv, workspace, end;
};

/* There are six tables: each document's length, its four offsets, and the row at which it begins. */
constexpr size_t MOST_DOCUMENTS = 1 << 15, TABLE_BYTES = (MOST_DOCUMENTS + 32) * sizeof(int64_t);

static Scratch scratch_of(const nt__cudnn_graph *g, bool nondeterministic) {
    const nt__attention_op &op = g->whole;
    bool backward = g->pass == NT__BACKWARD;
    size_t rows = op.batch * nt__round_up(op.queries, 64), readers = op.heads / op.kv_heads;
    size_t sums = op.doc_starts ? rows * op.q_stride : g->batch * g->kv_heads * readers * op.queries * op.head_dim;
    size_t statistics = nt__round_up(op.batch * op.queries * op.heads * sizeof(float), 256);
    Scratch at;
    at.lse = backward ? statistics : 6 * TABLE_BYTES;
    at.dq_sums = at.lse + (op.doc_starts ? statistics : 0);
    at.heads_dkv = at.dq_sums + (backward && nondeterministic ? nt__round_up(sums * sizeof(float), 256) : 0);
    at.workspace =
        at.heads_dkv + (backward && op.doc_starts ? nt__round_up(2 * rows * readers * op.kv_stride, 256) : 0);
    at.end = backward ? nt__attention_scratch(&op, false) * sizeof(float) : NT__SCRATCH_BYTES;
    return at;
}

/* ---- Plans ---- */

enum Outcome { OK, TOO_LARGE, NO_KERNEL, FAILED };

/* Whether the workspace that a configuration or a plan asks for fits in the scratch. */
static Outcome check_room(nt__cudnn_graph *g, void *descriptor, Name workspace, bool nondeterministic) {
    int64_t count, bytes = 0;
    if (!g->status) g->status = g->cudnn->BackendGetAttribute(descriptor, workspace, AN_INT64, 1, &count, &bytes);
    if (g->status) return FAILED;
    Scratch at = scratch_of(g, nondeterministic);
    return at.workspace + (size_t)bytes <= at.end ? OK : TOO_LARGE;
}

static bool is_deterministic(nt__cudnn_graph *g, void *config) {
    void *engine = nt__descriptor(g, ENGINE);
    int recorded[32];
    int64_t count = 0;
    if (!g->status) g->status = g->cudnn->BackendGetAttribute(config, CONFIG_ENGINE, A_DESCRIPTOR, 1, &count, &engine);
    if (!g->status) g->status = g->cudnn->BackendGetAttribute(engine, ENGINE_NOTES, A_NOTE, 32, &count, recorded);
    for (int64_t i = 0; !g->status && i < count; i++)
        if (recorded[i] == NOTE_NONDETERMINISTIC) return false;
    return !g->status;
}

/* For the deterministic backward on sm_100, cuDNN's heuristic suggests a kernel that was written for sm_80. This is the
 * configuration that NVIDIA's cudnn-frontend names instead. */
static void *named_config(nt__cudnn_graph *g, void *graph) {
    const int64_t number = 5, values[2] = {31, 2};
    const int kinds[2] = {KNOB_KERNEL, KNOB_STAGES};
    void *engine = nt__descriptor(g, ENGINE, {port(ENGINE_GRAPH, graph), {ENGINE_NUMBER, AN_INT64, &number}}),
         *knobs[2];
    for (int i = 0; i < 2; i++)
        knobs[i] = nt__descriptor(g, KNOB, {{KNOB_KIND, A_KNOB_KIND, &kinds[i]}, {KNOB_VALUE, AN_INT64, &values[i]}});
    return nt__descriptor(g, CONFIG, {port(CONFIG_ENGINE, engine), {CONFIG_KNOBS, A_DESCRIPTOR, knobs, 2}});
}

constexpr int64_t MOST_CONFIGS = 8;

/* Fills in the configurations that cuDNN suggests, the best first, and gives their number. */
static int64_t suggest_configs(nt__cudnn_graph *g, void *graph, void *(&configs)[MOST_CONFIGS]) {
    int mode = HEURISTIC_A;
    void *heuristic =
        nt__descriptor(g, HEURISTIC, {port(HEURISTIC_GRAPH, graph), {HEURISTIC_MODE, A_HEURISTIC_MODE, &mode}});
    for (void *&config : configs) config = nt__descriptor(g, CONFIG);
    int64_t count = 0;
    if (!g->status)
        g->status =
            g->cudnn->BackendGetAttribute(heuristic, HEURISTIC_RESULTS, A_DESCRIPTOR, MOST_CONFIGS, &count, configs);
    return nt__min(count, MOST_CONFIGS);
}

/* Makes the plan for a slice of the present size. Finalizing a plan compiles a configuration of one of cuDNN's kernels,
 * which can fail; then the next is tried. */
static Outcome plan_slice(nt__cudnn_graph *g, bool nondeterministic) {
    nt__cudnn *cudnn = g->cudnn;
    nt__cudnn_clear_graph(g);
    if (g->pass == NT__FORWARD) describe_forward(g);
    else describe_backward(g, nondeterministic);
    int compiled = 0;
    void *graph = nt__descriptor(
        g, GRAPH,
        {{GRAPH_HANDLE, A_HANDLE, &cudnn->handle}, {GRAPH_OPS, A_DESCRIPTOR, g->operations, g->operation_count}});
    void *configs[MOST_CONFIGS] = {g->names_engine ? named_config(g, graph) : NULL};
    int64_t count = g->names_engine ? 1 : suggest_configs(g, graph, configs);
    for (int64_t i = 0; !g->status && i < count; i++) {
        if (!nondeterministic && !g->names_engine && !is_deterministic(g, configs[i])) continue;
        Outcome fit = check_room(g, configs[i], CONFIG_WORKSPACE, nondeterministic);
        if (fit != OK) return fit;
        g->status = cudnn->BackendCreateDescriptor(PLAN, &g->plan);
        if (g->status) break;
        compiled = nt__set_and_finalize(cudnn, g->plan,
                                        {{PLAN_HANDLE, A_HANDLE, &cudnn->handle}, port(PLAN_CONFIG, configs[i])});
        if (compiled == 0) return check_room(g, g->plan, PLAN_WORKSPACE, nondeterministic);
        cudnn->BackendDestroyDescriptor(g->plan);
        g->plan = NULL;
    }
    if (!g->status) g->status = compiled;
    return g->status ? FAILED : NO_KERNEL;
}

/* Halves the slice until its workspace fits: first the sequences, then the kv heads of one. The packed layout has all
 * heads in a slice, and at most eight slots for each sequence. Slots come in eights, which keeps the tables aligned. */
static Outcome plan(nt__cudnn_graph *g, bool nondeterministic) {
    size_t unit = g->whole.doc_starts ? 8 : 1;
    g->batch = unit * g->whole.batch;
    g->kv_heads = g->whole.kv_heads;
    for (;;) {
        Outcome outcome = plan_slice(g, nondeterministic);
        size_t &size = g->batch > 1 ? g->batch : g->kv_heads;
        if (outcome != TOO_LARGE || size == unit) return outcome;
        size = nt__ceil_div(size, 2 * unit) * unit;
    }
}

/* ---- Running ---- */

/* Queues the slice that starts at this sequence or document, and kv head. Documents are found through the tables. */
static int run_slice(const nt__cuda *cuda, const nt__cudnn_graph *g, const nt__attention_op *op, size_t first,
                     size_t kv_head) {
    size_t sequence = op->doc_starts ? 0 : first;
    size_t head = kv_head * (op->heads / op->kv_heads), row = sequence * op->queries, D = op->head_dim;
    size_t q = row * op->q_stride + head * D, kv = row * op->kv_stride + kv_head * D,
           out = (row * op->heads + head) * D;
    auto at = [op](const void *start, size_t index) { return nt__at(start, index, op->type); };
    auto table = [&](size_t which) { return cuda->scratch + which * TABLE_BYTES + first * (which ? 8 : 4); };
    char *scratch = g->pass == NT__FORWARD ? cuda->scratch : (char *)op->scratch;
    Scratch in = scratch_of(g, cuda->table.nondeterministic);
    alignas(16) float scalars[3][4] = {{op->scale}, {1}, {-INFINITY}};
    void *lse = op->doc_starts ? (float *)(scratch + in.lse) : op->lse + (sequence * op->heads + head) * op->queries;
    void *by_id[IDS] = {NULL,
                        at(op->q, q),
                        at(op->k, kv),
                        at(op->v, kv),
                        at(op->out, out),
                        lse,
                        at(op->d_out, out),
                        at(op->dq, q),
                        at(op->dk, kv),
                        at(op->dv, kv),
                        scratch,
                        scratch + in.dq_sums,
                        scratch + in.heads_dkv,
                        at(scratch + in.heads_dkv, op->heads * D),
                        table(0),
                        table(0),
                        table(1),
                        table(2),
                        table(3),
                        table(4),
                        scalars[0],
                        scalars[1],
                        scalars[2]};
    void *workspace = scratch + in.workspace;
    void *pointers[IDS], *pack;
    for (int i = 0; i < g->id_count; i++) pointers[i] = by_id[g->ids[i]];
    int status = g->cudnn->BackendCreateDescriptor(PACK, &pack);
    if (status) return status;
    status = nt__set_and_finalize(g->cudnn, pack,
                                  {{PACK_IDS, AN_INT64, g->ids, g->id_count},
                                   {PACK_POINTERS, A_POINTER, pointers, g->id_count},
                                   {PACK_WORKSPACE, A_POINTER, &workspace}});
    if (!status) status = g->cudnn->BackendExecute(g->cudnn->handle, g->plan, pack);
    g->cudnn->BackendDestroyDescriptor(pack);
    return status;
}

} // namespace nt__dnn

/* ---- What other sections call ---- */

static bool nt__cudnn_ok(const nt__cudnn *cudnn, int status, const char *task, nt_error *why) {
    return status == 0 || nt__cuda_report(why, 1, "it could not %s (%s)", task, cudnn->GetErrorString(status));
}

/* Writes the packed layout's tables for `slots` documents, of which the last may be empty. It runs as a single block,
 * and each warp takes a run of the rows. A document's number is the count of those that begin before it. */
static __global__ void nt__document_tables_kernel(nt__attention_op op, char *tables, size_t slots) {
    auto offsets = [tables](int which) { return (int64_t *)(tables + which * nt__dnn::TABLE_BYTES); };
    unsigned rows = (unsigned)(op.batch * op.queries), run = nt__ceil_div(rows, blockDim.x) * 32;
    unsigned first = nt__warp() * run, end = nt__min(first + run, rows), count = 0, next = 0;
    auto begins = [&](unsigned row) { return row < end && (unsigned)op.doc_starts[row] == row % (unsigned)op.queries; };
    unsigned *of_warp = (unsigned *)nt__shared_memory();
    int64_t *first_rows = offsets(5);
    for (unsigned done = first; done < end; done += 32) count += begins(done + nt__lane());
    count = nt__warp_reduce<32>(count, nt__add_fn());
    if (nt__lane() == 0) of_warp[nt__warp()] = count;
    __syncthreads();
    for (int warp = 0; warp < nt__warp(); warp++) next += of_warp[warp];
    for (unsigned done = first; done < end; done += 32) {
        bool is_first = begins(done + nt__lane());
        unsigned lanes = __ballot_sync(0xFFFFFFFFu, is_first);
        if (is_first) first_rows[next + __popc(lanes & ((1u << nt__lane()) - 1))] = done + nt__lane();
        next += __popc(lanes);
    }
    __syncthreads();
    for (count = next = 0; next < blockDim.x / 32; next++) count += of_warp[next];
    const size_t strides[4] = {op.q_stride, op.kv_stride, op.heads * op.head_dim, op.heads};
    for (size_t slot = threadIdx.x; slot <= slots; slot += blockDim.x) {
        int64_t row = slot < count ? first_rows[slot] : rows;
        ((int32_t *)tables)[slot] = (int32_t)((slot + 1 < count ? first_rows[slot + 1] : rows) - row);
#pragma unroll
        for (int i = 0; i < 4; i++) offsets(1 + i)[slot] = row * (int64_t)strides[i];
    }
}

/* Copies the log-sum-exp to [rows, heads] for the packed backward pass, or from there after the forward pass. */
static __global__ void nt__packed_lse_kernel(nt__attention_op op, float *by_token, nt__pass pass) {
    NT__EACH_ITEM(item, op.batch * op.heads * op.queries) {
        size_t query = item % op.queries, head = item / op.queries % op.heads, sequence = item / op.queries / op.heads;
        float &packed = by_token[(sequence * op.queries + query) * op.heads + head];
        if (pass == NT__FORWARD) op.lse[item] = packed;
        else packed = op.lse[item];
    }
}

static int nt__cudnn_run_packed(nt__cuda *cuda, const nt__cudnn_graph *g, const nt__attention_op *op) {
    size_t slots = nt__round_up(op->documents, g->batch);
    char *scratch = g->pass == NT__FORWARD ? cuda->scratch : (char *)op->scratch;
    float *lse = (float *)(scratch + nt__dnn::scratch_of(g, cuda->table.nondeterministic).lse);
    nt__launch_dims each_lse = nt__item_grid(op->batch * op->heads * op->queries);
    int status = 0;
    nt__launch(cuda, &nt__document_tables_kernel, {1, 1024, NT__REDUCE_BYTES}, *op, cuda->scratch, slots);
    if (g->pass == NT__BACKWARD) nt__launch(cuda, &nt__packed_lse_kernel, each_lse, *op, lse, g->pass);
    for (size_t first = 0; !status && first < slots; first += g->batch)
        status = nt__dnn::run_slice(cuda, g, op, first, 0);
    if (g->pass == NT__FORWARD) nt__launch(cuda, &nt__packed_lse_kernel, each_lse, *op, lse, g->pass);
    return status;
}

/* Queues the attention slice by slice. All slices have the plan's size, so the last may overlap the one before it, and
 * write the same values again. */
static bool nt__cudnn_run(nt__cuda *cuda, const nt__cudnn_graph *g, const nt__attention_op *op, nt_error *why) {
    int status = g->cudnn->SetStream(g->cudnn->handle, cuda->stream);
    if (!status && op->doc_starts) status = nt__cudnn_run_packed(cuda, g, op);
    for (size_t sequence = 0; !status && !op->doc_starts && sequence < op->batch; sequence += g->batch) {
        for (size_t kv_head = 0; !status && kv_head < op->kv_heads; kv_head += g->kv_heads) {
            status = nt__dnn::run_slice(cuda, g, op, nt__min(sequence, op->batch - g->batch),
                                        nt__min(kv_head, op->kv_heads - g->kv_heads));
        }
    }
    return nt__cudnn_ok(g->cudnn, status, "run its kernel", why);
}

static bool nt__same_shape(const nt__attention_op *a, const nt__attention_op *b) {
    bool same_heads = a->heads == b->heads && a->kv_heads == b->kv_heads && a->head_dim == b->head_dim;
    bool same_rows = a->batch == b->batch && a->queries == b->queries && nt__keys_precede(a) == nt__keys_precede(b);
    bool same_kind = a->type == b->type && !a->doc_starts == !b->doc_starts;
    return same_heads && same_rows && same_kind && a->q_stride == b->q_stride && a->kv_stride == b->kv_stride;
}

/* The graph that was made for this shape, if there is one. */
static const nt__cudnn_graph *nt__cudnn_graph_for(const nt__cuda *cuda, const nt__attention_op *op, nt__pass pass) {
    if (!cuda->cudnn || !nt__cudnn_supports(op) || !nt__aligned(op->q, op->k, op->v, op->out, op->lse)) return NULL;
    bool gradients_aligned = nt__aligned(op->d_out, op->dq, op->dk, op->dv) && (uintptr_t)op->scratch % 256 == 0;
    if (pass == NT__BACKWARD && !gradients_aligned) return NULL;
    for (const nt__cudnn_graph *g = cuda->cudnn->graphs; g; g = g->next)
        if (g->pass == pass && nt__same_shape(&g->whole, op))
            return op->doc_starts && nt__round_up(op->documents, g->batch) > nt__dnn::MOST_DOCUMENTS ? NULL : g;
    return NULL;
}

/* ==== [cuda-attention-dispatch] ======================================================================================
 * The table's attention, which takes the first that supports the operation of cuDNN, our tensor-core kernels and our
 * SIMT kernels; and the start-up code that opens cuDNN, makes its plans and checks them. */

static bool nt__attention_is_valid(nt__cuda *cuda, const nt__attention_op *op) {
    constexpr size_t most_rows = (size_t)1 << 30; /* rows within a sequence are counted in an int */
    if (op->head_dim > NT__MAX_HEAD_DIM)
        return nt__cuda_fail(cuda, "found a head size of %zu, wanted at most %d", op->head_dim, NT__MAX_HEAD_DIM);
    if (op->heads > 0 && (op->kv_heads == 0 || op->heads % op->kv_heads != 0))
        return nt__cuda_fail(cuda, "found %zu heads, wanted a multiple of the %zu kv heads", op->heads, op->kv_heads);
    if (op->queries > most_rows || op->keys > most_rows)
        return nt__cuda_fail(cuda, "found %zu queries and %zu keys, wanted at most %zu of each", op->queries, op->keys,
                             most_rows);
    return true;
}

static bool nt__flash_supports(const nt__cuda *cuda, const nt__attention_op *op, nt__pass pass) {
    return cuda->has_flash && op->softcap == 0 && (op->head_dim == 64 || op->head_dim == 128) &&
           nt__whole_packs(op->type, op->q_stride, op->kv_stride) && nt__aligned(op->q, op->k, op->v, op->out) &&
           (pass == NT__FORWARD || nt__aligned(op->d_out, op->dq, op->dk, op->dv));
}

template <typename T> static void nt__typed_attention(nt__cuda *cuda, const nt__attention_op *op, nt__pass pass) {
    if constexpr (sizeof(T) == 2) {
        if (nt__flash_supports(cuda, op, pass)) {
            if (op->head_dim == 64) nt__flash_attention<T, 64>(cuda, op, pass);
            else nt__flash_attention<T, 128>(cuda, op, pass);
            return;
        }
    }
    if (op->head_dim <= 64) nt__simt_attention<T, 64>(cuda, op, pass);
    else if (op->head_dim <= 128) nt__simt_attention<T, 128>(cuda, op, pass);
    else nt__simt_attention<T, NT__MAX_HEAD_DIM>(cuda, op, pass);
}

static void nt__builtin_attention(nt__cuda *cuda, const nt__attention_op *op, nt__pass pass) {
    if (pass == NT__BACKWARD) {
        bool wide = nt__aligned(op->out, op->d_out) && nt__whole_packs(op->type, op->head_dim);
        nt__launch_dims grid = nt__item_grid(8 * op->batch * op->queries * op->heads);
        nt__launch(cuda, NT__VARIANT(nt__delta_kernel, op->type, wide), grid, *op);
    }
    NT__TYPED(nt__typed_attention, op->type)(cuda, op, pass);
}

/* cuDNN launches blocks for a whole sequence in each slot, and most find nothing to do. Our kernels launch only those
 * that they need, which makes up for their lower speed where documents are short. */
static bool nt__has_short_documents(const nt__attention_op *op) {
    size_t mean = op->batch * op->queries / op->documents;
    return mean * mean < 40 * op->queries;
}

/* cuDNN's graph for this operation, or NULL if our own kernels take it. */
static const nt__cudnn_graph *nt__choose_attention(const nt__cuda *cuda, const nt__attention_op *op, nt__pass pass) {
    const nt__cudnn_graph *graph = nt__cudnn_graph_for(cuda, op, pass);
    return graph && op->doc_starts && nt__flash_supports(cuda, op, pass) && nt__has_short_documents(op) ? NULL : graph;
}

/* The least count of documents that leads to the very same launches as the operation's own. */
static size_t nt__canonical_documents(const nt__cuda *cuda, const nt__attention_op *op, nt__pass pass) {
    const nt__cudnn_graph *graph = op->doc_starts ? nt__choose_attention(cuda, op, pass) : NULL;
    return graph ? (op->documents - 1) / graph->batch * graph->batch + 1 : 0;
}

/* A plan that passed its trial and fails later ends the run: going on with other kernels would change its bits. */
static void nt__dispatch_attention(nt__cuda *cuda, const nt__attention_op *op, nt__pass pass) {
    if (cuda->failed || !nt__attention_is_valid(cuda, op)) return;
    const nt__cudnn_graph *graph = nt__choose_attention(cuda, op, pass);
    nt_error why;
    if (!graph) nt__builtin_attention(cuda, op, pass);
    else if (!nt__cudnn_run(cuda, graph, op, &why))
        nt__cuda_fail(cuda, "cuDNN: %s; NANOTRON_CUDNN=0 does without it", why.message);
}

static void nt__cuda_attention_forward(nt__backend *backend, const nt__attention_op *op) {
    nt__dispatch_attention(nt__begin_op(backend, "attention_forward"), op, NT__FORWARD);
}

static void nt__cuda_attention_backward(nt__backend *backend, const nt__attention_op *op) {
    nt__dispatch_attention(nt__begin_op(backend, "attention_backward"), op, NT__BACKWARD);
}

/* ---- The trial: cuDNN against our own kernels, on the same random inputs ----
 * cuDNN compiles its kernels at run time, for a GPU and in a version that this file may never have been tested with. A
 * wrong result would silently spoil a run, so a plan is used only after it has passed. */

/* Fills an array with values between -2 and 2, a thread for each. */
template <typename T> static __global__ void nt__noise_kernel(T *to, size_t count) {
    NT__EACH_ITEM(item, count) { to[item] = nt__narrow<T>((float)(nt__noise(1, item) >> 8) * 0x1p-22f - 2); }
}

/* A sequence of the trial has this many documents of two tokens, and then three longer ones. All but the shortest
 * sequences thus have more documents than slots, so that a second slice must leave the results of the first alone. */
NT__HOST_DEVICE size_t nt__trial_pairs(size_t length) { return nt__min<size_t>(length / 8, 7); }

static __global__ void nt__trial_starts_kernel(int32_t *starts, size_t batch, size_t length) {
    size_t first = 2 * nt__trial_pairs(length), second = first + length / 8 + 1, third = length / 2 + 1;
    NT__EACH_ITEM(item, batch * length) {
        size_t at = item % length;
        starts[item] = (int32_t)(at < first ? at / 2 * 2 : at < second ? first : at < third ? second : third);
    }
}

/* Two matrices agree if, in each run of `width` values, |found - wanted|^2 <= relative^2 |wanted|^2 + width floor^2. */
struct nt__comparison {
    const void *found, *wanted;
    nt__dtype type;
    size_t rows, runs, stride, width;
    float relative, floor;
};

/* A thread compares one run, and sets *differs if that disagrees. */
static __global__ void nt__compare_kernel(nt__comparison c, int *differs) {
    NT__EACH_ITEM(item, c.rows * c.runs) {
        size_t first = item / c.runs * c.stride + item % c.runs * c.width;
        float distance = 0, allowed = 0;
        for (size_t at = first; at < first + c.width; at++) {
            float found = nt__load_one(c.type, c.found, at), wanted = nt__load_one(c.type, c.wanted, at);
            distance += (found - wanted) * (found - wanted);
            allowed += c.relative * wanted * c.relative * wanted + c.floor * c.floor;
        }
        if (!(distance <= allowed)) *differs = 1; /* also for a NaN */
    }
}

/* Compares, and waits for the answer. `otherwise` is the message for a disagreement. */
static bool nt__all_close(nt__cuda *cuda, nt__comparison c, const char *otherwise, nt_error *why) {
    int *flag = (int *)cuda->scratch, differs = 1;
    nt__cuda_ok(cuda, cudaMemsetAsync(flag, 0, sizeof *flag, cuda->stream));
    nt__launch(cuda, &nt__compare_kernel, nt__item_grid(c.rows * c.runs), c, flag);
    nt__cuda_ok(cuda, cudaMemcpyAsync(&differs, flag, sizeof differs, cudaMemcpyDeviceToHost, cuda->stream));
    nt__cuda_ok(cuda, cudaStreamSynchronize(cuda->stream));
    return nt__no_failure(cuda, why) && (!differs || nt__cuda_report(why, 1, "%s", otherwise));
}

/* The same attention twice: on the same inputs, which come first in memory, but with outputs of its own. */
struct nt__trial {
    nt__attention_op ours, theirs;
    size_t input_bytes, bytes;
};

/* Points the trial's tensors into `memory`. With NULL it only counts the bytes. */
static nt__trial nt__lay_out_trial(const nt__attention_op *shape, bool backward, void *memory) {
    nt__trial t = {*shape, *shape, 0, 0};
    size_t rows = shape->batch * shape->queries, q_width = shape->heads * shape->head_dim;
    size_t kv_width = shape->kv_heads * shape->head_dim, backward_rows = backward ? rows : 0;
    auto take = [&](size_t count, nt__dtype type) {
        void *start = (void *)((uintptr_t)memory + t.bytes);
        t.bytes += nt__round_up(count * nt__sizeof(type), 256);
        return start;
    };
    bool apart = shape->kv_stride != shape->q_stride; /* then all of k and v follows all of q */
    size_t width = shape->q_stride + (apart ? shape->kv_stride : 0), k_at = apart ? rows * shape->q_stride : q_width;
    void *qkv = take(rows * width, shape->type), *d_out = take(backward_rows * q_width, shape->type);
    t.input_bytes = t.bytes;
    void *starts = shape->doc_starts ? take(rows, NT__F32) : NULL;
    void *scratch = take(backward ? nt__attention_scratch(shape, false) : 0, NT__F32);
    for (nt__attention_op *op : {&t.ours, &t.theirs}) {
        op->q = qkv;
        op->k = nt__at(qkv, k_at, op->type);
        op->v = nt__at(op->k, kv_width, op->type);
        op->d_out = d_out;
        op->doc_starts = (const int32_t *)starts;
        op->documents = (nt__trial_pairs(op->queries) + 3) * op->batch;
        op->scratch = (float *)scratch;
        op->out = take(rows * q_width, op->type);
        op->lse = (float *)take(rows * op->heads, NT__F32);
        op->dq = take(backward_rows * width, op->type);
        op->dk = nt__at(op->dq, k_at, op->type);
        op->dv = nt__at(op->dk, kv_width, op->type);
    }
    return t;
}

/* `backward` may be NULL. Rounding to 16 bits moves a head by well under 1% and a mistake by about 100%, so 5% tells
 * them apart. Everything but the inputs starts as NaN, which exposes a value that is never written. */
static bool nt__run_trial(nt__cuda *cuda, const nt__cudnn_graph *forward, const nt__cudnn_graph *backward, void *memory,
                          nt_error *why) {
    nt__trial t = nt__lay_out_trial(&forward->whole, backward != NULL, memory);
    nt__attention_op &theirs = t.theirs, &ours = t.ours;
    size_t rows = theirs.batch * theirs.queries, D = theirs.head_dim, inputs = t.input_bytes / 2;
    if (theirs.type == NT__BF16)
        nt__launch(cuda, &nt__noise_kernel<nt__bf16>, nt__item_grid(inputs), (nt__bf16 *)memory, inputs);
    else nt__launch(cuda, &nt__noise_kernel<nt__f16>, nt__item_grid(inputs), (nt__f16 *)memory, inputs);
    nt__cuda_ok(cuda, cudaMemsetAsync((char *)memory + t.input_bytes, 0xFF, t.bytes - t.input_bytes, cuda->stream));
    if (ours.doc_starts)
        nt__launch(cuda, &nt__trial_starts_kernel, nt__item_grid(rows), (int32_t *)ours.doc_starts, ours.batch,
                   ours.queries);

    if (!nt__cudnn_run(cuda, forward, &theirs, why)) return false;
    nt__builtin_attention(cuda, &ours, NT__FORWARD);
    nt__comparison out = {theirs.out, ours.out, theirs.type, rows, theirs.heads, theirs.heads * D, D, 0.05f, 1e-3f};
    nt__comparison lse = {theirs.lse, ours.lse, NT__F32, rows * theirs.heads, 1, 1, 1, 0, 0.02f};
    if (!nt__all_close(cuda, out, "its output differs from our kernel's", why)) return false;
    if (!nt__all_close(cuda, lse, "its log-sum-exp differs from our kernel's", why)) return false;
    if (!backward) return true;

    ours.out = theirs.out; /* or the rounding of delta would count too */
    ours.lse = theirs.lse;
    if (!nt__cudnn_run(cuda, backward, &theirs, why)) return false;
    nt__builtin_attention(cuda, &ours, NT__BACKWARD);
    auto gradients_agree = [&](float relative, float floor, const char *otherwise) {
        nt__comparison dq = {theirs.dq, ours.dq, theirs.type, rows, theirs.heads, theirs.q_stride, D, relative, floor};
        size_t runs = 2 * theirs.kv_heads; /* dv lies right beside dk */
        nt__comparison dkv = {theirs.dk, ours.dk, theirs.type, rows, runs, theirs.kv_stride, D, relative, floor};
        return nt__all_close(cuda, dq, otherwise, why) && nt__all_close(cuda, dkv, otherwise, why);
    };
    if (!gradients_agree(0.05f, 1e-3f, "its gradients differ from our kernel's")) return false;
    if (cuda->table.nondeterministic) return true;
    /* cuDNN runs once more, into our outputs, and must give the same bits. */
    return nt__cudnn_run(cuda, backward, &ours, why) && gradients_agree(0, 0, "its gradients do not repeat");
}

/* Runs the trial in the memory that the caller lends or, if that is too small, in a temporary allocation. */
static bool nt__passes_trial(nt__cuda *cuda, const nt__cudnn_graph *forward, const nt__cudnn_graph *backward,
                             void *lent, size_t lent_bytes, nt_error *why) {
    size_t bytes = nt__lay_out_trial(&forward->whole, backward != NULL, NULL).bytes;
    void *own = NULL;
    if (bytes > lent_bytes && cudaMalloc(&own, bytes) != cudaSuccess)
        return nt__cuda_report(why, 1, "found no %.0f MB of free memory to try it in", (double)bytes / 1e6);
    bool passed = nt__run_trial(cuda, forward, backward, own ? own : lent, why);
    if (!own) nt__cuda_ok(cuda, cudaMemsetAsync(lent, 0, bytes, cuda->stream));
    nt__cuda_ok(cuda, cudaStreamSynchronize(cuda->stream));
    if (own) nt__cuda_ok(cuda, cudaFree(own));
    return passed && nt__no_failure(cuda, why);
}

/* ---- Setting up cuDNN ----
 * At start-up this opens cuDNN, has it compile plans for the run's attention, and keeps those that pass the trial. So a
 * training step compiles nothing, and allocates no device memory.
 *
 * Throughout, `why` says why cuDNN is not used. Its status is 0 where cuDNN is merely not there or not meant for the
 * job, and 1 where it has failed, which is worth a warning. */

/* cuDNN compiles its kernels with NVRTC, which looks for its own second library by bare name, and so not along this
 * program's run path. Loaded from here, both are found. */
static void nt__load_nvrtc(void) {
    char name[48];
    int major = CUDART_VERSION / 1000, minor = 0;
    snprintf(name, sizeof name, "libnvrtc.so.%d", major);
    void *nvrtc = dlopen(name, RTLD_NOW | RTLD_NODELETE);
    if (!nvrtc) return;
    if (auto ask = (int (*)(int *, int *))dlsym(nvrtc, "nvrtcVersion")) ask(&major, &minor);
    snprintf(name, sizeof name, "libnvrtc-builtins.so.%d.%d", major, minor);
    if (void *builtins = dlopen(name, RTLD_NOW | RTLD_NODELETE)) dlclose(builtins);
    dlclose(nvrtc);
}

/* Versions before 9.10.2 need the graphs in another form, or have known bugs. */
static bool nt__cudnn_start(nt__cudnn *cudnn, nt_error *why) {
#define NT__FIND(result, name, parameters) \
    if (!nt__find_function(cudnn->name, cudnn->library, "cudnn" #name, why)) return false;
    NT__CUDNN_FUNCTIONS(NT__FIND)
#undef NT__FIND
    size_t version = cudnn->GetVersion();
    if (version < 91002 || version >= 100000)
        return nt__cuda_report(why, 1, "found version %zu, wanted a 9 from 91002 (9.10.2) on", version);
    size_t major = cudnn->GetCudartVersion() / 1000; /* it aborts if that CUDA's cuBLASLt is missing */
    if (major != CUDART_VERSION / 1000)
        return nt__cuda_report(why, 1, "found one built for CUDA %zu, wanted one for CUDA %d", major,
                               CUDART_VERSION / 1000);
    nt__load_nvrtc();
    return nt__cudnn_ok(cudnn, cudnn->Create(&cudnn->handle), "start", why);
}

static bool nt__cudnn_open(nt__cuda *cuda, nt_error *why) {
    if (cuda->cudnn) return true;
    void *library = nt__open_library("libcudnn.so.9", "libcudnn.so", "add its folder to LD_LIBRARY_PATH", why);
    if (!library) {
        if (strstr(why->message, "libcudnn.so.9: cannot open")) nt__cuda_report(why, 0, "it is not installed");
        return false;
    }
    nt__cudnn *cudnn = (nt__cudnn *)calloc(1, sizeof *cudnn);
    if (!cudnn) {
        dlclose(library);
        return nt__cuda_report(why, 1, "out of memory");
    }
    cudnn->library = library;
    if (nt__cudnn_start(cudnn, why)) cuda->cudnn = cudnn;
    else nt__cudnn_close(cudnn);
    return cuda->cudnn != NULL;
}

static bool nt__cudnn_is_wanted(nt__cuda *cuda, const nt__attention_op *op, nt_error *why) {
    const char *setting = getenv("NANOTRON_CUDNN");
    if (setting && !strcmp(setting, "0")) return nt__cuda_report(why, 0, "NANOTRON_CUDNN is 0");
    if (!cuda->table.has_bf16) return nt__cuda_report(why, 0, "it needs sm_80");
    if (!nt__cudnn_supports(op)) {
        return nt__cuda_report(why, 0,
                               "it is for 16-bit types and no window, with heads and sequences of a multiple of 8");
    }
    if (!nt__cudnn_open(cuda, why)) return false;
    if (op->queries % 128 == 0 || cuda->cudnn->GetVersion() >= 91600) return true;
    return nt__cuda_report(why, 0, "before 9.16 it needs sequences of a multiple of 128");
}

static nt__cudnn_graph *nt__cudnn_make_graph(nt__cuda *cuda, const nt__attention_op *shape, nt__pass pass,
                                             nt_error *why) {
    nt__cudnn_graph *g = (nt__cudnn_graph *)calloc(1, sizeof *g);
    if (!g) {
        nt__cuda_report(why, 1, "out of memory");
        return NULL;
    }
    g->cudnn = cuda->cudnn;
    g->whole = *shape;
    g->pass = pass;
    g->names_engine = pass == NT__BACKWARD && !cuda->table.nondeterministic && cuda->generation == 10;
    int status = pass == NT__FORWARD ? 1 : 0; /* having no backward for a shape is usual */
    switch (nt__dnn::plan(g, cuda->table.nondeterministic)) {
    case nt__dnn::OK: return g;
    case nt__dnn::TOO_LARGE: nt__cuda_report(why, status, "one kv head would outgrow its workspace"); break;
    case nt__dnn::NO_KERNEL: nt__cuda_report(why, status, "it has no suitable kernel for this shape and card"); break;
    default: nt__cudnn_ok(g->cudnn, g->status, "make a plan", why);
    }
    nt__cudnn_free_graph(g);
    return NULL;
}

/* These are the limits that NVIDIA's cudnn-frontend sets. It names the deterministic engine of sm_100 as we do only in
 * some versions. The last limit is ours: that workspace would be a whole sequence's for each document. */
static bool nt__cudnn_has_backward(const nt__cuda *cuda, const nt__attention_op *shape, nt_error *why) {
    size_t version = cuda->cudnn->GetVersion();
    bool suits_heads = shape->head_dim <= 128 || cuda->generation == 9;
    bool suits_order = cuda->table.nondeterministic || cuda->generation != 10 || (version >= 91800 && version < 92300);
    bool suits_mask = !shape->doc_starts || cuda->generation == 9 || cuda->generation == 10;
    if (!suits_heads || !suits_order || !suits_mask)
        return nt__cuda_report(why, 0, "its backward is not meant for this card with these settings");
    return !shape->doc_starts || cuda->table.nondeterministic ||
           nt__cuda_report(why, 0, "with masks between documents its backward needs general.deterministic=false");
}

/* Makes the graphs for a shape, and keeps them if they pass. Where cuDNN has no backward, its forward still serves. */
static void nt__try_cudnn(nt__cuda *cuda, const nt__attention_op *shape, bool with_backward, void *lent,
                          size_t lent_bytes, nt_error *why) {
    bool lacks_backward = with_backward && !nt__cudnn_graph_for(cuda, shape, NT__BACKWARD);
    if (nt__cudnn_graph_for(cuda, shape, NT__FORWARD) && !lacks_backward) return;
    nt__cudnn_graph *forward = nt__cudnn_make_graph(cuda, shape, NT__FORWARD, why), *backward = NULL;
    if (!forward) return;
    if (with_backward && nt__cudnn_has_backward(cuda, shape, why))
        backward = nt__cudnn_make_graph(cuda, shape, NT__BACKWARD, why);
    bool passed = why->status == 0 && nt__passes_trial(cuda, forward, backward, lent, lent_bytes, why);
    for (nt__cudnn_graph *g : {forward, backward}) {
        if (passed && g) {
            g->next = cuda->cudnn->graphs;
            cuda->cudnn->graphs = g;
        } else {
            nt__cudnn_free_graph(g);
        }
    }
}

/* Says in `note` which kernels this shape will get. */
static void nt__describe_attention(const nt__cuda *cuda, const nt__attention_op *shape, bool with_backward,
                                   const nt_error *why, nt_error *note) {
    bool on_tensor_cores = shape->type != NT__F32 && nt__flash_supports(cuda, shape, NT__BACKWARD);
    const char *own = on_tensor_cores ? "our tensor-core kernels" : "our plain kernels";
    const nt__cudnn_graph *forward = nt__cudnn_graph_for(cuda, shape, NT__FORWARD);
    const nt__cudnn_graph *backward = nt__cudnn_graph_for(cuda, shape, NT__BACKWARD);
    size_t version = forward ? cuda->cudnn->GetVersion() : 0;
    char name[64];
    snprintf(name, sizeof name, "cuDNN %zu.%zu.%zu", version / 10000, version / 100 % 100, version % 100);
    if (!forward) {
        nt__cuda_report(note, 0, "%s; cuDNN is not used, as %.800s", own, why->message);
    } else if (!with_backward) {
        nt__cuda_report(note, 0, "%s", name);
    } else if (!backward) {
        nt__cuda_report(note, 0, "%s forward, and %s backward, as %.800s", name, own, why->message);
    } else if (shape->doc_starts) {
        nt__cuda_report(note, 0, "%s, with the varying backward over packed documents", name);
    } else {
        size_t slices = nt__ceil_div(shape->batch, backward->batch) * nt__ceil_div(shape->kv_heads, backward->kv_heads);
        nt__cuda_report(note, 0, "%s, with the %s backward in %zu slice%s", name,
                        cuda->table.nondeterministic ? "varying" : "deterministic", slices, slices > 1 ? "s" : "");
    }
}

static bool nt__cuda_prepare_attention(nt__backend *backend, const nt__attention_op *op, bool with_backward, void *lent,
                                       size_t lent_bytes, nt_error *note) {
    nt__cuda *cuda = nt__begin_op(backend, "the trial of cuDNN, which NANOTRON_CUDNN=0 leaves out");
    nt__attention_op shape = *op;
    shape.q = shape.k = shape.v = shape.d_out = shape.out = shape.dq = shape.dk = shape.dv = NULL;
    shape.lse = shape.scratch = NULL;
    nt_error why = {0, ""};
    if (nt__no_failure(cuda, &why) && nt__cudnn_is_wanted(cuda, &shape, &why))
        nt__try_cudnn(cuda, &shape, with_backward, lent, lent_bytes, &why);
    nt__describe_attention(cuda, &shape, with_backward, &why, note);
    return why.status == 0;
}

/* ==== [cuda-ring-attention] ==========================================================================================
 * Merges the attention of some queries over one set of keys with that over another, by their log-sum-exps. */

/* Eight lanes share a head of a row. Whole warps loop, so that all can wait at the barrier. */
template <typename T, int N> static __global__ void nt__merge_kernel(nt__merge_op op) {
    size_t heads = op.rows * op.heads;
    NT__EACH_ITEM(item, nt__round_up(8 * heads, 32)) {
        size_t head = item / 8, at = head % op.heads * op.rows + head / op.heads;
        nt__lse_merge merge = {};
        if (head < heads) merge = nt__lse_merge_of(op.lse[at], op.part_lse[at]);
        __syncwarp(); /* all eight have read the old lse */
        if (head < heads && item % 8 == 0) op.lse[at] = merge.lse;
        for (size_t column = item % 8 * N; head < heads && column < op.head_dim; column += 8 * N) {
            float out[N], part[N];
            nt__load(out, op.out + head * op.head_dim + column);
            nt__load(part, (const T *)op.part + head * op.head_dim + column);
#pragma unroll
            for (int i = 0; i < N; i++) out[i] = merge.kept * out[i] + merge.added * part[i];
            nt__store(op.out + head * op.head_dim + column, out);
        }
    }
}

static void nt__cuda_merge(nt__backend *backend, const nt__merge_op *op) {
    nt__cuda *cuda = nt__begin_op(backend, "merge");
    bool wide = nt__aligned(op->out, op->part) && nt__whole_packs(op->type, op->head_dim);
    nt__launch(cuda, NT__VARIANT(nt__merge_kernel, op->type, wide), nt__item_grid(8 * op->rows * op->heads), *op);
}

/* ==== [cuda-fp8] =====================================================================================================
 * The cast to FP8: one pass that scales a matrix, rounds each value to an 8-bit code, and writes the codes both
 * row-major and transposed. The matrix is either read, or computed on the way by RMSNorm or SwiGLU. The FP8 GEMMs are
 * in [cuda-gemm].
 *
 * The scale follows from the matrix's amax, which is known only once the pass is over. So the pass predicts that the
 * scale is the same as last time, and computes amax as it goes. A second launch verifies the prediction, and casts
 * again if it was wrong. The result is thus always that of current scaling, never of delayed scaling. */

constexpr unsigned NT__CAST_ROWS = 128, NT__CAST_COLUMNS = 64, NT__CAST_BYTES = NT__CAST_ROWS * NT__CAST_COLUMNS;
static_assert(NT__CAST_BYTES == 4 * 8 * NT__THREADS, "the threads cover the tile");

/* A block takes a tile at a time, and a thread 4 rows by 8 columns of it. */
struct nt__cast_tile {
    size_t top, left;     /* the tile's corner in the matrix */
    unsigned row, column; /* the thread's corner in the tile */

    __device__ nt__cast_tile(size_t number, size_t columns) {
        unsigned across = (unsigned)nt__ceil_div<size_t>(columns, NT__CAST_COLUMNS);
        top = (size_t)((unsigned)number / across) * NT__CAST_ROWS;
        left = (size_t)((unsigned)number % across) * NT__CAST_COLUMNS;
        row = threadIdx.x / 8 * 4;
        column = threadIdx.x % 8 * 8;
    }
};

NT__HOST_DEVICE size_t nt__cast_tiles(size_t rows, size_t columns) {
    return nt__ceil_div<size_t>(rows, NT__CAST_ROWS) * nt__ceil_div<size_t>(columns, NT__CAST_COLUMNS);
}

/* ---- Transposing. Codes pass through shared memory, so that a thread can write 16 rows of a column at once. ---- */

/* The word of shared memory with a column's codes from `row` on. The XOR spreads a warp's words over all 32 banks, and
 * keeps each 16 rows together. */
NT__INLINE uint32_t *nt__cast_word(int buffer, unsigned column, unsigned row) {
    uint32_t *words = (uint32_t *)(nt__shared_memory() + buffer * NT__CAST_BYTES);
    return words + column * (NT__CAST_ROWS / 4) + ((row / 4) ^ (column / 8 * 4));
}

/* Puts the thread's four rows of codes into a buffer. Each digit of __byte_perm's selector picks one of eight bytes. */
NT__INLINE void nt__stage_codes(int buffer, const nt__cast_tile &tile, const uint2 (&rows)[4]) {
#pragma unroll
    for (unsigned j = 0; j < 8; j += 2) {
        auto word = [&](int i) { return j < 4 ? rows[i].x : rows[i].y; };
        unsigned pairs = j % 4 ? 0x7362 : 0x5140;
        uint32_t upper = __byte_perm(word(0), word(1), pairs), lower = __byte_perm(word(2), word(3), pairs);
        *nt__cast_word(buffer, tile.column + j, tile.row) = __byte_perm(upper, lower, 0x5410);
        *nt__cast_word(buffer, tile.column + j + 1, tile.row) = __byte_perm(upper, lower, 0x7632);
    }
}

/* Writes a buffer to `transposed`, which is [columns, nt__fp8_padded(rows)]. */
NT__INLINE void nt__store_transposed(char *transposed, size_t rows, size_t columns, int buffer,
                                     const nt__cast_tile &tile) {
    size_t padded = nt__fp8_padded(rows);
    unsigned row = threadIdx.x % 8 * 16;
#pragma unroll
    for (unsigned done = 0; done < NT__CAST_COLUMNS; done += NT__THREADS / 8) {
        unsigned column = done + threadIdx.x / 8;
        if (tile.left + column >= columns || tile.top + row >= padded) continue;
        nt__store_16(transposed + (tile.left + column) * padded + tile.top + row,
                     *(uint4 *)nt__cast_word(buffer, column, row));
    }
}

/* For a matrix that has been cast already. A block takes one tile. */
static __global__ void __launch_bounds__(NT__THREADS) nt__transpose_codes_kernel(nt__quantize_op op) {
    const nt__cast_tile tile(blockIdx.x, op.columns);
    size_t row = tile.top + tile.row, column = tile.left + tile.column;
    uint2 codes[4] = {};
#pragma unroll
    for (int i = 0; i < 4; i++)
        if (row + i < op.rows && column < op.columns)
            codes[i] = *(const uint2 *)((const char *)op.x + (row + i) * op.columns + column);
    nt__stage_codes(0, tile, codes);
    __syncthreads();
    nt__store_transposed((char *)op.transposed, op.rows, op.columns, 0, tile);
}

/* ---- Sources: what is cast ----
 * A source computes eight values of each of its outputs from eight of each of its inputs. All are [rows, width]. The
 * first two outputs lie side by side in one matrix, and a third is a matrix of its own. */

template <typename T> struct nt__stored_source {
    static constexpr int INPUTS = 1, OUTPUTS = 1;
    nt__quantize_op op;

    __device__ const T *input(int, size_t row) const { return (const T *)op.x + row * op.columns; }
    __device__ void make(float (&out)[OUTPUTS][8], const float (&in)[INPUTS][8], size_t) const {
#pragma unroll
        for (int i = 0; i < 8; i++) out[0][i] = in[0][i];
    }
};

/* An earlier kernel has computed rstd. */
template <typename T> struct nt__norm_source {
    static constexpr int INPUTS = 2, OUTPUTS = 1;
    nt__rmsnorm_op op;

    __device__ const T *input(int which, size_t row) const {
        return which ? (const T *)op.weight : (const T *)op.x + row * op.width;
    }
    __device__ void make(float (&out)[OUTPUTS][8], const float (&in)[INPUTS][8], size_t row) const {
        float r = op.rstd[row];
#pragma unroll
        for (int i = 0; i < 8; i++) out[0][i] = in[1][i] * in[0][i] * r;
    }
};

/* The forward pass has the one output y. The backward pass has d_gate and d_up, and perhaps y as a third. */
template <typename T, int COUNT> struct nt__swiglu_source {
    static constexpr int INPUTS = COUNT == 1 ? 2 : 3, OUTPUTS = COUNT;
    nt__swiglu_op op;

    __device__ const T *input(int which, size_t row) const {
        return which < 2 ? (const T *)op.gate_up + (2 * row + which) * op.width : (const T *)op.dy + row * op.width;
    }
    __device__ void make(float (&out)[OUTPUTS][8], const float (&in)[INPUTS][8], size_t) const {
        [[maybe_unused]] float y[8];
        if constexpr (COUNT == 1) nt__swiglu(out[0], op.activation, in[0], in[1]);
        else if constexpr (COUNT == 2) nt__swiglu_gradients(out[0], out[1], y, op.activation, in[0], in[1], in[2]);
        else nt__swiglu_gradients(out[0], out[1], out[2], op.activation, in[0], in[1], in[2]);
    }
};

template <typename T> using nt__swiglu_forward_source = nt__swiglu_source<T, 1>;
template <typename T> using nt__swiglu_backward_source = nt__swiglu_source<T, 2>;
template <typename T> using nt__swiglu_both_source = nt__swiglu_source<T, 3>;

/* ---- Casting ---- */

/* The codes of eight values times `factor`, the first in the lowest byte. From sm_89 on, two take one instruction. */
template <__nv_fp8_interpretation_t KIND> NT__INLINE uint2 nt__eight_codes(const float (&values)[8], float factor) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
        pairs[i] = __nv_cvt_float2_to_fp8x2({values[2 * i] * factor, values[2 * i + 1] * factor}, __NV_SATFINITE, KIND);
    return {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
}

template <typename T> NT__INLINE void nt__unpack8(float (&values)[8], const uint4 (&chunks)[sizeof(T) / 2]) {
    uint32_t words[2 * sizeof(T)];
    memcpy(words, chunks, sizeof words);
#pragma unroll
    for (size_t i = 0; i < 2 * sizeof(T); i++) {
        if constexpr (sizeof(T) == 2) nt__unpack2<T>(values + 2 * i, words[i]);
        else values[i] = __uint_as_float(words[i]);
    }
}

/* Rounds values as storing them as T would, so that fusing a cast changes no code. Returns the bits of their amax: bit
 * patterns are ordered as the magnitudes are, with NaN on top, so an amax is a maximum of integers. */
template <typename T> NT__INLINE uint32_t nt__round_and_amax(float (&values)[8]) {
    uint32_t amax = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        if constexpr (sizeof(T) == 2)
            if (i % 2 == 0) nt__unpack2<T>(values + i, nt__pack2<T>(values[i], values[i + 1]));
        amax = max(amax, __float_as_uint(values[i]) & 0x7FFFFFFFu);
    }
    return amax;
}

/* One launch of a cast. */
struct nt__cast_job {
    nt__quantize_op casts[2]; /* of the first two outputs, and of any third, whose amax is always known */
    size_t width;             /* of each output */
    enum { KNOWN_SCALE, PREDICTING, VERIFYING } stage;
    float *predicted; /* in the scratch: PREDICTING leaves its scale there for VERIFYING */
};

/* Computes and casts the thread's part of a tile, and returns its amax. All loads come first, so that their latencies
 * overlap; past the matrix's edge they repeat what lies inside it. */
template <typename T, typename Source>
NT__INLINE uint32_t nt__cast_part(uint2 (&codes)[Source::OUTPUTS][4], const Source &source, const nt__cast_job &job,
                                  const nt__cast_tile &tile, const float (&factors)[2]) {
    size_t rows = job.casts[0].rows, first = tile.top + tile.row, column = tile.left + tile.column;
    uint4 loaded[4][Source::INPUTS][sizeof(T) / 2];
    uint32_t amax = 0;
#pragma unroll
    for (int i = 0; i < 4 * Source::INPUTS; i++) {
        const T *from = source.input(i / 4, nt__min(first + i % 4, rows - 1)) + nt__min(column, job.width - 8);
#pragma unroll
        for (size_t chunk = 0; chunk < sizeof(T) / 2; chunk++)
            loaded[i % 4][i / 4][chunk] = ((const uint4 *)from)[chunk];
    }
#pragma unroll
    for (int row = 0; row < 4; row++) {
        float in[Source::INPUTS][8], out[Source::OUTPUTS][8];
#pragma unroll
        for (int i = 0; i < Source::INPUTS; i++) nt__unpack8<T>(in[i], loaded[row][i]);
        source.make(out, in, nt__min(first + row, rows - 1));
#pragma unroll
        for (int i = 0; i < Source::OUTPUTS; i++) {
            uint32_t largest = nt__round_and_amax<T>(out[i]);
            if (i < 2) amax = max(amax, largest);
            if (first + row >= rows) codes[i][row] = {0, 0};
            else if (job.casts[i / 2].to_type == NT__E4M3)
                codes[i][row] = nt__eight_codes<__NV_E4M3>(out[i], factors[i / 2]);
            else codes[i][row] = nt__eight_codes<__NV_E5M2>(out[i], factors[i / 2]);
        }
    }
    return amax;
}

/* The whole block calls. */
template <int OUTPUTS>
NT__INLINE void nt__store_codes(const uint2 (&codes)[OUTPUTS][4], const nt__cast_job &job, const nt__cast_tile &tile) {
    size_t rows = job.casts[0].rows, first = tile.top + tile.row, column = tile.left + tile.column;
    __syncthreads(); /* the previous tile has left the buffers */
#pragma unroll
    for (int i = 0; i < OUTPUTS; i++) {
        const nt__quantize_op &cast = job.casts[i / 2];
        if (cast.transposed) nt__stage_codes(i, tile, codes[i]);
#pragma unroll
        for (int row = 0; row < 4; row++)
            if (cast.row_major && first + row < rows && column < job.width)
                *(uint2 *)((char *)cast.row_major + (first + row) * cast.columns + i % 2 * job.width + column) =
                    codes[i][row];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < OUTPUTS; i++) {
        char *transposed = (char *)job.casts[i / 2].transposed;
        if (transposed)
            nt__store_transposed(transposed + i % 2 * job.width * nt__fp8_padded(rows), rows, job.width, i, tile);
    }
}

template <typename T, typename Source>
static __global__ void __launch_bounds__(NT__THREADS, sizeof(T) == 2 ? 2 : 1)
    nt__cast_kernel(Source source, nt__cast_job job) {
    const nt__quantize_op &cast = job.casts[0], &third = job.casts[1];
    float scale = job.stage == job.PREDICTING ? *cast.last_scale : nt__fp8_scale(*cast.amax, cast.to_type);
    float third_scale = Source::OUTPUTS > 2 ? nt__fp8_scale(*third.amax, third.to_type) : 1;
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        *(job.stage == job.PREDICTING ? job.predicted : cast.scale) = scale;
        if (job.stage == job.VERIFYING) *cast.last_scale = scale;
        if (Source::OUTPUTS > 2) *third.scale = third_scale;
    }
    if (job.stage == job.VERIFYING && *job.predicted == scale) return;

    const float factors[2] = {1 / scale, 1 / third_scale};
    uint32_t amax = 0;
    NT__EACH_ROW(number, nt__cast_tiles(cast.rows, job.width)) {
        const nt__cast_tile tile(number, job.width);
        uint2 codes[Source::OUTPUTS][4];
        amax = max(amax, nt__cast_part<T>(codes, source, job, tile, factors));
        nt__store_codes(codes, job, tile);
    }
    if (job.stage != job.PREDICTING) return;
    /* Atomics on one address are serialised, so a warp skips its own if the amax there is already higher. */
    amax = nt__warp_reduce<32>(amax, [](uint32_t a, uint32_t b) { return max(a, b); });
    if (nt__lane() == 0 && amax > *(volatile uint32_t *)cast.amax) atomicMax((uint32_t *)cast.amax, amax);
}

/* The verifying launch seldom has anything to do, so it gets few blocks. */
template <typename T, typename Source> static void nt__launch_cast(nt__cuda *cuda, Source source, nt__cast_job job) {
    size_t tiles = nt__cast_tiles(job.casts[0].rows, job.width);
    nt__launch_dims grid = {nt__min(tiles, NT__MAX_BLOCKS), NT__THREADS, Source::OUTPUTS * NT__CAST_BYTES};
    nt__launch(cuda, &nt__cast_kernel<T, Source>, grid, source, job);
    if (job.stage == job.KNOWN_SCALE) return;
    job.stage = job.VERIFYING;
    grid.blocks = nt__min(tiles, 4 * (size_t)cuda->multiprocessors);
    nt__launch(cuda, &nt__cast_kernel<T, Source>, grid, source, job);
}

template <template <typename> class Source, typename Op>
static void nt__run_cast(nt__cuda *cuda, const Op *op, size_t width, nt__quantize_op cast, nt__quantize_op third = {}) {
    nt__cast_job job = {
        {cast, third}, width, cast.compute_amax ? job.PREDICTING : job.KNOWN_SCALE, (float *)cuda->scratch};
    if (op->type == NT__F32) nt__launch_cast<float>(cuda, Source<float>{*op}, job);
    else if (op->type == NT__BF16) nt__launch_cast<nt__bf16>(cuda, Source<nt__bf16>{*op}, job);
    else nt__launch_cast<nt__f16>(cuda, Source<nt__f16>{*op}, job);
}

/* ---- The table's functions ---- */

static void nt__cuda_quantize(nt__backend *backend, const nt__quantize_op *op) {
    nt__cuda *cuda = nt__begin_op(backend, "quantize");
    nt__launch_dims grid = {nt__cast_tiles(op->rows, op->columns), NT__THREADS, NT__CAST_BYTES};
    if (nt__is_fp8(op->type)) nt__launch(cuda, &nt__transpose_codes_kernel, grid, *op);
    else nt__run_cast<nt__stored_source>(cuda, op, op->columns, *op);
}

static void nt__cuda_rmsnorm_forward(nt__backend *backend, const nt__rmsnorm_op *op) {
    nt__cuda *cuda = nt__begin_op(backend, "rmsnorm_forward");
    nt__rmsnorm_op rows = *op;
    if (op->cast.rows) rows.y = NULL;
    nt__launch_rmsnorm(cuda, &rows);
    if (op->cast.rows) nt__run_cast<nt__norm_source>(cuda, op, op->width, op->cast);
}

static void nt__cuda_swiglu_forward(nt__backend *backend, const nt__swiglu_op *op) {
    nt__cuda *cuda = nt__begin_op(backend, "swiglu_forward");
    if (op->cast.rows) nt__run_cast<nt__swiglu_forward_source>(cuda, op, op->width, op->cast);
    else nt__launch_swiglu_forward(cuda, op);
}

static void nt__cuda_swiglu_backward(nt__backend *backend, const nt__swiglu_op *op) {
    nt__cuda *cuda = nt__begin_op(backend, "swiglu_backward");
    if (op->cast.rows) nt__run_cast<nt__swiglu_both_source>(cuda, op, op->width, op->d_cast, op->cast);
    else if (op->d_cast.rows) nt__run_cast<nt__swiglu_backward_source>(cuda, op, op->width, op->d_cast);
    else nt__launch_swiglu_backward(cuda, op);
}

/* ==== [cuda-moe] =====================================================================================================
 * A mixture of experts: the router, dispatch and combine, the experts' activation, and the grouped GEMM.
 *
 * Each token is assigned to top_k experts, and the assignments are sorted by expert. The sort is stable and uses no
 * atomic counter, so each expert gets its rows in token order, and its weight gradient is the same sum each time. */

/* Blocks of one warp spread a few thousand tokens over the whole card. */
static nt__launch_dims nt__token_grid(size_t rows) {
    return {nt__min(nt__ceil_div<size_t>(rows, 32), NT__MAX_BLOCKS), 32, 0};
}

/* A thread takes a token. */
static __global__ void nt__router_topk_kernel(nt__route_op op) { NT__EACH_ITEM(n, op.rows) nt__router_topk(&op, n); }

/* A block takes an expert, and each of its warps a run of the assignments. An assignment's sorted position is the
 * number of those to earlier experts, plus those to its own expert in earlier runs, plus those before it in its run. */
static __global__ void nt__router_permute_kernel(nt__route_op op) {
    int expert = (int)blockIdx.x, earlier = 0, own = 0;
    size_t assignments = op.rows * op.top_k, run = nt__ceil_div<size_t>(assignments, blockDim.x) * 32;
    size_t first = nt__warp() * run, end = nt__min(first + run, assignments);
    for (size_t i = first + nt__lane(); i < end; i += 32) {
        earlier += op.topk_ids[i] < expert;
        own += op.topk_ids[i] == expert;
    }
    int *of_warp = (int *)(nt__shared_memory() + NT__REDUCE_BYTES);
    own = nt__warp_reduce<32>(own, nt__add_fn());
    if (nt__lane() == 0) of_warp[nt__warp()] = own;
    int start = nt__block_reduce(earlier, nt__add_fn()), next = start;
    for (int warp = 0; warp < nt__warp(); warp++) next += of_warp[warp];
    if (threadIdx.x == blockDim.x - 1) op.counts[expert] = next + own - start;
    for (size_t done = first; done < end; done += 32) {
        size_t i = done + nt__lane();
        bool is_own = i < end && op.topk_ids[i] == expert;
        unsigned lanes = __ballot_sync(0xFFFFFFFFu, is_own);
        if (is_own) nt__router_permute(&op, i, next + __popc(lanes & ((1u << nt__lane()) - 1)));
        next += __popc(lanes);
    }
}

/* A block counts a sequence's labelled tokens that went to one expert or, for the last index, all of them. */
static __global__ void nt__tokens_per_expert_kernel(nt__route_op op) {
    NT__EACH_ROW(index, op.rows / op.length * (op.experts + 1)) {
        size_t first = index / (op.experts + 1) * op.length, expert = index % (op.experts + 1);
        int count = 0;
        for (size_t n = first + threadIdx.x; n < first + op.length; n += blockDim.x) {
            bool counts = expert == op.experts;
            for (size_t j = 0; j < op.top_k; j++) counts |= (size_t)op.topk_ids[n * op.top_k + j] == expert;
            count += counts && op.labels[n] >= 0;
        }
        count = nt__block_reduce(count, nt__add_fn());
        if (threadIdx.x == 0) op.tokens_per_expert[index] = (float)count;
    }
}

static void nt__cuda_route_forward(nt__backend *backend, const nt__route_op *op) {
    nt__cuda *cuda = nt__begin_op(backend, "route_forward");
    size_t counts = op->tokens_per_expert ? op->rows / op->length * (op->experts + 1) : 0;
    nt__launch(cuda, &nt__router_topk_kernel, nt__token_grid(op->rows), *op);
    nt__launch(cuda, &nt__router_permute_kernel, {op->experts, NT__THREADS, 2 * NT__REDUCE_BYTES}, *op);
    nt__launch(cuda, &nt__tokens_per_expert_kernel, nt__row_grid(counts, op->length, NT__THREADS), *op);
}

/* A thread takes a token, and then an expert's load. */
static __global__ void nt__router_backward_kernel(nt__route_op op) {
    NT__EACH_ITEM(n, op.rows) nt__router_backward(&op, n);
    NT__EACH_ITEM(expert, op.experts) nt__add_expert_load(&op, expert);
}

static void nt__cuda_route_backward(nt__backend *backend, const nt__route_op *op) {
    nt__launch(nt__begin_op(backend, "route_backward"), &nt__router_backward_kernel, nt__token_grid(op->rows), *op);
}

/* A thread copies a pack of a token's row to the sorted position of each of its assignments. */
template <typename T, int N> static __global__ void nt__dispatch_kernel(nt__dispatch_op op) {
    size_t packs = op.width / N;
    NT__EACH_ITEM(item, op.rows * packs) {
        const int32_t *positions = op.permute_idx + item / packs * op.top_k;
        float values[N];
        nt__load(values, (const T *)op.x + item * N);
        for (size_t j = 0; j < op.top_k; j++) {
            nt__store((T *)op.sorted + positions[j] * op.width + item % packs * N, values);
        }
    }
}

/* A thread sums a pack of a token's row over its assignments. */
template <typename T, int N> static __global__ void nt__combine_kernel(nt__dispatch_op op) {
    size_t packs = op.width / N;
    NT__EACH_ITEM(item, op.rows * packs) {
        const int32_t *positions = op.permute_idx + item / packs * op.top_k;
        float sums[N] = {}, values[N];
        if (op.addend) nt__load(sums, (const T *)op.addend + item * N);
        for (size_t j = 0; j < op.top_k; j++) {
            nt__load(values, (const T *)op.sorted + positions[j] * op.width + item % packs * N);
            nt__add_pack(sums, values);
        }
        nt__store((T *)op.x + item * N, sums);
    }
}

static void nt__cuda_dispatch(nt__backend *backend, const nt__dispatch_op *op) {
    nt__cuda *cuda = nt__begin_op(backend, "dispatch");
    bool wide = nt__aligned(op->x, op->sorted) && nt__whole_packs(op->type, op->width);
    nt__launch_dims grid = nt__pack_grid(op->rows * op->width, op->type, wide);
    nt__launch(cuda, NT__VARIANT(nt__dispatch_kernel, op->type, wide), grid, *op);
}

static void nt__cuda_combine(nt__backend *backend, const nt__dispatch_op *op) {
    nt__cuda *cuda = nt__begin_op(backend, "combine");
    bool wide = nt__aligned(op->x, op->sorted, op->addend) && nt__whole_packs(op->type, op->width);
    nt__launch_dims grid = nt__pack_grid(op->rows * op->width, op->type, wide);
    nt__launch(cuda, NT__VARIANT(nt__combine_kernel, op->type, wide), grid, *op);
}

/* A block takes a row, since the gradient of the row's weight is a sum over it. With d_weights this is the backward
 * pass; without, dy is 0 and the gradients are not stored. */
template <typename T, int N> static __global__ void nt__expert_kernel(nt__expert_op op) {
    NT__EACH_ROW(row, op.rows) {
        T *gates = (T *)op.gate_up + (1 + op.has_up) * row * op.width, *ys = (T *)op.y + row * op.width;
        float weight = op.weights ? op.weights[row] : 1, d_weight = 0;
        for (size_t at = threadIdx.x * N; at < op.width; at += blockDim.x * N) {
            float gate[N], up[N] = {}, y[N] = {};
            nt__gating gating[N];
            nt__load(gate, gates + at);
            if (op.has_up) nt__load(up, gates + op.width + at);
            if (op.d_weights) nt__load(y, ys + at);
            nt__activate(gating, op.activation, gate);
#pragma unroll
            for (int i = 0; i < N; i++) {
                float f = gate[i] * gating[i].g, factor = op.has_up ? up[i] : 1, dy = y[i];
                d_weight += dy * (f * factor);
                y[i] = weight * (f * factor);
                gate[i] = weight * dy * factor * (gating[i].g + gate[i] * gating[i].slope);
                up[i] = weight * dy * f;
            }
            nt__store(ys + at, y);
            if (op.d_weights) nt__store(gates + at, gate);
            if (op.d_weights && op.has_up) nt__store(gates + op.width + at, up);
        }
        if (!op.d_weights) continue;
        d_weight = nt__block_reduce(d_weight, nt__add_fn());
        if (threadIdx.x == 0) op.d_weights[row] = d_weight;
    }
}

static void nt__cuda_expert(nt__backend *backend, const nt__expert_op *op) {
    nt__cuda *cuda = nt__begin_op(backend, "expert");
    bool wide = nt__aligned(op->gate_up, op->y) && nt__whole_packs(op->type, op->width);
    nt__launch_dims grid = nt__row_grid(op->rows, op->width / nt__pack_length(op->type, wide), NT__THREADS);
    nt__launch(cuda, NT__VARIANT(nt__expert_kernel, op->type, wide), grid, *op);
}

/* ---- The grouped GEMM, and the table's matmul ----
 * One launch computes the GEMMs of all experts, whose sizes only the device knows.
 *
 * A block makes 128 x 128 outputs of one group, and walks along k in steps of 64. Three steps' operands are in shared
 * memory at a time: one is multiplied while the next two arrive. Each warp has 16 rows in each half of the outputs. */

constexpr int NT__GROUPED_SIDE = 128, NT__GROUPED_STEP = 64, NT__GROUPED_STAGES = 3;

/* 128 rows of A or columns of B, in two halves. They lie as in device memory: with BY_K a row is a step of k. */
using nt__grouped_operand = nt__flash_tile<64, 64>[2];

union nt__grouped_shared {
    struct {
        nt__grouped_operand a, b;
    } stages[NT__GROUPED_STAGES];
    float sums[NT__GROUPED_SIDE][NT__GROUPED_SIDE + 8]; /* at the end. The gap spreads the rows over the banks */
};

/* The block starts to copy the step from `k` on. Zeros stand for what lies past `extent` or `depth`. */
template <bool BY_K, typename T>
NT__INLINE void nt__grouped_load(nt__grouped_operand &halves, nt__matrix_view<const T> from, int extent, int k,
                                 int depth) {
    int own_row = (int)threadIdx.x / 8, chunk = (int)threadIdx.x % 8;
    int rows = (BY_K ? depth - k : extent) - own_row, columns = (BY_K ? extent : depth - k) - 8 * chunk;
    nt__matrix_view<const T> own = BY_K ? from.from(k + own_row, 8 * chunk) : from.from(own_row, k + 8 * chunk);
#pragma unroll
    for (int i = 0; i < 8; i++) {
        int half = i / 4, row = i % 4 * 16 + (BY_K ? 0 : 64 * half), column = BY_K ? 64 * half : 0;
        bool valid = row < rows && column < columns;
        nt__copy_async(halves[half].at(row % 64, 0, own_row, chunk), valid ? own.from(row, column).at : from.at, valid);
    }
}

/* sums += a b for one step. With wgmma the product is only started. */
template <typename T, bool A_BY_K, bool B_BY_K>
NT__INLINE void nt__grouped_step(float (&sums)[2][16][4], nt__grouped_operand &a, nt__grouped_operand &b) {
    if (nt__has_wgmma()) {
        nt__wgmma_begin();
#pragma unroll
        for (int i = 0; i < 8; i++) {
            int m = i % 2, k = i / 2 * 16;
            nt__wgmma<T, A_BY_K, B_BY_K>(sums[m], a[m].chunks + (A_BY_K ? 8 * k : k / 8),
                                         b[0].chunks + (B_BY_K ? 8 * k : k / 8));
        }
        nt__wgmma_commit();
        return;
    }
    int lane = nt__lane(), row = lane % 8 + lane / 16 * 8, chunk = lane / 8 % 2;
#pragma unroll
    for (int k = 0; k < NT__GROUPED_STEP; k += 16) {
        uint32_t of_a[2][4], of_b[4];
#pragma unroll
        for (int m = 0; m < 2; m++) {
            if (A_BY_K) nt__ldmatrix_trans(of_a[m], a[m].at(k, 0, row, 2 * nt__warp() + chunk));
            else nt__ldmatrix(of_a[m], a[m].at(0, k / 8, 16 * nt__warp() + lane % 16, lane / 16));
        }
#pragma unroll
        for (int n = 0; n < 16; n += 2) {
            if (B_BY_K) nt__ldmatrix_trans(of_b, b[n / 8].at(k, n % 8, lane % 16, lane / 16));
            else nt__ldmatrix(of_b, b[n / 8].at(n % 8 * 8, k / 8, row, chunk));
#pragma unroll
            for (int m = 0; m < 2; m++) {
                nt__mma<T>(sums[m][n], of_a[m], of_b[0], of_b[1]);
                nt__mma<T>(sums[m][n + 1], of_a[m], of_b[2], of_b[3]);
            }
        }
    }
}

/* Finds the block's group, and its row of tiles within that. For a weight gradient all groups have equally many tiles;
 * otherwise the number depends on a group's rows, and a surplus block gets an empty GEMM. Lanes take 32 groups at a
 * time, and compute prefix sums of their rows and tiles. */
NT__INLINE nt__matmul_op nt__find_group(const nt__matmul_op &op, int &tile) {
    int rows_before = 0, tiles_before = 0;
    for (int done = 0; done < (int)op.groups; done += 32) {
        int group = done + nt__lane(), rows = group < (int)op.groups ? op.group_rows[group] : 0;
        int tiles = group < (int)op.groups ? nt__ceil_div(op.a_transposed ? (int)op.m : rows, NT__GROUPED_SIDE) : 0;
        int row_end = rows, tile_end = tiles;
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2) {
            int more_rows = __shfl_up_sync(0xFFFFFFFFu, row_end, distance);
            int more_tiles = __shfl_up_sync(0xFFFFFFFFu, tile_end, distance);
            row_end += nt__lane() >= distance ? more_rows : 0;
            tile_end += nt__lane() >= distance ? more_tiles : 0;
        }
        if (unsigned past = __ballot_sync(0xFFFFFFFFu, tiles_before + tile_end > tile)) {
            int lane = __ffs((int)past) - 1, first = rows_before + __shfl_sync(0xFFFFFFFFu, row_end - rows, lane);
            tile -= tiles_before + __shfl_sync(0xFFFFFFFFu, tile_end - tiles, lane);
            return nt__gemm_of_group(op, done + lane, first, __shfl_sync(0xFFFFFFFFu, rows, lane));
        }
        rows_before += __shfl_sync(0xFFFFFFFFu, row_end, 31);
        tiles_before += __shfl_sync(0xFFFFFFFFu, tile_end, 31);
    }
    return nt__gemm_of_group(op, 0, 0, 0);
}

/* The sums pass through shared memory, so that each thread can write packs of eight. `corner` is that of the block. */
NT__INLINE void nt__grouped_store(nt__grouped_shared &shared, const float (&sums)[2][16][4], const nt__matmul_op &op,
                                  size_t corner, int rows, int columns) {
    __syncthreads(); /* all warps are done with the operands */
    nt__each_value<2, 16>([&](int m, int n, int i) {
        float *pair = &shared.sums[nt__row_of(4 * m + nt__warp(), i)][nt__column_of(n, i)];
        if (i % 2 == 0) *(float2 *)pair = float2{sums[m][n][i], sums[m][n][i + 1]};
    });
    __syncthreads();
    int column = (int)threadIdx.x % 16 * 8;
    if (column >= columns) return;
    /* Eight rows wait for their addends together. */
    for (int first = (int)threadIdx.x / 16; first < rows; first += 64) {
        float values[8][8] = {}, own[8];
        auto at = [&](int i) { return corner + (size_t)nt__min(first + 8 * i, rows - 1) * op.out_stride + column; };
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (op.addend && first + 8 * i < rows) nt__load_as(op.out_type, values[i], op.addend, at(i));
#pragma unroll
        for (int i = 0; i < 8; i++) {
            nt__load(own, &shared.sums[first + 8 * i][column]);
            nt__add_pack(values[i], own);
            if (first + 8 * i < rows) nt__store_as(op.out_type, op.out, at(i), values[i]);
        }
    }
}

/* Neighbouring blocks take the same rows of A, which so stay in the cache, as does one expert's matrix. */
template <typename T, bool A_BY_K, bool B_BY_K>
static __global__ void __launch_bounds__(NT__TILE_THREADS, 2) nt__grouped_gemm_kernel(nt__matmul_op whole) {
    constexpr int SIDE = NT__GROUPED_SIDE, STEP = NT__GROUPED_STEP, STAGES = NT__GROUPED_STAGES;
    unsigned char *memory = nt__shared_memory();
    nt__grouped_shared &shared = *(nt__grouped_shared *)(memory + (0 - (uintptr_t)memory) % 1024);
    unsigned across = nt__ceil_div<unsigned>((unsigned)whole.n, SIDE);
    int tile = (int)(blockIdx.x / across);
    const nt__matmul_op op = nt__find_group(whole, tile);
    if (op.m == 0 || op.k == 0) return;
    size_t top = (size_t)tile * SIDE, left = (size_t)(blockIdx.x % across) * SIDE;
    int rows = (int)nt__min<size_t>(op.m - top, SIDE), columns = (int)nt__min<size_t>(op.n - left, SIDE),
        depth = (int)op.k;
    nt__matrix_view<const T> a = {(const T *)op.a, op.a_stride}, b = {(const T *)op.b, op.b_stride};
    auto fetch = [&](int k, int stage) {
        if (k < depth) {
            nt__grouped_load<A_BY_K>(shared.stages[stage].a, A_BY_K ? a.from(0, top) : a.from(top), rows, k, depth);
            nt__grouped_load<B_BY_K>(shared.stages[stage].b, B_BY_K ? b.from(0, left) : b.from(left), columns, k,
                                     depth);
        }
        nt__copy_commit();
    };

    float sums[2][16][4] = {};
    for (int stage = 0; stage < STAGES - 1; stage++) fetch(stage * STEP, stage);
    for (int k = 0, stage = 0; k < depth; k += STEP, stage = (stage + 1) % STAGES) {
        nt__copy_wait<STAGES - 2>();
        if (nt__has_wgmma()) nt__wgmma_publish();
        __syncthreads(); /* this step has arrived, and all warps are done with the one before */
        nt__grouped_step<T, A_BY_K, B_BY_K>(sums, shared.stages[stage].a, shared.stages[stage].b);
        fetch(k + (STAGES - 1) * STEP, (stage + STAGES - 1) % STAGES);
        if (nt__has_wgmma()) {
            nt__wgmma_wait(sums[0]);
            nt__wgmma_wait(sums[1]);
        }
    }
    nt__grouped_store(shared, sums, op, top * op.out_stride + left, rows, columns);
}

/* From this many multiplications for each group on, cuBLASLt's faster kernels are worth a wait for the device. */
constexpr double NT__LARGE_GROUP = 2e10;

/* Whether the host must download a grouped matmul's row counts, and call cuBLASLt for each group. That is for large
 * groups, and for all that the kernel above cannot take: fp32, a GPU before sm_80, or rows that are not aligned. */
static bool nt__needs_gemm_per_group(const nt__cuda *cuda, const nt__matmul_op *op) {
    if (op->groups == 0) return false;
    size_t along_rows = op->a_transposed ? op->m : op->k;
    bool aligned = nt__aligned(op->a, op->b, op->out, op->addend) &&
                   (along_rows | op->n | op->a_stride | op->b_stride | op->out_stride | op->group_stride) % 8 == 0;
    if (!cuda->has_flash || op->type == NT__F32 || !aligned || along_rows == 0) return true;
    return (double)op->m * (double)op->n * (double)op->k / (double)op->groups >= NT__LARGE_GROUP;
}

static void nt__gemm_per_group(nt__cuda *cuda, const nt__matmul_op *op) {
    int32_t rows[NT__MAX_EXPERTS];
    cuda->table.download(&cuda->table, rows, op->group_rows, op->groups * sizeof *rows);
    cuda->operation = "matmul";
    for (size_t group = 0, first = 0; group < op->groups; first += (size_t)rows[group++]) {
        nt__matmul_op product = nt__gemm_of_group(*op, group, first, (size_t)rows[group]);
        if (rows[group]) nt__single_matmul(cuda, &product);
    }
}

/* Each group's last tile may be partly empty, so there are at most as many more tiles as groups. */
template <typename T> static void nt__grouped_matmul(nt__cuda *cuda, const nt__matmul_op *op) {
    size_t down = op->a_transposed ? op->groups * nt__ceil_div<size_t>(op->m, NT__GROUPED_SIDE)
                                   : op->m / NT__GROUPED_SIDE + op->groups;
    nt__launch_dims grid = {down * nt__ceil_div<size_t>(op->n, NT__GROUPED_SIDE), NT__TILE_THREADS,
                            sizeof(nt__grouped_shared) + 1024};
    if (op->a_transposed) nt__launch(cuda, &nt__grouped_gemm_kernel<T, true, true>, grid, *op);
    else if (op->b_transposed) nt__launch(cuda, &nt__grouped_gemm_kernel<T, false, false>, grid, *op);
    else nt__launch(cuda, &nt__grouped_gemm_kernel<T, false, true>, grid, *op);
}

static void nt__cuda_matmul(nt__backend *backend, const nt__matmul_op *op) {
    nt__cuda *cuda = nt__begin_op(backend, "matmul");
    if (op->groups == 0) nt__single_matmul(cuda, op);
    else if (nt__needs_gemm_per_group(cuda, op)) nt__gemm_per_group(cuda, op);
    else if (op->type == NT__BF16) nt__grouped_matmul<nt__bf16>(cuda, op);
    else nt__grouped_matmul<nt__f16>(cuda, op);
}

/* ==== [cuda-mamba] ===================================================================================================
 * Mamba's (Gu and Dao, 2023) convolution and selective scan. Both split [batch * length, width] in the same way.
 *
 * A thread takes one channel (a column) over one chunk of 16 tokens, which it holds in registers. A block takes 128
 * adjacent channels of a chunk, so its loads are coalesced. A parameter's gradient is left in the operation's own
 * scratch as one partial sum for each chunk, and a last kernel adds those in order. */

constexpr int NT__CHUNK = (int)NT__SCAN_CHUNK, NT__CHUNK_THREADS = 128;

/* This thread's chunk and channel, and its access to them in a matrix of type T. */
template <typename T> struct nt__chunk_thread {
    size_t chunk;        /* counted over all sequences */
    size_t row, channel; /* the chunk's first row */
    int before, after;   /* the sequence's tokens before that row, and from it on */
    bool real;           /* else the channel lies past the last; it loads zeros and stores nothing */

    __device__ nt__chunk_thread(size_t length, size_t width) {
        unsigned blocks = (unsigned)nt__ceil_div<size_t>(width, NT__CHUNK_THREADS);
        unsigned chunks = (unsigned)nt__scan_chunks(length), own = blockIdx.x / blocks;
        chunk = own;
        before = (int)(own % chunks) * NT__CHUNK;
        after = (int)length - before;
        row = own / chunks * length + before;
        channel = (size_t)(blockIdx.x % blocks) * NT__CHUNK_THREADS + threadIdx.x;
        real = channel < width;
    }
    /* Token t counts from the chunk's first, and may lie outside the chunk. */
    __device__ bool has(int t) const { return t >= -before && t < after; }
    __device__ float load(const void *matrix, size_t stride, int t) const {
        return real && has(t) ? nt__widen(((const T *)matrix)[(row + t) * stride + channel]) : 0;
    }
    __device__ void store(void *matrix, size_t stride, int t, float value) const {
        if (real && has(t)) ((T *)matrix)[(row + t) * stride + channel] = nt__narrow<T>(value);
    }
    /* This channel's value in a parameter [width, columns], or 0 if the parameter is NULL. */
    __device__ float parameter(const void *matrix, size_t columns = 1, size_t column = 0) const {
        return real && matrix ? nt__widen(((const T *)matrix)[channel * columns + column]) : 0;
    }
    /* The index of [chunk][j][channel] in an array [chunks, rows + 1, width]. */
    __device__ size_t cell(size_t rows, size_t width, size_t j) const {
        return (chunk * (rows + 1) + j) * width + channel;
    }
};

template <typename Op> NT__HOST_DEVICE size_t nt__all_chunks(const Op &op) {
    return op.batch * nt__scan_chunks(op.length);
}

template <typename Op> static nt__launch_dims nt__chunk_grid(const Op &op, size_t shared_bytes) {
    return {nt__all_chunks(op) * nt__ceil_div<size_t>(op.width, NT__CHUNK_THREADS), NT__CHUNK_THREADS, shared_bytes};
}

/* The instance of kernel<T, BACKWARD> for a type. */
#define NT__CHUNK_VARIANT(kernel, type, pass)                                                            \
    nt__by_type(type, &kernel<float, (pass) == NT__BACKWARD>, &kernel<nt__bf16, (pass) == NT__BACKWARD>, \
                &kernel<nt__f16, (pass) == NT__BACKWARD>)

/* Sums `parts` [count, columns + 1, width] over the chunks. The first `columns` rows are added, transposed, to `matrix`
 * [width, columns], and the last to `vector` [width] unless that is NULL. A thread makes one sum. */
static __global__ void nt__add_chunk_sums_kernel(void *matrix, void *vector, nt__dtype type, size_t width,
                                                 size_t columns, const float *parts, size_t count) {
    size_t each = (columns + 1) * width;
    NT__EACH_ITEM(item, vector ? each : each - width) {
        size_t column = item / width, channel = item % width;
        float sum = 0;
#pragma unroll 16
        for (size_t i = 0; i < count; i++) sum += parts[i * each + item];
        void *to = column < columns ? matrix : vector;
        size_t at = column < columns ? channel * columns + column : channel;
        nt__store_one(type, to, at, nt__load_one(type, to, at) + sum);
    }
}

/* ---- The causal convolution, with its SiLU ----
 * A chunk's outputs depend on a few tokens before it, and the gradient of its inputs on a few tokens after it. The
 * thread loads those too, as its "halo", so that threads exchange nothing. */

/* A thread takes a channel of a chunk. weights[back] multiplies the token that lies `back` places earlier, and token t
 * is x[HALO + t]. The backward pass recomputes the forward's sums. Loops run to NT__MAX_TAPS so that they unroll. */
template <typename T, bool BACKWARD>
static __global__ void __launch_bounds__(NT__CHUNK_THREADS) nt__conv_kernel(nt__conv_op op) {
    constexpr int TAPS = NT__MAX_TAPS, HALO = TAPS - 1, TOKENS = NT__CHUNK + (BACKWARD ? HALO : 0);
    const nt__chunk_thread<T> me(op.length, op.width);
    const int taps = (int)op.taps, end = NT__CHUNK + (BACKWARD ? taps - 1 : 0);
    if (!me.real) return;
    float weights[TAPS], x[HALO + TOKENS], dy[TOKENS], bias = me.parameter(op.bias);
    float d_weights[TAPS] = {}, dx[NT__CHUNK] = {}, d_bias = 0;
#pragma unroll
    for (int back = 0; back < TAPS; back++)
        weights[back] = back < taps ? me.parameter(op.weight, taps, taps - 1 - back) : 0;
#pragma unroll
    for (int t = -HALO; t < TOKENS; t++) x[HALO + t] = t > -taps && t < end ? me.load(op.x, op.x_stride, t) : 0;
#pragma unroll
    for (int t = 0; t < TOKENS; t++) dy[t] = BACKWARD && t < end ? me.load(op.dy, op.width, t) : 0;
#pragma unroll
    for (int t = 0; t < TOKENS; t++) {
        if (t >= end || !me.has(t)) continue;
        /* The taps that fall within the token's document. */
        int live = op.doc_starts ? min(taps, me.before + t + 1 - op.doc_starts[me.row + t]) : taps;
        float sum = bias;
#pragma unroll
        for (int back = 0; back < TAPS; back++)
            if (back < live) sum += weights[back] * x[HALO + t - back];
        nt__gating gating = nt__sigmoid(sum, 1);
        if constexpr (BACKWARD) {
            float d_sum = dy[t] * (gating.g + sum * gating.slope);
            if (t < NT__CHUNK) d_bias += d_sum;
#pragma unroll
            for (int back = 0; back < TAPS; back++) {
                if (back < live && t < NT__CHUNK) d_weights[back] += d_sum * x[HALO + t - back];
                if (back < live && t >= back && t - back < NT__CHUNK) dx[t - back] += d_sum * weights[back];
            }
        } else {
            me.store(op.y, op.width, t, sum * gating.g);
        }
    }
    if constexpr (BACKWARD) {
#pragma unroll
        for (int t = 0; t < NT__CHUNK; t++) me.store(op.dx, op.x_stride, t, dx[t]);
#pragma unroll
        for (int back = 0; back < TAPS; back++)
            if (back < taps) op.scratch[me.cell(taps, op.width, taps - 1 - back)] = d_weights[back];
        op.scratch[me.cell(taps, op.width, taps)] = d_bias;
    }
}

static void nt__cuda_conv_forward(nt__backend *backend, const nt__conv_op *op) {
    nt__cuda *cuda = nt__begin_op(backend, "conv_forward");
    nt__launch(cuda, NT__CHUNK_VARIANT(nt__conv_kernel, op->type, NT__FORWARD), nt__chunk_grid(*op, 0), *op);
}

static void nt__cuda_conv_backward(nt__backend *backend, const nt__conv_op *op) {
    nt__cuda *cuda = nt__begin_op(backend, "conv_backward");
    nt__launch(cuda, NT__CHUNK_VARIANT(nt__conv_kernel, op->type, NT__BACKWARD), nt__chunk_grid(*op, 0), *op);
    nt__launch(cuda, &nt__add_chunk_sums_kernel, nt__item_grid((op->taps + 1) * op->width), op->d_weight, op->d_bias,
               op->grad_type, op->width, op->taps, (const float *)op->scratch, nt__all_chunks(*op));
}

/* ---- The selective scan, parallel over the chunks of a sequence ----
 * The recurrence is linear, so a chunk turns the state s that enters it into decay * s + what it makes of a state of 0,
 * where decay = exp(A * the sum of its steps). So the scan takes three kernels:
 *   1. each chunk finds those two things;
 *   2. a short scan over chunks, with a thread for each channel and state, finds the state that enters each;
 *   3. each chunk runs again from that state, and gives its outputs.
 * The state's gradient obeys the same recurrence backwards in time, and takes the same three steps beside it.
 *
 * With S states a channel, the operation's scratch holds three arrays of floats:
 *   states    [chunks, S + 1, width]       in the last row, the sum of the chunk's steps, or -1 if a document starts
 *   d_states  [chunks, S + 1, width]       step 3 replaces them with each chunk's part of d_a_log and d_skip
 *   parts     [warps, chunks, S, 2 * 16]   each warp's part of the gradient of B and C */

NT__HOST_DEVICE float *nt__scan_d_states(const nt__scan_op &op) {
    return op.scratch + nt__all_chunks(op) * (op.states + 1) * op.width;
}

NT__INLINE float *nt__scan_parts(const nt__scan_op &op, size_t warp, size_t chunk) {
    return op.scratch + 2 * nt__all_chunks(op) * (op.states + 1) * op.width +
           (warp * nt__all_chunks(op) + chunk) * op.states * 32;
}

/* A thread's chunk with its inputs loaded. The whole block must construct it, as B and C, which all channels read, go
 * to shared memory. Tokens past the sequence's end have a step of 0, and so leave the state alone. */
template <typename T> struct nt__scan_ctx : nt__chunk_thread<T> {
    const float *b, *c, *resets; /* in shared memory: [S, 16] twice, and [16] with -infinity where a document starts */
    float step[NT__CHUNK], inflow[NT__CHUNK], dt_bias; /* inflow = step * u */

    __device__ nt__scan_ctx(const nt__scan_op &op) : nt__chunk_thread<T>(op.length, op.width) {
        float *shared = (float *)nt__shared_memory();
        unsigned columns = 2 * (unsigned)op.states;
        for (unsigned i = threadIdx.x; i < columns * NT__CHUNK; i += NT__CHUNK_THREADS) {
            unsigned t = i / columns, column = i % columns;
            shared[column * NT__CHUNK + t] =
                this->has((int)t) ? nt__widen(((const T *)op.bc)[(this->row + t) * op.bc_stride + column]) : 0;
        }
        if (int t = (int)threadIdx.x; t < NT__CHUNK) {
            bool starts = op.doc_starts && this->has(t) && op.doc_starts[this->row + t] == this->before + t;
            shared[columns * NT__CHUNK + t] = starts ? -INFINITY : 0;
        }
        b = shared;
        c = b + op.states * NT__CHUNK;
        resets = c + op.states * NT__CHUNK;
        dt_bias = this->parameter(op.dt_bias);
#pragma unroll
        for (int t = 0; t < NT__CHUNK; t++) {
            float dt = this->load(op.dt, op.width, t) + dt_bias;
            step[t] = this->has(t) ? fmaxf(dt, 0) + log1pf(__expf(-fabsf(dt))) : 0; /* softplus */
            inflow[t] = step[t] * this->load(op.u, op.width, t);
        }
        __syncthreads();
    }
    __device__ float a(const nt__scan_op &op, size_t n) const { return -expf(this->parameter(op.a_log, op.states, n)); }
    __device__ float decay(float a, int t) const { return nt__exp2(fmaf(step[t], a * NT__LOG2_E, resets[t])); }
    /* The gradient of y before the gate. */
    __device__ float ungated_dy(const nt__scan_op &op, int t) const {
        float z = this->load(op.z, op.z_stride, t);
        return this->load(op.dy, op.width, t) * z * nt__sigmoid(z, 1).g;
    }
};

/* Step 1. A thread takes a channel of a chunk. A state that enters reaches token t's output through the decays up to t,
 * whose product is `reach`; the gradient goes back by the same factor. */
template <typename T, bool BACKWARD>
static __global__ void __launch_bounds__(NT__CHUNK_THREADS) nt__scan_summary_kernel(nt__scan_op op) {
    const nt__scan_ctx<T> me(op);
    if (!me.real) return;
    float dy[NT__CHUNK], span = 0, cut = 0;
#pragma unroll
    for (int t = 0; t < NT__CHUNK; t++) {
        dy[t] = BACKWARD ? me.ungated_dy(op, t) : 0;
        span += me.step[t];
        cut += me.resets[t];
    }
    op.scratch[me.cell(op.states, op.width, op.states)] = cut < 0 ? -1 : span;
    for (size_t n = 0; n < op.states; n++) {
        float a = me.a(op, n), state = 0, reach = 1, d_state = 0;
#pragma unroll
        for (int t = 0; t < NT__CHUNK; t++) {
            float decay = me.decay(a, t);
            state = fmaf(decay, state, me.inflow[t] * me.b[n * NT__CHUNK + t]);
            reach *= decay;
            d_state += reach * dy[t] * me.c[n * NT__CHUNK + t];
        }
        op.scratch[me.cell(op.states, op.width, n)] = state;
        if (BACKWARD) nt__scan_d_states(op)[me.cell(op.states, op.width, n)] = d_state;
    }
}

/* Step 2, in place. A thread takes one state of one channel through a whole sequence: forwards, or in the second half
 * of the items backwards for its gradient. It loads several chunks before it stores any, so that it waits for memory
 * once for all of them. */
static __global__ void nt__scan_carry_kernel(nt__scan_op op, size_t items) {
    constexpr int AT_ONCE = 8;
    size_t chunks = nt__scan_chunks(op.length), each = (op.states + 1) * op.width;
    NT__EACH_ITEM(item, items) {
        size_t channel = item % op.width, n = item / op.width % op.states, sequence = item / op.width / op.states;
        bool back = sequence >= op.batch;
        size_t origin = (back ? sequence - op.batch : sequence) * chunks * each + channel;
        float *values = (back ? nt__scan_d_states(op) : op.scratch) + origin + n * op.width;
        const float *spans = op.scratch + origin + op.states * op.width;
        float carried = op.state ? op.state[item] : 0;
        float a = -expf(nt__load_one(op.type, op.a_log, channel * op.states + n)) * NT__LOG2_E;
        for (size_t first = 0; first < chunks; first += AT_ONCE) {
            float own[AT_ONCE], span[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                size_t at = (back ? chunks - 1 - first - i : first + i) * each;
                own[i] = first + i < chunks ? values[at] : 0;
                span[i] = first + i < chunks ? spans[at] : 0;
            }
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                if (first + i >= chunks) continue;
                values[(back ? chunks - 1 - first - i : first + i) * each] = carried;
                carried = fmaf(span[i] < 0 ? 0 : nt__exp2(span[i] * a), carried, own[i]);
            }
        }
        if (op.state) op.state[item] = carried;
    }
}

/* Step 3 of the forward pass. */
template <typename T> NT__INLINE void nt__scan_outputs(const nt__scan_op &op, const nt__scan_ctx<T> &me) {
    if (!me.real) return;
    float y[NT__CHUNK] = {}, z[NT__CHUNK], u[NT__CHUNK], skip = me.parameter(op.skip);
    for (size_t n = 0; n < op.states; n++) {
        float a = me.a(op, n), state = op.scratch[me.cell(op.states, op.width, n)];
#pragma unroll
        for (int t = 0; t < NT__CHUNK; t++) {
            state = fmaf(me.decay(a, t), state, me.inflow[t] * me.b[n * NT__CHUNK + t]);
            y[t] = fmaf(state, me.c[n * NT__CHUNK + t], y[t]);
        }
    }
#pragma unroll
    for (int t = 0; t < NT__CHUNK; t++) {
        z[t] = me.load(op.z, op.z_stride, t);
        u[t] = me.load(op.u, op.width, t);
    }
#pragma unroll
    for (int t = 0; t < NT__CHUNK; t++)
        me.store(op.y, op.width, t, fmaf(skip, u[t], y[t]) * (z[t] * nt__sigmoid(z[t], 1).g));
}

/* Gives lane i the warp's sum of values[i]. In each round a lane keeps one half of its values and trades the other,
 * so 32 sums take 31 shuffles. */
template <int HALF = 16> NT__INLINE float nt__warp_reduce_scatter(float (&values)[32]) {
    bool upper = nt__lane() & HALF;
#pragma unroll
    for (int i = 0; i < HALF; i++) {
        float low = values[i], high = values[i + HALF];
        values[i] = (upper ? high : low) + __shfl_xor_sync(0xFFFFFFFFu, upper ? low : high, HALF);
    }
    if constexpr (HALF > 1) return nt__warp_reduce_scatter<HALF / 2>(values);
    else return values[0];
}

/* For each token of a chunk: the output before the gate and without the skip term, its gradient, and the gradients of
 * the inflow and of the step. d_step holds only the part that comes by way of the decays. */
struct nt__scan_sums {
    float y[NT__CHUNK], dy[NT__CHUNK], d_inflow[NT__CHUNK], d_step[NT__CHUNK];
};

/* Recomputes state n for each token of the chunk, and propagates its gradient back. The whole warp calls. */
template <typename T>
NT__INLINE void nt__scan_state_backward(const nt__scan_op &op, const nt__scan_ctx<T> &me, nt__scan_sums &sums,
                                        size_t n) {
    static_assert(2 * NT__CHUNK == 32, "a lane takes the gradient of one token's B or C");
    size_t cell = me.cell(op.states, op.width, n);
    float a = me.a(op, n), decays[NT__CHUNK], previous[NT__CHUNK], d_bc[32], d_a = 0;
    float state = me.real ? op.scratch[cell] : 0, d_state = me.real ? nt__scan_d_states(op)[cell] : 0;
#pragma unroll
    for (int t = 0; t < NT__CHUNK; t++) {
        decays[t] = me.decay(a, t);
        previous[t] = state;
        state = fmaf(decays[t], state, me.inflow[t] * me.b[n * NT__CHUNK + t]);
        sums.y[t] = fmaf(state, me.c[n * NT__CHUNK + t], sums.y[t]);
    }
#pragma unroll
    for (int t = NT__CHUNK - 1; t >= 0; t--) {
        d_state += sums.dy[t] * me.c[n * NT__CHUNK + t];
        d_bc[t] = d_state * me.inflow[t];
        d_bc[NT__CHUNK + t] = sums.dy[t] * state;
        sums.d_inflow[t] += d_state * me.b[n * NT__CHUNK + t];
        d_state *= decays[t];
        state = previous[t];
        sums.d_step[t] += d_state * state * a;
        d_a += d_state * state * me.step[t];
    }
    if (me.real) nt__scan_d_states(op)[cell] = d_a * a;
    nt__scan_parts(op, me.channel / 32, me.chunk)[n * 32 + nt__lane()] = nt__warp_reduce_scatter(d_bc);
}

/* Step 3 of the backward pass. The inputs are loaded again at the end, which spares their registers. */
template <typename T> NT__INLINE void nt__scan_gradients(const nt__scan_op &op, const nt__scan_ctx<T> &me) {
    if (me.channel - nt__lane() >= op.width) return;
    nt__scan_sums sums = {};
    float skip = me.parameter(op.skip), d_skip = 0, u[NT__CHUNK], z[NT__CHUNK], dy[NT__CHUNK], dt[NT__CHUNK];
#pragma unroll
    for (int t = 0; t < NT__CHUNK; t++) sums.dy[t] = me.ungated_dy(op, t);
#pragma unroll 1
    for (size_t n = 0; n < op.states; n++) nt__scan_state_backward(op, me, sums, n);
    /* These shuffles change nothing, but keep nvcc from holding every address and bound through that loop. */
    nt__chunk_thread<T> again = me;
    again.row = __shfl_sync(0xFFFFFFFFu, me.row, 0);
    again.after = __shfl_sync(0xFFFFFFFFu, me.after, 0);
#pragma unroll
    for (int t = 0; t < NT__CHUNK; t++) {
        u[t] = again.load(op.u, op.width, t);
        dt[t] = again.load(op.dt, op.width, t) + me.dt_bias;
        z[t] = again.load(op.z, op.z_stride, t);
        dy[t] = again.load(op.dy, op.width, t);
    }
#pragma unroll
    for (int t = 0; t < NT__CHUNK; t++) {
        nt__gating gate = nt__sigmoid(z[t], 1);
        float y = fmaf(skip, u[t], sums.y[t]);
        again.store(op.d_dt, op.width, t, (sums.d_step[t] + sums.d_inflow[t] * u[t]) * nt__sigmoid(dt[t], 1).g);
        again.store(op.du, op.width, t, sums.d_inflow[t] * me.step[t] + sums.dy[t] * skip);
        again.store(op.dz, op.z_stride, t, dy[t] * y * (gate.g + z[t] * gate.slope));
        if (op.y) again.store(op.y, op.width, t, y * (z[t] * gate.g));
        d_skip += sums.dy[t] * u[t];
    }
    if (me.real) nt__scan_d_states(op)[me.cell(op.states, op.width, op.states)] = d_skip;
}

/* Step 3. A thread takes a channel of a chunk. */
template <typename T, bool BACKWARD>
static __global__ void __launch_bounds__(NT__CHUNK_THREADS) nt__scan_kernel(nt__scan_op op) {
    const nt__scan_ctx<T> me(op);
    if constexpr (BACKWARD) nt__scan_gradients(op, me);
    else nt__scan_outputs(op, me);
}

/* All channels read B and C, so their gradient is the sum of all warps' parts. A thread makes one value of d_bc. */
static __global__ void nt__scan_add_parts_kernel(nt__scan_op op) {
    size_t chunks = nt__scan_chunks(op.length);
    NT__EACH_ITEM(item, nt__all_chunks(op) * op.states * 32) {
        size_t chunk = item / 32 / op.states, column = item / 32 % op.states + item / NT__CHUNK % 2 * op.states;
        size_t t = chunk % chunks * NT__CHUNK + item % NT__CHUNK;
        float sum = 0;
#pragma unroll 8
        for (size_t warp = 0; warp < nt__ceil_div<size_t>(op.width, 32); warp++)
            sum += nt__scan_parts(op, warp, 0)[item];
        if (t < op.length)
            nt__store_one(op.type, op.d_bc, (chunk / chunks * op.length + t) * op.bc_stride + column, sum);
    }
}

template <nt__pass PASS> static void nt__launch_scan(nt__cuda *cuda, const nt__scan_op &op) {
    nt__launch_dims grid = nt__chunk_grid(op, (2 * op.states + 1) * NT__CHUNK * sizeof(float));
    size_t items = (PASS == NT__BACKWARD ? 2 : 1) * op.batch * op.states * op.width;
    nt__launch(cuda, NT__CHUNK_VARIANT(nt__scan_summary_kernel, op.type, PASS), grid, op);
    nt__launch(cuda, &nt__scan_carry_kernel, nt__item_grid(items), op, items);
    nt__launch(cuda, NT__CHUNK_VARIANT(nt__scan_kernel, op.type, PASS), grid, op);
}

static void nt__cuda_scan_forward(nt__backend *backend, const nt__scan_op *op) {
    nt__launch_scan<NT__FORWARD>(nt__begin_op(backend, "scan_forward"), *op);
}

static void nt__cuda_scan_backward(nt__backend *backend, const nt__scan_op *op) {
    nt__cuda *cuda = nt__begin_op(backend, "scan_backward");
    nt__launch_scan<NT__BACKWARD>(cuda, *op);
    nt__launch(cuda, &nt__scan_add_parts_kernel, nt__item_grid(nt__all_chunks(*op) * op->states * 32), *op);
    nt__launch(cuda, &nt__add_chunk_sums_kernel, nt__item_grid((op->states + 1) * op->width), op->d_a_log, op->d_skip,
               op->grad_type, op->width, op->states, (const float *)nt__scan_d_states(*op), nt__all_chunks(*op));
}

/* ==== [cuda-graphs] ==================================================================================================
 * A CUDA graph is a sequence of launches that the driver has prepared, and starts with one call. It helps a small
 * model, whose kernels are shorter than the time it takes to launch them.
 *
 * A graph freezes its kernels' arguments, and the usual bug is to replay one whose pointers have moved. Here the host's
 * code runs every time. Between graph_begin and graph_end each operation is only recorded. The bytes of the recorded
 * sequence are the key to a cache of graphs, so another argument is simply another graph. A sequence runs eagerly the
 * first time, when libraries make their plans and kernels are loaded; the second time it is captured.
 *
 * Any operation that is not listed below first runs the recorded ones, through nt__begin_op. So a collective or a
 * transfer ends a sequence, and is never captured. */

/* To be listed, an operation must take one struct that points to no host memory, and must not wait or allocate when it
 * is given the same struct again. `update` is left out because its learning rate changes with every step. Attention and
 * `zero` are recorded too, by functions of their own. */
#define NT__GRAPHED_OPERATIONS(X) \
    X(copy)                       \
    X(axpby)                      \
    X(softcap)                    \
    X(matmul)                     \
    X(embed_forward)              \
    X(embed_backward)             \
    X(rmsnorm_forward)            \
    X(rmsnorm_backward)           \
    X(bias_forward)               \
    X(bias_backward)              \
    X(rope)                       \
    X(swiglu_forward)             \
    X(swiglu_backward)            \
    X(logit_summary)              \
    X(cross_entropy)              \
    X(sum)                        \
    X(merge)                      \
    X(quantize)                   \
    X(route_forward)              \
    X(route_backward)             \
    X(dispatch)                   \
    X(combine)                    \
    X(expert)                     \
    X(conv_forward)               \
    X(conv_backward)              \
    X(scan_forward)               \
    X(scan_backward)

constexpr size_t NT__MIN_GRAPH_OPS = 3;                 /* operations; fewer are launched as they are */
constexpr size_t NT__MAX_CACHED_OPS = 32768;            /* operations, in the whole cache */
constexpr size_t NT__GRAPH_RESERVE = (size_t)256 << 20; /* graphs take device memory, but not the last of it */

/* A cache entry: a sequence that was seen before. Its `count` recorded operations follow it in memory. */
struct nt__graph_entry {
    nt__graph_entry *next; /* with the same hash */
    size_t count;
    cudaGraphExec_t graph; /* NULL until it comes a second time */
};

/* ---- Recording an operation ----
 * The padding between a struct's members holds anything, and would make equal operations look different. C++ cannot
 * list members, but in Op{a, b, ...} each initialiser is converted to its member's type, in order, and so learns it. */

template <typename T> static void nt__copy_without_padding(char *to, const char *from);

/* Converts to any type T, and as it does so copies the next member, which must then be a T. */
struct nt__member_copier {
    char *to;
    const char *from;
    size_t *offset;
    template <typename T> operator T() const {
        size_t start = nt__round_up(*offset, alignof(T));
        nt__copy_without_padding<T>(to + start, from + start);
        *offset = start + sizeof(T);
        return T();
    }
};

/* Builds Op{copier, copier, ...} with as many copiers as Op has members. The int overload is preferred, and adds one
 * for as long as that compiles; then only the long overload is left, which evaluates the list. */
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"
#pragma GCC diagnostic ignored "-Wmissing-braces"
template <typename Op, typename... Copiers> static void nt__copy_members(long, nt__member_copier, Copiers... copiers) {
    (void)Op{copiers...};
}
template <typename Op, typename... Copiers>
static auto nt__copy_members(int, nt__member_copier one, Copiers... copiers) -> decltype((void)Op{copiers..., one}) {
    nt__copy_members<Op>(0, one, copiers..., one);
}
#pragma GCC diagnostic pop

template <typename T> static void nt__copy_without_padding(char *to, const char *from) {
    [[maybe_unused]] size_t offset = 0;
    if constexpr (std::is_class_v<T>) nt__copy_members<T>(0, {to, from, &offset});
    else memcpy(to, from, sizeof(T));
}

template <typename Op, void (*RUN)(nt__cuda *, const Op *)>
static void nt__run_recorded(nt__cuda *cuda, const nt__recorded_op *record) {
    Op op;
    memcpy(&op, record->op, sizeof op);
    RUN(cuda, &op);
}

/* Runs the operation, or between graph_begin and graph_end records it. What runs later is the very copy that is
 * compared. A matmul that waits for the device cannot be captured, and runs at once. */
template <typename Op, void (*RUN)(nt__cuda *, const Op *)>
static void nt__record_op(nt__backend *backend, const Op *op) {
    static_assert(sizeof(Op) <= sizeof(nt__recorded_op::op), "nt__recorded_op needs more room");
    nt__cuda *cuda = (nt__cuda *)backend;
    nt__graphs *graphs = &cuda->graphs;
    bool waits = false;
    if constexpr (std::is_same_v<Op, nt__matmul_op>) waits = nt__needs_gemm_per_group(cuda, op);
    if (!graphs->recording || waits) return RUN(cuda, op);
    if (graphs->count == NT__MAX_GRAPH_OPS) nt__flush_recorded(cuda);
    nt__recorded_op *record = &graphs->recorded[graphs->count++];
    *record = {&nt__run_recorded<Op, RUN>, {}};
    nt__copy_without_padding<Op>((char *)record->op, (const char *)op);
}

/* nt__graphed takes the place of a listed operation in the table, and nt__run_slot calls the original. */
template <auto SLOT, typename Op> static void nt__run_slot(nt__cuda *cuda, const Op *op) {
    (cuda->graphs.direct.*SLOT)(&cuda->table, op);
}
template <auto SLOT, typename Op> static void nt__graphed(nt__backend *backend, const Op *op) {
    nt__record_op<Op, &nt__run_slot<SLOT, Op>>(backend, op);
}

/* The number of documents depends on the data, and would make nearly every attention a cache miss. */
template <auto SLOT, nt__pass PASS>
static void nt__graphed_attention(nt__backend *backend, const nt__attention_op *op) {
    nt__attention_op canonical = *op;
    canonical.documents = nt__canonical_documents((nt__cuda *)backend, op, PASS);
    nt__graphed<SLOT>(backend, &canonical);
}

/* `zero` takes no struct, so it is given one. */
struct nt__zero_op {
    void *memory;
    size_t bytes;
};
static void nt__run_zero(nt__cuda *cuda, const nt__zero_op *op) {
    cuda->graphs.direct.zero(&cuda->table, op->memory, op->bytes);
}
static void nt__graphed_zero(nt__backend *backend, void *memory, size_t bytes) {
    nt__zero_op op = {memory, bytes};
    nt__record_op<nt__zero_op, &nt__run_zero>(backend, &op);
}

/* ---- Running the recorded operations ---- */

/* The cache entry for the recorded operations. On a miss it returns NULL, and adds one unless the cache is full. */
static nt__graph_entry *nt__graph_lookup(nt__graphs *graphs, size_t count) {
    size_t bytes = count * sizeof(nt__recorded_op);
    uint64_t hash = 0;
    for (const nt__recorded_op *record = graphs->recorded; record < graphs->recorded + count; record++)
        for (uint64_t word : record->op) hash = (hash ^ hash >> 32 ^ word) * 0x9E3779B97F4A7C15u;
    nt__graph_entry **slot = &graphs->slots[(hash >> 32) % NT__GRAPH_HASH_SLOTS];
    for (nt__graph_entry *entry = *slot; entry; entry = entry->next)
        if (entry->count == count && memcmp(entry + 1, graphs->recorded, bytes) == 0) return entry;
    bool fits = graphs->cached + count <= NT__MAX_CACHED_OPS;
    if (nt__graph_entry *entry = fits ? (nt__graph_entry *)malloc(sizeof *entry + bytes) : NULL) {
        *entry = {*slot, count, NULL};
        memcpy(entry + 1, graphs->recorded, bytes);
        *slot = entry;
        graphs->cached += count;
    }
    return NULL;
}

static void nt__run_eagerly(nt__cuda *cuda, size_t count) {
    nt__graphs *graphs = &cuda->graphs;
    bool recording = graphs->recording;
    graphs->recording = false; /* one operation may call another through the table */
    for (const nt__recorded_op *record = graphs->recorded; record < graphs->recorded + count; record++)
        record->run(cuda, record);
    graphs->recording = recording;
}

/* Captures a graph of the first `count` recorded operations, or returns NULL. Nothing runs during a capture, so one
 * that fails has done no harm. The thread-local mode leaves NCCL's threads free to go on. */
static cudaGraphExec_t nt__capture_graph(nt__cuda *cuda, size_t count) {
    cudaGraph_t captured = NULL;
    cudaGraphExec_t graph = NULL;
    size_t free_bytes = 0, total;
    if (nt__cuda_ok(cuda, cudaMemGetInfo(&free_bytes, &total)) && free_bytes < NT__GRAPH_RESERVE)
        nt__cuda_fail(cuda, "found %zu MiB free, wanted %zu", free_bytes >> 20, NT__GRAPH_RESERVE >> 20);
    if (cuda->failed || !nt__cuda_ok(cuda, cudaStreamBeginCapture(cuda->stream, cudaStreamCaptureModeThreadLocal)))
        return NULL;
    nt__run_eagerly(cuda, count);
    cuda->operation = "graph";
    nt__cuda_ok(cuda, cudaStreamEndCapture(cuda->stream, &captured));
    bool made = !cuda->failed && nt__cuda_ok(cuda, cudaGraphInstantiateWithFlags(&graph, captured, 0));
    if (made && !nt__cuda_ok(cuda, cudaGraphUpload(graph, cuda->stream))) cudaGraphExecDestroy(graph);
    if (captured) cudaGraphDestroy(captured);
    return cuda->failed ? NULL : graph;
}

/* Clears a capture's failure. If the cause was not the capture, it shows again when the operations run eagerly. */
static void nt__stop_capturing(nt__cuda *cuda) {
    nt__cuda_report(&cuda->table.warning, 1, "no more CUDA graphs are made, which only costs speed: %.800s",
                    cuda->failure.message);
    cuda->graphs.stopped = true;
    cuda->failed = false;
    cudaGetLastError();
}

/* Runs the recorded operations: as a graph if the same sequence was seen before, and else eagerly. */
static void nt__flush_recorded(nt__cuda *cuda) {
    nt__graphs *graphs = &cuda->graphs;
    size_t count = graphs->count;
    graphs->count = 0; /* each operation comes back through nt__begin_op */
    cuda->operation = "graph";
    if (cuda->failed || !nt__cuda_ok(cuda, cudaSetDevice(cuda->device))) return;
    nt__graph_entry *entry = count >= NT__MIN_GRAPH_OPS ? nt__graph_lookup(graphs, count) : NULL;
    if (entry && !entry->graph && !graphs->stopped) {
        entry->graph = nt__capture_graph(cuda, count);
        if (!entry->graph) nt__stop_capturing(cuda);
    }
    if (entry && entry->graph) nt__cuda_ok(cuda, cudaGraphLaunch(entry->graph, cuda->stream));
    else nt__run_eagerly(cuda, count);
}

/* For when something that graphs may refer to goes away. CUDA lets one that is still running finish. */
static void nt__clear_graphs(nt__graphs *graphs) {
    for (nt__graph_entry *&slot : graphs->slots) {
        while (nt__graph_entry *entry = slot) {
            slot = entry->next;
            if (entry->graph) cudaGraphExecDestroy(entry->graph);
            free(entry);
        }
    }
    graphs->cached = 0;
}

static void nt__cuda_graph_begin(nt__backend *backend) { nt__begin_op(backend, "graph")->graphs.recording = true; }
static void nt__cuda_graph_end(nt__backend *backend) { nt__begin_op(backend, "graph")->graphs.recording = false; }

/* Puts the recording functions into the table, unless CUDA_LAUNCH_BLOCKING is set: whoever sets that wants to know
 * which operation fails, and a graph would not tell. */
static void nt__install_graphs(nt__cuda *cuda) {
    nt__backend *table = &cuda->table;
    const char *blocking = getenv("CUDA_LAUNCH_BLOCKING");
    if (blocking && strcmp(blocking, "1") == 0) return;
    cuda->graphs.direct = *table;
#define NT__COVER(name) table->name = &nt__graphed<&nt__backend::name>;
    NT__GRAPHED_OPERATIONS(NT__COVER)
#undef NT__COVER
    table->attention_forward = &nt__graphed_attention<&nt__backend::attention_forward, NT__FORWARD>;
    table->attention_backward = &nt__graphed_attention<&nt__backend::attention_backward, NT__BACKWARD>;
    table->zero = nt__graphed_zero;
    table->graph_begin = nt__cuda_graph_begin;
    table->graph_end = nt__cuda_graph_end;
}

/* ==== [nccl] =========================================================================================================
 * Collectives between GPUs, through NCCL. Each process group has a communicator.
 *
 * Communicators share a second stream, so collectives overlap with compute but keep one order among themselves, as NCCL
 * needs. The pipeline's has a third. Events synchronise the streams without the host. Each collective gets an event id,
 * which stands for the event that follows it.
 *
 * The host can still be held up. NCCL connects two ranks when they first exchange data, and each waits for the other's
 * call; and the driver loads a kernel at its first launch, for which it may wait for all streams. So callers must
 * order their collectives such that every one of them could block. */

static bool nt__nccl_find_functions(nt__nccl *nccl, void *library, nt_error *err) {
#define NT__FIND(result, name, parameters) \
    if (!nt__find_function(nccl->name, library, "nccl" #name, err)) return false;
    NT__NCCL_FUNCTIONS(NT__FIND)
#undef NT__FIND
    return true;
}

/* A missing NCCL is no failure of the back end: the caller can still go through MPI. */
static bool nt__nccl_load(nt__nccl *nccl, nt_error *err) {
    if (nccl->library) return true;
    void *library =
        nt__open_library("libnccl.so.2", "libnccl.so", "install NCCL, or add its folder to LD_LIBRARY_PATH", err);
    if (library && nt__nccl_find_functions(nccl, library, err)) nccl->library = library;
    else if (library) dlclose(library);
    return nccl->library != NULL;
}

/* These streams have the highest priority, so that a collective need not queue behind a large kernel's blocks while the
 * other ranks wait. */
static bool nt__nccl_stream_open(nt__cuda *cuda, nt__nccl_stream *on) {
    if (on->stream) return true;
    int lowest, highest;
    if (!nt__cuda_ok(cuda, cudaDeviceGetStreamPriorityRange(&lowest, &highest))) return false;
    for (cudaEvent_t &event : on->done)
        if (!nt__cuda_ok(cuda, cudaEventCreateWithFlags(&event, cudaEventDisableTiming))) return false;
    return nt__cuda_ok(cuda, cudaStreamCreateWithPriority(&on->stream, cudaStreamNonBlocking, highest));
}

/* Aborts the collectives in flight. One abort can wait for a kernel that is stuck behind another communicator's, so
 * they form a group: from version 2.22 on, NCCL then stops all before it waits for any.
 *
 * An abort can also wait until the node's other ranks abort too, and they may know of no failure. So it is left until
 * something is closed or freed: by then `synchronize` has returned, and the caller has had its chance to end the
 * job. */
static void nt__nccl_abort_all(nt__nccl *nccl) {
    if (!nccl->comms) return;
    nccl->GroupStart();
    for (nt__nccl_comm *comm = nccl->comms; comm; comm = comm->next) {
        if (comm->handle) nccl->CommAbort(comm->handle);
        comm->handle = NULL;
    }
    nccl->GroupEnd();
}

static bool nt__cuda_nccl_unique_id(nt__backend *backend, nt__nccl_id *id, nt_error *err) {
    nt__nccl *nccl = &nt__begin_op(backend, "link_id")->nccl;
    if (!nt__nccl_load(nccl, err)) return false;
    int result = id ? nccl->GetUniqueId(id) : NT__NCCL_SUCCESS; /* each id costs a thread and a listening socket */
    return result == NT__NCCL_SUCCESS ||
           nt__cuda_report(err, 1, "NCCL could not make an id: %s; NCCL_DEBUG=WARN shows more",
                           nccl->GetErrorString(result));
}

static void *nt__cuda_nccl_open(nt__backend *backend, const nt__nccl_id *id, int rank, int size, nt__stream stream,
                                nt_error *err) {
    nt__cuda *cuda = nt__begin_op(backend, "link_open");
    nt__nccl *nccl = &cuda->nccl;
    nt__nccl_stream *on = &nccl->streams[stream == NT__PIPELINE_STREAM];
    if (!nt__nccl_load(nccl, err)) return NULL;
    if (!cuda->failed) nt__nccl_stream_open(cuda, on);
    if (!nt__no_failure(cuda, err)) return NULL;
    nt__nccl_comm *comm = (nt__nccl_comm *)calloc(1, sizeof *comm);
    if (!comm) {
        nt__cuda_report(err, 1, "out of memory: could not allocate a link");
        return NULL;
    }
    int result = nccl->CommInitRank(&comm->handle, size, *id, rank);
    if (result != NT__NCCL_SUCCESS) {
        nt__cuda_report(err, 1, "GPU %d: NCCL could not join rank %d of %d: %s; NCCL_DEBUG=WARN shows more",
                        cuda->device, rank, size, nccl->GetErrorString(result));
        free(comm);
        return NULL;
    }
    comm->rank = rank;
    comm->on = on;
    comm->next = nccl->comms;
    nccl->comms = comm;
    return comm;
}

static void nt__cuda_nccl_close(nt__backend *backend, void *handle) {
    nt__cuda *cuda = nt__begin_op(backend, "link_close");
    nt__nccl_comm *comm = (nt__nccl_comm *)handle, **place = &cuda->nccl.comms;
    if (!comm) return;
    if (nt__sync_all_streams(cuda)) nt__nccl_ok(cuda, cuda->nccl.CommDestroy(comm->handle));
    else nt__nccl_abort_all(&cuda->nccl);
    while (*place != comm) place = &(*place)->next;
    *place = comm->next;
    free(comm);
}

/* NCCL works in place when a rank's own part lies where it belongs in the whole. */
static int nt__nccl_enqueue(const nt__nccl *nccl, const nt__nccl_comm *comm, const nt__collective_op *op) {
    int type = op->type == NT__F64 ? NT__NCCL_F64 : nt__by_type(op->type, NT__NCCL_F32, NT__NCCL_BF16, NT__NCCL_F16);
    void *own_part = nt__at(op->data, comm->rank * op->count, op->type);
    cudaStream_t stream = comm->on->stream;
    switch (op->kind) {
    case NT__ALL_REDUCE:
        return nccl->AllReduce(op->data, op->data, op->count, type, NT__NCCL_SUM, comm->handle, stream);
    case NT__REDUCE_SCATTER:
        return nccl->ReduceScatter(op->data, own_part, op->count, type, NT__NCCL_SUM, comm->handle, stream);
    case NT__ALL_GATHER: return nccl->AllGather(own_part, op->data, op->count, type, comm->handle, stream);
    case NT__SEND: return nccl->Send(op->data, op->count, type, op->peer, comm->handle, stream);
    default: return nccl->Recv(op->data, op->count, type, op->peer, comm->handle, stream);
    }
}

static uint64_t nt__cuda_nccl_launch(nt__backend *backend, void *comm, const nt__collective_op *ops, size_t count) {
    nt__cuda *cuda = nt__begin_op(backend, "link_start");
    nt__nccl *nccl = &cuda->nccl;
    nt__nccl_stream *on = ((nt__nccl_comm *)comm)->on;
    uint64_t event_id = 2 * ++on->started + (uint64_t)(on - nccl->streams);
    on->order[on->started % NT__NCCL_EVENTS] = nccl->streams[0].started + nccl->streams[1].started;
    /* The communicator's stream first waits for all compute so far. A wait refers to what the event stood for at the
     * time, so the fence is free again at once. */
    if (cuda->failed || !nt__cuda_ok(cuda, cudaEventRecord(cuda->fence, cuda->stream))) return event_id;
    if (!nt__cuda_ok(cuda, cudaStreamWaitEvent(on->stream, cuda->fence, 0))) return event_id;
    if (!nt__nccl_ok(cuda, nccl->GroupStart())) return event_id;
    for (size_t i = 0; i < count && !cuda->failed; i++)
        if (ops[i].count > 0) nt__nccl_ok(cuda, nt__nccl_enqueue(nccl, (nt__nccl_comm *)comm, &ops[i]));
    if (nt__nccl_ok(cuda, nccl->GroupEnd())) /* only now is the work in the stream */
        nt__cuda_ok(cuda, cudaEventRecord(on->done[on->started % NT__NCCL_EVENTS], on->stream));
    return event_id;
}

/* A very old id's event now marks a later point of the same stream, so waiting for it is still right. */
static void nt__cuda_nccl_wait(nt__backend *backend, uint64_t event_id) {
    nt__cuda *cuda = nt__begin_op(backend, "link_wait");
    if (cuda->failed || event_id == 0) return;
    nt__cuda_ok(cuda, cudaStreamWaitEvent(cuda->stream,
                                          cuda->nccl.streams[event_id % 2].done[event_id / 2 % NT__NCCL_EVENTS], 0));
}

/* ==== [cuda-memory] ==================================================================================================
 * Device memory, and copies to and from it.
 *
 * A copy from or to pageable host memory can make the host wait for the stream. So uploads and downloads are staged in
 * a ring buffer of pinned memory, and an upload waits only when that whole ring is still in use. */

static void *nt__cuda_allocate(nt__backend *backend, size_t bytes) {
    nt__cuda *cuda = nt__begin_op(backend, "allocate");
    void *memory = NULL;
    cudaError_t status = cudaMalloc(&memory, bytes ? bytes : 1);
    if (status != cudaErrorMemoryAllocation) nt__cuda_ok(cuda, status); /* the caller deals with a full card */
    if (status != cudaSuccess) return NULL;
    if (bytes) nt__cuda_ok(cuda, cudaMemsetAsync(memory, 0, bytes, cuda->stream));
    return memory;
}

static void nt__cuda_release(nt__backend *backend, void *memory, size_t) {
    nt__cuda *cuda = nt__begin_op(backend, "release");
    if (!memory) return;
    /* cudaFree would wait too, but for ever if a collective is stuck. */
    if (!nt__sync_all_streams(cuda)) nt__nccl_abort_all(&cuda->nccl);
    nt__clear_graphs(&cuda->graphs);
    nt__cuda_ok(cuda, cudaFree(memory));
}

static void nt__cuda_zero(nt__backend *backend, void *memory, size_t bytes) {
    nt__cuda *cuda = nt__begin_op(backend, "zero");
    if (!cuda->failed && bytes) nt__cuda_ok(cuda, cudaMemsetAsync(memory, 0, bytes, cuda->stream));
}

/* At most a segment's bytes of pinned memory, which no earlier copy still uses; or NULL after a failure. */
static char *nt__staging_alloc(nt__cuda *cuda, size_t bytes) {
    nt__staging_ring *staging = &cuda->staging;
    if (!cuda->failed && staging->used + bytes > NT__SEGMENT_BYTES) {
        nt__cuda_ok(cuda, cudaEventRecord(staging->idle[staging->segment], cuda->stream));
        staging->segment = (staging->segment + 1) % NT__SEGMENTS;
        staging->used = 0;
        nt__sync_event(cuda, staging->idle[staging->segment]); /* an event that was never recorded counts as done */
    }
    if (cuda->failed) return NULL;
    char *staged = staging->memory + staging->segment * NT__SEGMENT_BYTES + staging->used;
    staging->used += nt__round_up(bytes, 256);
    return staged;
}

static void nt__cuda_upload(nt__backend *backend, void *device, const void *host, size_t bytes) {
    nt__cuda *cuda = nt__begin_op(backend, "upload");
    for (size_t done = 0; done < bytes; done += NT__SEGMENT_BYTES) {
        size_t chunk = nt__min(bytes - done, NT__SEGMENT_BYTES);
        char *staged = nt__staging_alloc(cuda, chunk);
        if (!staged) return;
        memcpy(staged, (const char *)host + done, chunk);
        nt__cuda_ok(cuda, cudaMemcpyAsync((char *)device + done, staged, chunk, cudaMemcpyHostToDevice, cuda->stream));
    }
}

/* After a failure the host gets zeros, so that it never works on memory that nothing wrote. */
static void nt__cuda_download(nt__backend *backend, void *host, const void *device, size_t bytes) {
    nt__cuda *cuda = nt__begin_op(backend, "download");
    for (size_t done = 0; done < bytes; done += NT__SEGMENT_BYTES) {
        size_t chunk = nt__min(bytes - done, NT__SEGMENT_BYTES);
        const char *from = (const char *)device + done;
        char *staged = nt__staging_alloc(cuda, chunk);
        if (staged) nt__cuda_ok(cuda, cudaMemcpyAsync(staged, from, chunk, cudaMemcpyDeviceToHost, cuda->stream));
        if (nt__sync_stream(cuda, cuda->stream) && staged) memcpy((char *)host + done, staged, chunk);
        else memset((char *)host + done, 0, chunk);
    }
}

static void *nt__cuda_alloc_pinned(nt__backend *backend, size_t bytes) {
    nt__cuda *cuda = nt__begin_op(backend, "pin");
    void *memory = NULL;
    cudaError_t status = cudaMallocHost(&memory, bytes ? bytes : 1);
    if (status != cudaErrorMemoryAllocation) nt__cuda_ok(cuda, status);
    return status == cudaSuccess ? memset(memory, 0, bytes) : NULL;
}

static void nt__cuda_free_pinned(nt__backend *backend, void *memory, size_t) {
    nt__cuda *cuda = nt__begin_op(backend, "unpin");
    if (!memory) return;
    if (!nt__sync_all_streams(cuda)) nt__nccl_abort_all(&cuda->nccl);
    nt__cuda_ok(cuda, cudaFreeHost(memory));
}

/* All addresses lie in one space, so CUDA tells the direction from the pointers. */
static uint64_t nt__cuda_copy_async(nt__backend *backend, void *to, const void *from, size_t bytes) {
    nt__cuda *cuda = nt__begin_op(backend, "transfer");
    uint64_t event_id = ++cuda->staging.copies;
    if (!cuda->failed && bytes) nt__cuda_ok(cuda, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, cuda->stream));
    if (!cuda->failed)
        nt__cuda_ok(cuda, cudaEventRecord(cuda->staging.arrived[event_id % NT__COPY_EVENTS], cuda->stream));
    return event_id;
}

/* An old id's event now marks a later copy, so waiting for it is still right. */
static void nt__cuda_wait_event(nt__backend *backend, uint64_t event_id) {
    nt__cuda *cuda = nt__begin_op(backend, "await");
    nt__sync_event(cuda, cuda->staging.arrived[event_id % NT__COPY_EVENTS]);
}

/* ==== [cuda-backend] =================================================================================================
 * The rest of the table, and the file's two exported functions. First comes timing, by events in the GPU's streams: one
 * timer, and the marks of a trace, whose events are created beforehand. */

static void nt__cuda_start_timer(nt__backend *backend) {
    nt__cuda *cuda = nt__begin_op(backend, "start_timer");
    if (!cuda->failed) nt__cuda_ok(cuda, cudaEventRecord(cuda->timer_start, cuda->stream));
}

static double nt__cuda_stop_timer(nt__backend *backend) {
    nt__cuda *cuda = nt__begin_op(backend, "stop_timer");
    float milliseconds = 0;
    if (!cuda->failed) nt__cuda_ok(cuda, cudaEventRecord(cuda->timer_stop, cuda->stream));
    if (nt__sync_event(cuda, cuda->timer_stop))
        nt__cuda_ok(cuda, cudaEventElapsedTime(&milliseconds, cuda->timer_start, cuda->timer_stop));
    return milliseconds / 1000.0;
}

static bool nt__cuda_reserve_marks(nt__backend *backend, size_t count, nt_error *err) {
    nt__cuda *cuda = nt__begin_op(backend, "reserve_marks");
    if (count <= cuda->mark_count) return nt__no_failure(cuda, err);
    cudaEvent_t *marks = (cudaEvent_t *)realloc(cuda->marks, count * sizeof(cudaEvent_t));
    if (!marks) return nt__cuda_report(err, 1, "out of memory: could not allocate %zu marks", count);
    cuda->marks = marks;
    while (!cuda->failed && cuda->mark_count < count) {
        cudaError_t status = cudaEventCreateWithFlags(&marks[cuda->mark_count], cudaEventDefault);
        if (nt__cuda_ok(cuda, status)) cuda->mark_count++;
    }
    return nt__no_failure(cuda, err);
}

static void nt__cuda_mark(nt__backend *backend, size_t index, nt__stream on) {
    nt__cuda *cuda = nt__begin_op(backend, "mark");
    cudaStream_t stream =
        on == NT__COMPUTE_STREAM ? cuda->stream : cuda->nccl.streams[on == NT__PIPELINE_STREAM].stream;
    if (!cuda->failed) nt__cuda_ok(cuda, cudaEventRecord(cuda->marks[index], stream));
}

static double nt__cuda_mark_seconds(nt__backend *backend, size_t index) {
    nt__cuda *cuda = nt__begin_op(backend, "mark_seconds");
    float milliseconds = 0;
    if (!cuda->failed) nt__cuda_ok(cuda, cudaEventElapsedTime(&milliseconds, cuda->marks[0], cuda->marks[index]));
    return milliseconds / 1000.0;
}

/* ---- Finding, opening and closing a GPU ---- */

int nt_cuda_device_count(nt_error *err) {
    err->status = 0;
    err->message[0] = '\0';
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible && (visible[0] == '\0' || visible[0] == '-')) return 0; /* hidden on purpose, in whatever state */
    int count = 0, driver = 0;
    cudaError_t status = cudaGetDeviceCount(&count);
    if (status == cudaSuccess) return count;
    cudaDriverGetVersion(&driver);
    cudaGetLastError();
    /* The runtime calls a missing driver insufficient too; only the version, 0, tells the two apart. */
    if (status == cudaErrorNoDevice || (status == cudaErrorInsufficientDriver && driver == 0)) return 0;
    if (status == cudaErrorInsufficientDriver) {
        nt__cuda_report(
            err, 1,
            "the NVIDIA driver is too old: it supports CUDA %d.%d, and this program was built with CUDA %d.%d; "
            "update the driver, or build with an older toolkit",
            driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
    } else {
        nt__cuda_report(err, 1, "CUDA could not start: %s (CUDA error %d)", cudaGetErrorString(status), (int)status);
    }
    return 0;
}

/* Also takes a back end that is only half open. */
static void nt__cuda_close(nt__backend *backend) {
    if (!backend) return;
    nt__cuda *cuda = nt__begin_op(backend, "close");
    if (cuda->fence) nt__sync_all_streams(cuda);
    while (cuda->nccl.comms) nt__cuda_nccl_close(backend, cuda->nccl.comms);
    if (cuda->stream) cudaStreamSynchronize(cuda->stream); /* after a failure, work may still be running */
    nt__clear_graphs(&cuda->graphs);
    nt__cudnn_close(cuda->cudnn);
    nt__blas_close(&cuda->blas);
    if (cuda->workspace) cudaFree(cuda->workspace);
    if (cuda->staging.memory) cudaFreeHost(cuda->staging.memory);
    auto destroy = [](cudaEvent_t event) {
        if (event) cudaEventDestroy(event);
    };
    for (nt__nccl_stream &on : cuda->nccl.streams) {
        for (cudaEvent_t event : on.done) destroy(event);
        if (on.stream) cudaStreamDestroy(on.stream);
    }
    for (cudaEvent_t event : cuda->staging.idle) destroy(event);
    for (cudaEvent_t event : cuda->staging.arrived) destroy(event);
    for (size_t i = 0; i < cuda->mark_count; i++) destroy(cuda->marks[i]);
    free(cuda->marks);
    destroy(cuda->fence);
    destroy(cuda->timer_start);
    destroy(cuda->timer_stop);
    if (cuda->stream) cudaStreamDestroy(cuda->stream);
    if (cuda->nccl.library) dlclose(cuda->nccl.library);
    free(cuda);
}

/* Learns what the card is, and whether this program holds code for it. The driver can also translate code that was
 * built for an older card, and then ptxVersion tells us that the newer instructions are not in it. */
static bool nt__query_device(nt__cuda *cuda, nt_error *err) {
    cudaDeviceProp card;
    if (cuda->failed || !nt__cuda_ok(cuda, cudaGetDeviceProperties(&card, cuda->device)))
        return nt__no_failure(cuda, err);
    int architecture = 10 * card.major + card.minor;
    cudaFuncAttributes code;
    cudaError_t status = cudaFuncGetAttributes(&code, &nt__sum_partials_kernel);
    if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
        status == cudaErrorUnsupportedPtxVersion) {
        return nt__cuda_report(err, 1,
                               "GPU %d: this program holds no code that the %s (sm_%d) can run (%s); compile "
                               "nanotron_kernels.cu with -arch=sm_%d%s",
                               cuda->device, card.name, architecture, cudaGetErrorString(status), architecture,
                               architecture < 75 ? " under CUDA 12" : "");
    }
    if (!nt__cuda_ok(cuda, status)) return nt__no_failure(cuda, err);
    nt__backend *table = &cuda->table;
    cuda->multiprocessors = card.multiProcessorCount;
    cuda->generation = card.major;
    cuda->shared_bytes = card.sharedMemPerMultiprocessor;
    cuda->has_flash = architecture >= 80 && code.ptxVersion >= 80;
    table->has_bf16 = architecture >= 80;
    table->has_fp8 = architecture >= 89;
    snprintf(table->name, sizeof table->name, "%.64s, sm_%d%s", card.name, architecture,
             architecture >= 80 && !cuda->has_flash ? ", slow attention: built for an older card" : "");
    nt__cuda_ok(cuda, cudaDeviceGetPCIBusId(table->identity, sizeof table->identity, cuda->device));
    return nt__no_failure(cuda, err);
}

/* Makes the stream and the events, takes the staging ring and the workspace, and opens cuBLASLt. */
static bool nt__cuda_init(nt__cuda *cuda, nt_error *err) {
    nt__cuda_ok(cuda, cudaStreamCreateWithFlags(&cuda->stream, cudaStreamNonBlocking));
    nt__cuda_ok(cuda, cudaEventCreateWithFlags(&cuda->fence, cudaEventDisableTiming));
    nt__cuda_ok(cuda, cudaEventCreateWithFlags(&cuda->timer_start, cudaEventDefault));
    nt__cuda_ok(cuda, cudaEventCreateWithFlags(&cuda->timer_stop, cudaEventDefault));
    for (cudaEvent_t &event : cuda->staging.idle)
        nt__cuda_ok(cuda, cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    for (cudaEvent_t &event : cuda->staging.arrived)
        nt__cuda_ok(cuda, cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    nt__cuda_ok(cuda, cudaMallocHost((void **)&cuda->staging.memory, NT__SEGMENTS * NT__SEGMENT_BYTES));
    nt__cuda_ok(cuda, cudaMalloc((void **)&cuda->workspace, NT__CUDA_WORKSPACE));
    if (!nt__no_failure(cuda, err) || !nt__blas_open(cuda, err)) return false;
    cuda->scratch = cuda->workspace + NT__BLAS_BYTES;
    cuda->table.stream = cuda->stream;
    size_t total;
    nt__cuda_ok(cuda, cudaMemGetInfo(&cuda->table.memory, &total));
    nt__cuda_ok(cuda, cudaEventRecord(cuda->timer_start, cuda->stream)); /* so that the timer can always be stopped */
    return nt__no_failure(cuda, err);
}

static void nt__fill_table(nt__backend *table) {
    table->close = nt__cuda_close;
    table->copy = nt__cuda_copy;
    table->softcap = nt__cuda_softcap;
    table->axpby = nt__cuda_axpby;
    table->matmul = nt__cuda_matmul;
    table->embed_forward = nt__cuda_embed_forward;
    table->embed_backward = nt__cuda_embed_backward;
    table->rmsnorm_forward = nt__cuda_rmsnorm_forward;
    table->rmsnorm_backward = nt__cuda_rmsnorm_backward;
    table->bias_forward = nt__cuda_bias_forward;
    table->bias_backward = nt__cuda_bias_backward;
    table->rope = nt__cuda_rope;
    table->attention_forward = nt__cuda_attention_forward;
    table->attention_backward = nt__cuda_attention_backward;
    table->swiglu_forward = nt__cuda_swiglu_forward;
    table->swiglu_backward = nt__cuda_swiglu_backward;
    table->logit_summary = nt__cuda_logit_summary;
    table->cross_entropy = nt__cuda_cross_entropy;
    table->sum = nt__cuda_sum;
    table->update = nt__cuda_update;
    table->merge = nt__cuda_merge;
    table->quantize = nt__cuda_quantize;
    table->route_forward = nt__cuda_route_forward;
    table->route_backward = nt__cuda_route_backward;
    table->dispatch = nt__cuda_dispatch;
    table->combine = nt__cuda_combine;
    table->expert = nt__cuda_expert;
    table->conv_forward = nt__cuda_conv_forward;
    table->conv_backward = nt__cuda_conv_backward;
    table->scan_forward = nt__cuda_scan_forward;
    table->scan_backward = nt__cuda_scan_backward;
    table->allocate = nt__cuda_allocate;
    table->release = nt__cuda_release;
    table->zero = nt__cuda_zero;
    table->upload = nt__cuda_upload;
    table->download = nt__cuda_download;
    table->alloc_pinned = nt__cuda_alloc_pinned;
    table->free_pinned = nt__cuda_free_pinned;
    table->copy_async = nt__cuda_copy_async;
    table->wait_event = nt__cuda_wait_event;
    table->synchronize = nt__cuda_synchronize;
    table->start_timer = nt__cuda_start_timer;
    table->stop_timer = nt__cuda_stop_timer;
    table->reserve_marks = nt__cuda_reserve_marks;
    table->mark = nt__cuda_mark;
    table->mark_seconds = nt__cuda_mark_seconds;
    table->prepare_attention = nt__cuda_prepare_attention;
    table->nccl_unique_id = nt__cuda_nccl_unique_id;
    table->nccl_open = nt__cuda_nccl_open;
    table->nccl_close = nt__cuda_nccl_close;
    table->nccl_launch = nt__cuda_nccl_launch;
    table->nccl_wait = nt__cuda_nccl_wait;
}

nt__backend *nt_cuda_open(int device, nt_error *err) {
    int count = nt_cuda_device_count(err);
    if (device < 0 || device >= count) {
        if (!err->message[0])
            nt__cuda_report(err, 2, "wanted GPU %d, but found %d GPUs that CUDA can see", device, count);
        return NULL;
    }
    nt__cuda *cuda = (nt__cuda *)calloc(1, sizeof *cuda);
    if (!cuda) {
        nt__cuda_report(err, 1, "out of memory: could not allocate %zu bytes for the CUDA back end", sizeof *cuda);
        return NULL;
    }
    cuda->device = device;
    nt__fill_table(&cuda->table);
    nt__install_graphs(cuda);
    nt__begin_op(&cuda->table, "open");
    if (nt__query_device(cuda, err) && nt__cuda_init(cuda, err)) return &cuda->table;
    nt__cuda_close(&cuda->table);
    return NULL;
}
