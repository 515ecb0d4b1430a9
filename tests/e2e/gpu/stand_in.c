/* Stands in for libcuda and for NVML, on a machine of four GPUs. The last is divided into two MIG devices.
 *
 * Like the driver, it reads CUDA_VISIBLE_DEVICES once, at cuInit. It appends what it read, and each use of a
 * context, to the file $STAND_IN_LOG. Device memory is the host's at addresses that crash whoever reads them directly.
 *
 * Work on the device runs as late as the driver may run it: when something waits for its stream. Freed memory is
 * overwritten at once. A call that the driver forbids during a graph's capture fails, and invalidates the capture.
 */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define GPUS 4
#define ON_DEVICE (1ULL << 62)
#define RETURNS_OK(name) int name() { return 0; }

static int visible[GPUS], count = -1, active[GPUS], broken;

static void record(const char *event, const char *detail) {
    FILE *log = fopen(getenv("STAND_IN_LOG"), "a");
    fprintf(log, "%d %s %s\n", getpid(), event, detail);
    fclose(log);
}

/* A handle is a GPU's index plus one, or a MIG device's from GPUS + 1 on. Its UUID is that digit, repeated. */
static void uuid_of(intptr_t handle, char *text) {
    strcpy(text, handle > GPUS ? "MIG-xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx" : "GPU-xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx");
    for (; *text; text++) if (*text == 'x') *text = '0' + handle - 1;
}

int cuInit(unsigned flags) {
    if (count >= 0) return 0;
    if (broken) return broken;
    const char *variable = getenv("CUDA_VISIBLE_DEVICES");
    record("cuInit", variable ? variable : "all");
    char *entries = strdup(variable ? variable : "0,1,2");
    count = 0;
    for (char *entry = strtok(entries, ","); entry; entry = strtok(NULL, ","))
        visible[count++] = entry[strlen(entry) > 4 ? 4 : 0] - '0';
    return count ? 0 : 100;
}
int cuDeviceGetCount(int *out) { *out = count; return count < 0 ? 3 : 0; }
int cuDeviceGet(int *out, int ordinal) { *out = ordinal; return ordinal < count ? 0 : 101; }
int cuDeviceGetUuid_v2(char *out, int device) { memset(out, visible[device] * 0x11, 16); return 0; }
int cuDevicePrimaryCtxRetain(void **out, int device) {
    char physical[] = {'0' + visible[device], 0};
    record("context", physical);
    active[device] = 1, *out = &active[device];
    return 0;
}
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *out) { *out = active[device]; return 0; }
int cuDeviceGetDefaultMemPool(void **out, int device) { *out = active; return 0; }
RETURNS_OK(cuCtxPushCurrent_v2)
RETURNS_OK(cuCtxPopCurrent_v2)
RETURNS_OK(cuMemPoolSetAttribute)

enum { GLOBAL, THREAD_LOCAL, RELAXED };
typedef struct Copy { uint64_t target, source; size_t size; struct Copy *next; } Copy;
typedef struct Stream { int is_blocking, is_capturing, is_invalidated, mode; Copy *first; struct Stream *next; } Stream;

static Stream legacy = {.is_blocking = 1}; /* the others follow it in a list */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __thread int thread_mode;
static int blocks;

static void unlock(int *unused) { pthread_mutex_unlock(&lock); }
#define LOCKED __attribute__((cleanup(unlock))) int guard = pthread_mutex_lock(&lock)
#define EACH(stream) for (Stream *stream = &legacy; stream; stream = stream->next)
#define HOST(pointer) ((char *)((pointer) & ~ON_DEVICE))
#define USES(stream, is_unsafe) LOCKED; if ((uintptr_t)stream < 2) stream = &legacy; \
    int error = refusal(stream, is_unsafe); if (error) return error

/* An unsafe call is one that a global capture forbids to all threads but the relaxed ones. */
static int refusal(Stream *stream, int is_unsafe) {
    int error = broken;
    EACH(other) {
        if (!other->is_capturing) continue;
        if (stream == &legacy && other->is_blocking) other->is_invalidated = 1, error = 906;
        if (is_unsafe && (other == stream || (other->mode == GLOBAL && thread_mode == GLOBAL)))
            other->is_invalidated = 1, error = 900;
    }
    return error;
}
static void run(Stream *stream) {
    for (Copy *copy; (copy = stream->first); free(copy)) {
        memmove(HOST(copy->target), HOST(copy->source), copy->size);
        stream->first = copy->next;
    }
}
static void finish(Stream *stream) {
    if (stream->is_blocking) EACH(other) if (other->is_blocking) run(other);
    run(stream);
}
/* Stands for any kernel. */
int launch_copy(uint64_t target, uint64_t source, size_t size, Stream *stream) {
    USES(stream, 0);
    Copy **last = &stream->first;
    while (*last) last = &(*last)->next;
    *(*last = malloc(sizeof(Copy))) = (Copy){target, source, size};
    return 0;
}
int cuStreamCreate(Stream **out, unsigned flags) {
    LOCKED;
    *(*out = malloc(sizeof(Stream))) = (Stream){.is_blocking = !flags, .next = legacy.next};
    legacy.next = *out;
    return 0;
}
int cuStreamSynchronize(Stream *stream) { USES(stream, 1); finish(stream); return 0; }
int cuStreamDestroy_v2(Stream *stream) { USES(stream, 0); run(stream); return 0; }
int cuCtxSynchronize(void) {
    LOCKED;
    int error = broken;
    EACH(stream) if (stream->is_capturing) stream->is_invalidated = 1, error = 900;
    record("wait", error ? "refused" : "done");
    if (!error) EACH(stream) run(stream);
    return error;
}
int cuThreadExchangeStreamCaptureMode(int *mode) { int old = thread_mode; thread_mode = *mode, *mode = old; return 0; }
int cuStreamBeginCapture_v2(Stream *stream, int mode) {
    LOCKED;
    stream->is_capturing = 1, stream->is_invalidated = 0, stream->mode = mode;
    return 0;
}
int cuStreamEndCapture(Stream *stream, void **graph) { LOCKED; stream->is_capturing = 0; return stream->is_invalidated ? 901 : 0; }

