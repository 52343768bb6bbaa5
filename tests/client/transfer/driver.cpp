// The test device: a stand-in for libcuda, with two GPUs that are really host memory. It is compiled against the
// real cuda.h, and reached through the real cuda-bindings.
//
// Each stream runs its work late, on a thread of its own, so streams finish out of order. It refuses what CUDA would,
// or would get wrong: use in another context, memory that is neither a device's nor pinned, a copy across two
// registrations, a misaligned access, IPC within one process, and a call that would spoil a graph's capture.
#include <cuda.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <string>
#include <thread>
#include <utility>
#include <vector>

// What tests set and read.
extern "C" {
std::atomic<long> broken, refuses_registration, holds_registration, capturing, spoilt_captures, slow_microseconds;
std::atomic<long> launches, most_blocks, copies, copied_bytes, allocations, registered_bytes, imports, faults;
}

namespace {
const int HOST = -1;
struct Region {
    size_t size;
    int device, fd;
};
std::mutex &lock = *new std::mutex;
auto &regions = *new std::map<CUdeviceptr, Region>;
thread_local std::vector<int> contexts;
thread_local CUstreamCaptureMode capture_mode;

int current() { return contexts.empty() ? -2 : contexts.back(); }

bool find(CUdeviceptr address, size_t size, CUdeviceptr *start, Region *found) {
    std::lock_guard<std::mutex> held(lock);
    auto after = regions.upper_bound(address);
    if (after == regions.begin()) return false;
    *start = (--after)->first, *found = after->second;
    return address + size <= *start + found->size;
}

bool reaches(int device, CUdeviceptr address, size_t size, bool *on_host = nullptr) {
    CUdeviceptr start;
    Region region;
    if (!find(address, size, &start, &region)) return false;
    if (on_host) *on_host = region.device == HOST;
    return region.device == HOST || region.device == device;
}

CUresult map(CUdeviceptr *address, size_t size, int device, int fd) {
    void *memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | (fd < 0 ? MAP_ANONYMOUS : 0), fd, 0);
    if (memory == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
    std::lock_guard<std::mutex> held(lock);
    regions[*address = (CUdeviceptr)memory] = {size, device, fd};
    return CUDA_SUCCESS;
}

CUresult forget(CUdeviceptr address, bool unmap) {
    std::lock_guard<std::mutex> held(lock);
    auto found = regions.find(address);
    if (found == regions.end()) return CUDA_ERROR_INVALID_VALUE;
    if (unmap) munmap((void *)address, found->second.size);
    else registered_bytes -= found->second.size;
    if (found->second.fd >= 0) close(found->second.fd);
    regions.erase(found);
    return CUDA_SUCCESS;
}

struct Mark {
    std::mutex lock;
    std::condition_variable changed;
    bool reached = false;
    CUresult error = CUDA_SUCCESS;
    CUresult wait() {
        std::unique_lock<std::mutex> held(lock);
        changed.wait(held, [&] { return reached; });
        return error;
    }
};
}  // namespace

struct CUevent_st {
    int device;
    std::shared_ptr<Mark> last;
};

// One kernel. An instance is the same.
struct CUgraph_st {
    int device;
    unsigned blocks, threads;
    long long arguments[3];
};

struct CUstream_st {
    int device;
    CUresult error = CUDA_SUCCESS;  // Since the last mark.
    std::mutex lock;
    std::deque<std::function<void()>> work;
    bool running = false;

    void put(std::function<void()> job) {
        std::lock_guard<std::mutex> held(lock);
        work.push_back(job);
        if (!std::exchange(running, true)) std::thread([this] { run(); }).detach();
    }
    void run() {
        for (std::minstd_rand chance(std::random_device{}());;) {
            std::unique_lock<std::mutex> held(lock);
            if (!(running = !work.empty())) return;
            auto job = work.front();
            work.pop_front();
            held.unlock();
            usleep(slow_microseconds + (chance() % 16 ? 0 : chance() % 2000));
            job();
        }
    }
    std::shared_ptr<Mark> mark() {
        auto made = std::make_shared<Mark>();
        put([this, made] {
            std::lock_guard<std::mutex> held(made->lock);
            made->reached = true, made->error = std::exchange(error, CUDA_SUCCESS);
            made->changed.notify_all();
        });
        return made;
    }
};