/* A block's size lies before it. */
int cuMemAllocAsync(uint64_t *out, size_t size, Stream *stream) {
    USES(stream, 1);
    char *block = aligned_alloc(256, (size + 511) / 256 * 256);
    *(size_t *)block = size, *out = (uint64_t)(block + 256) | ON_DEVICE, blocks++;
    return 0;
}
int cuMemFreeAsync(uint64_t pointer, Stream *stream) {
    USES(stream, 1);
    finish(stream);
    memset(HOST(pointer), 0x7F, *(size_t *)(HOST(pointer) - 256));
    free(HOST(pointer) - 256), blocks--;
    return 0;
}
int blocks_in_use(void) { return blocks; }
/* The host's memory is pageable, so a copy to or from it is over on return. */
int cuMemcpyAsync(uint64_t target, uint64_t source, size_t size, Stream *stream) {
    record("copy", !(source & ON_DEVICE) ? "up" : target & ON_DEVICE ? "across" : "down");
    if (source & target & ON_DEVICE) return launch_copy(target, source, size, stream);
    USES(stream, 0);
    finish(stream);
    memcpy(HOST(target), HOST(source), size);
    return 0;
}
int cuMemcpy(uint64_t target, uint64_t source, size_t size) { return cuMemcpyAsync(target, source, size, NULL); }

int cuGetErrorString(int error, const char **out) {
    *out = error == 710 ? "device-side assert triggered" : error == 100 || error == 101 ? "no device" : NULL;
    return 0;
}
void fail_with(int error) { broken = error; }
void fail_an_assertion(void) { broken = 710; }

RETURNS_OK(nvmlInitWithFlags)
const char *nvmlErrorString(int error) { return "stand-in error"; }
int nvmlDeviceGetCount_v2(unsigned *out) { *out = GPUS; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t *out) { *out = index + 1; return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, intptr_t *out) { *out = uuid[4] - '0' + 1; return 0; }
int nvmlDeviceGetUUID(intptr_t handle, char *out, unsigned size) { uuid_of(handle, out); return 0; }
int nvmlDeviceGetName(intptr_t handle, char *out, unsigned size) { strcpy(out, "Stand-in"); return 0; }
int nvmlDeviceGetCudaComputeCapability(intptr_t handle, int *major, int *minor) { *major = 8, *minor = handle - 1; return 0; }
int nvmlDeviceGetMigMode(intptr_t handle, unsigned *now, unsigned *next) { *now = *next = 1; return handle == GPUS ? 0 : 3; }
int nvmlDeviceGetMaxMigDeviceCount(intptr_t handle, unsigned *out) { *out = 7; return 0; }
int nvmlDeviceGetMigDeviceHandleByIndex(intptr_t handle, unsigned slot, intptr_t *out) { *out = GPUS + 1 + slot; return slot < 2 ? 0 : 6; }
/* The file STAND_IN_PROCESSES, if there is one, has a line "GPU PID BYTES" for each process that holds memory. */
int nvmlDeviceGetComputeRunningProcesses_v3(intptr_t handle, unsigned *processes, void *out) {
    struct { unsigned pid; unsigned long long bytes; unsigned instances[2]; } found = {0}, *all = out;
    const char *path = getenv("STAND_IN_PROCESSES");
    FILE *file = path ? fopen(path, "r") : NULL;
    unsigned room = *processes, gpu;
    *processes = 0;
    while (file && fscanf(file, "%u %u %llu", &gpu, &found.pid, &found.bytes) == 3)
        if (gpu + 1 == handle && ++*processes <= room) all[*processes - 1] = found;
    if (file) fclose(file);
    return *processes > room ? 7 : 0; /* NVML_ERROR_INSUFFICIENT_SIZE */
}
int nvmlDeviceGetMemoryInfo(intptr_t handle, uint64_t *out) { out[0] = 8000, out[1] = 8000 - handle, out[2] = handle; return 0; }
int nvmlDeviceGetUtilizationRates(intptr_t handle, unsigned *out) { out[0] = 25, out[1] = 5; return handle > GPUS ? 3 : 0; }
int nvmlDeviceGetPowerUsage(intptr_t handle, unsigned *out) { *out = 70500; return handle > GPUS ? 3 : 0; }
int nvmlDeviceGetEnforcedPowerLimit(intptr_t handle, unsigned *out) { *out = 300000; return handle > GPUS ? 3 : 0; }
int nvmlDeviceGetTotalEnergyConsumption(intptr_t handle, uint64_t *out) { static uint64_t total; *out = total += 1000; return handle > GPUS ? 3 : 0; }