// ---- The real kernel. A block's threads run one after another, from the last, so that a lane finds the values of
// those above it. They first run up to the one barrier, and then again to the end.

namespace kernel {
#define __CUDACC__
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static thread_local
#define __syncthreads() if (!past_the_barrier) return
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
thread_local struct {
    unsigned x;
} gridDim, blockIdx, blockDim, threadIdx;
thread_local bool past_the_barrier;
thread_local CUstream stream;
thread_local std::vector<unsigned> shuffled[32];
thread_local CUdeviceptr known[2][2];  // The last regions that were read and written.

bool may_touch(const void *pointer, size_t size, CUdeviceptr *last) {
    CUdeviceptr address = (CUdeviceptr)pointer;
    Region region;
    if (address % size) return stream->error = CUDA_ERROR_MISALIGNED_ADDRESS, faults++, false;
    if (last[0] <= address && address + size <= last[1]) return true;
    if (reaches(stream->device, address, size) && find(address, size, last, &region))
        return last[1] = last[0] + region.size, true;
    return last[1] = 0, stream->error = CUDA_ERROR_ILLEGAL_ADDRESS, faults++, false;
}
template <typename T> T __ldcs(const T *at) { return may_touch(at, sizeof(T), known[0]) ? *at : T(); }
template <typename T> void __stcs(T *at, T value) {
    if (may_touch(at, sizeof(T), known[1])) *at = value;
}
unsigned __shfl_down_sync(unsigned, unsigned value, unsigned apart) {
    unsigned lane = threadIdx.x % 32;
    shuffled[lane].push_back(value);
    return lane + apart < 32 ? shuffled[lane + apart].at(shuffled[lane].size() - 1) : value;
}
#include "blocks.cu"

// The kernel reads and writes these with plain accesses, which `may_touch` never sees.
bool reaches_its_arguments(const i64 *a) {
    const order *given = (const order *)a[0];
    if (!reaches(stream->device, a[0], sizeof(order))) return false;
    const task *tasks = (const task *)(given + 1);
    if (!reaches(stream->device, a[0], sizeof(order) + given->count * sizeof(task))) return false;
    i64 ids = 0;
    for (i64 n = 0; n < given->count; n++) ids = std::max(ids, -tasks[n].slice.table);
    return reaches(stream->device, a[0] - ids * sizeof(int), ids * sizeof(int) + sizeof(order)) &&
           reaches(stream->device, a[1], (2 * TABLE + WARP) * sizeof(u32)) &&
           reaches(stream->device, a[2], given->count * sizeof(u32));
}

void run(unsigned blocks, unsigned threads, const i64 *a) {
    if (!reaches_its_arguments(a)) return stream->error = CUDA_ERROR_ILLEGAL_ADDRESS, (void)faults++;
    memset(known, 0, sizeof known);
    for (gridDim.x = blockIdx.x = blocks, blockDim.x = threads; blockIdx.x--;)
        for (bool past : {false, true})
            for (past_the_barrier = past, threadIdx.x = threads; threadIdx.x--;) {
                shuffled[threadIdx.x % 32].clear();
                move((const order *)a[0], (const u32 *)a[1], (u32 *)a[2]);
            }
}
}  // namespace kernel

// ---- The driver's calls

#define IN_CONTEXT(device) \
    if (current() < 0 || current() != (device)) return CUDA_ERROR_INVALID_CONTEXT
#define UNSAFE_IN_A_CAPTURE \
    IN_CONTEXT(current());  \
    spoilt_captures += capturing && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED

static CUstream or_default(CUstream stream) {
    static CUstream defaults[] = {new CUstream_st{0}, new CUstream_st{1}};
    return stream ? stream : defaults[current() > 0];
}

extern "C" {
CUresult cuGetProcAddress(const char *name, void **function, int, cuuint64_t, CUdriverProcAddressQueryResult *status) {
    static void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (!(*function = dlsym(self, (std::string(name) + "_v2").c_str()))) *function = dlsym(self, name);
    if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
// NVRTC asks, for its cache.
CUresult cuGetExportTable(const void **table, const CUuuid *) { return *table = nullptr, CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { return *count = 2, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int number) { return (*device = number) < 2 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice) {
    if (which == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) return *value = 40, CUDA_SUCCESS;
    return *value = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 : 0, CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return *context = (CUcontext)(device + 1L), CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return contexts.push_back((long)context - 1), CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext *context) { return *context = (CUcontext)(current() + 1L), contexts.pop_back(), CUDA_SUCCESS; }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) { return std::swap(*mode, capture_mode), CUDA_SUCCESS; }

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    IN_CONTEXT(current());
    return *free = *total = 1 << 30, CUDA_SUCCESS;
}
CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    UNSAFE_IN_A_CAPTURE;
    int fd = memfd_create("device", MFD_CLOEXEC);
    allocations++;
    return ftruncate(fd, size) ? CUDA_ERROR_OUT_OF_MEMORY : map(address, size, current(), fd);
}
CUresult cuMemFree(CUdeviceptr address) { return forget(address, true); }
CUresult cuMemHostAlloc(void **address, size_t size, unsigned) {
    UNSAFE_IN_A_CAPTURE;
    return map((CUdeviceptr *)address, size, HOST, -1);
}
CUresult cuMemFreeHost(void *address) { return forget((CUdeviceptr)address, true); }
CUresult cuMemHostRegister(void *address, size_t size, unsigned) {
    UNSAFE_IN_A_CAPTURE;
    while (holds_registration && registered_bytes >= holds_registration - 1) usleep(1000);
    if (refuses_registration) return CUDA_ERROR_OUT_OF_MEMORY;
    if (reaches(HOST, (CUdeviceptr)address, 1)) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    std::lock_guard<std::mutex> held(lock);
    regions[(CUdeviceptr)address] = {size, HOST, -1}, registered_bytes += size;
    return CUDA_SUCCESS;
}
CUresult cuMemHostUnregister(void *address) {
    UNSAFE_IN_A_CAPTURE;
    return forget((CUdeviceptr)address, false);
}
CUresult cuMemHostGetDevicePointer(CUdeviceptr *seen, void *address, unsigned) {
    return reaches(HOST, *seen = (CUdeviceptr)address, 1) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr address) {
    Region region;
    if (which != CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL || !find(address, 1, &address, &region)) return CUDA_ERROR_INVALID_VALUE;
    return *(int *)value = region.device, CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
    Region region;
    if (!find(address, 1, &address, &region) || region.device != current()) return CUDA_ERROR_INVALID_VALUE;
    long fields[8] = {0, getpid(), region.fd, (long)region.size};  // A real one has zeros in it too.
    return memcpy(handle, fields, sizeof fields), CUDA_SUCCESS;
}
CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned) {
    UNSAFE_IN_A_CAPTURE;
    long fields[8];
    memcpy(fields, &handle, sizeof fields);
    if (fields[1] == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
    int fd = open(("/proc/" + std::to_string(fields[1]) + "/fd/" + std::to_string(fields[2])).c_str(), O_RDWR | O_CLOEXEC);
    return fd < 0 ? CUDA_ERROR_INVALID_HANDLE : (imports++, map(address, fields[3], current(), fd));
}
CUresult cuIpcCloseMemHandle(CUdeviceptr address) { return imports--, forget(address, true); }

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int) {
    IN_CONTEXT(current());
    if (flags != CU_STREAM_NON_BLOCKING) return CUDA_ERROR_NOT_SUPPORTED;  // It would wait for the engine's default stream.
    return *stream = new CUstream_st{current()}, CUDA_SUCCESS;
}
CUresult cuStreamDestroy(CUstream) { return CUDA_SUCCESS; }
CUresult cuStreamSynchronize(CUstream stream) { return or_default(stream)->mark()->wait(); }
CUresult cuEventCreate(CUevent *event, unsigned) {
    IN_CONTEXT(current());
    return *event = new CUevent_st{current()}, CUDA_SUCCESS;
}
CUresult cuEventDestroy(CUevent event) { return delete event, CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent event, CUstream stream) {
    IN_CONTEXT(event->device);
    IN_CONTEXT(or_default(stream)->device);
    return event->last = or_default(stream)->mark(), CUDA_SUCCESS;
}
CUresult cuEventQuery(CUevent event) {
    UNSAFE_IN_A_CAPTURE;
    std::lock_guard<std::mutex> held(event->last->lock);
    return event->last->reached ? event->last->error : CUDA_ERROR_NOT_READY;
}
CUresult cuEventSynchronize(CUevent event) {
    UNSAFE_IN_A_CAPTURE;
    return event->last ? event->last->wait() : CUDA_SUCCESS;
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
    IN_CONTEXT(stream->device);
    stream->put([stream, mark = event->last] { stream->error = mark->wait() ?: stream->error; });
    return CUDA_SUCCESS;
}
CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *data) {
    return or_default(stream)->put([=] { function(data); }), CUDA_SUCCESS;
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) { return memcpy((void *)to, (void *)from, size), CUDA_SUCCESS; }
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    IN_CONTEXT(stream->device);
    bool to_host, from_host;
    if (!reaches(current(), to, size, &to_host) || !reaches(current(), from, size, &from_host) || (to_host && from_host))
        return CUDA_ERROR_INVALID_VALUE;
    copies++, copied_bytes += size;
    stream->put([=] {
        if (broken) stream->error = CUDA_ERROR_ECC_UNCORRECTABLE;
        else if (reaches(stream->device, to, size) && reaches(stream->device, from, size)) cuMemcpy(to, from, size);
        else stream->error = CUDA_ERROR_ILLEGAL_ADDRESS, faults++;  // It was let go too soon.
    });
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    UNSAFE_IN_A_CAPTURE;
    return *module = (CUmodule)(current() + 1L), memcmp(image, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : CUDA_SUCCESS;
}
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    return *function = (CUfunction)module, strcmp(name, "move") ? CUDA_ERROR_NOT_FOUND : CUDA_SUCCESS;
}
CUresult cuGraphCreate(CUgraph *graph, unsigned) { return *graph = new CUgraph_st{}, CUDA_SUCCESS; }
CUresult cuGraphDestroy(CUgraph graph) { return delete graph, CUDA_SUCCESS; }
CUresult cuGraphAddKernelNode(CUgraphNode *, CUgraph graph, const CUgraphNode *, size_t, const CUDA_KERNEL_NODE_PARAMS *node) {
    IN_CONTEXT((long)node->func - 1);
    *graph = {current(), node->gridDimX * node->gridDimY * node->gridDimZ, node->blockDimX * node->blockDimY * node->blockDimZ};
    for (int i = 0; i < 3; i++) graph->arguments[i] = *(long long *)node->kernelParams[i];
    return graph->blocks && graph->threads && graph->threads <= 1024 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec *instance, CUgraph graph, unsigned long long) {
    UNSAFE_IN_A_CAPTURE;
    return *instance = (CUgraphExec) new CUgraph_st(*graph), CUDA_SUCCESS;
}
CUresult cuGraphExecDestroy(CUgraphExec instance) { return cuGraphDestroy((CUgraph)instance); }
CUresult cuGraphLaunch(CUgraphExec instance, CUstream stream) {
    const CUgraph_st graph = *(CUgraph)instance;
    IN_CONTEXT(graph.device);
    IN_CONTEXT(stream->device);
    launches++, most_blocks = std::max<long>(most_blocks, graph.blocks);
    stream->put([=] {
        if (!(kernel::stream = stream)->error) kernel::run(graph.blocks, graph.threads, graph.arguments);
    });
    return CUDA_SUCCESS;
}
}
