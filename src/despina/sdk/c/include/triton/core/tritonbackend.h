/* The API for compiled backends. It has the names, types and rules of Triton's, so that one libtriton_NAME.so loads in
 * both servers. A backend links to no library: its worker provides these functions, and those of tritonserver.h.
 *
 * - A function that returns a TRITONSERVER_Error* returns NULL on success. The caller deletes any other result.
 * - Strings, shapes and buffers that are handed out last as long as the object that they came from.
 * - All memory is the CPU's. A memory type that is passed in by pointer is a wish, and comes back as
 *   TRITONSERVER_MEMORY_CPU.
 * - Any thread may call any function. The calls for one request must not overlap, but for the two ...IsCancelled.
 */

#ifndef DESPINA_TRITONBACKEND_H
#define DESPINA_TRITONBACKEND_H

#include "triton/core/tritonserver.h"

#ifdef __cplusplus
extern "C" {
#endif

#define TRITONBACKEND_DECLSPEC TRITONSERVER_DECLSPEC
#define TRITONBACKEND_ISPEC TRITONSERVER_DECLSPEC

#define TRITONBACKEND_API_VERSION_MAJOR 1
#define TRITONBACKEND_API_VERSION_MINOR 19

typedef struct TRITONBACKEND_Backend TRITONBACKEND_Backend;
typedef struct TRITONBACKEND_BackendAttribute TRITONBACKEND_BackendAttribute;
typedef struct TRITONBACKEND_Input TRITONBACKEND_Input;
typedef struct TRITONBACKEND_MemoryManager TRITONBACKEND_MemoryManager;
typedef struct TRITONBACKEND_Model TRITONBACKEND_Model;
typedef struct TRITONBACKEND_ModelInstance TRITONBACKEND_ModelInstance;
typedef struct TRITONBACKEND_ModelInstanceResponseStatistics TRITONBACKEND_ModelInstanceResponseStatistics;
typedef struct TRITONBACKEND_Output TRITONBACKEND_Output;
typedef struct TRITONBACKEND_Request TRITONBACKEND_Request;
typedef struct TRITONBACKEND_Response TRITONBACKEND_Response;
typedef struct TRITONBACKEND_ResponseFactory TRITONBACKEND_ResponseFactory;
typedef struct TRITONBACKEND_State TRITONBACKEND_State;
typedef struct TRITONSERVER_BufferAttributes TRITONSERVER_BufferAttributes;
typedef struct TRITONSERVER_Metric TRITONSERVER_Metric;
typedef struct TRITONSERVER_MetricArgs TRITONSERVER_MetricArgs;
typedef struct TRITONSERVER_MetricFamily TRITONSERVER_MetricFamily;

/* Spells the type of most functions below. It is undefined again at the end. */
#define DESPINA_API TRITONBACKEND_DECLSPEC TRITONSERVER_Error*

/* A backend should refuse to start unless the major version is its own, and the minor one at least its own. */
DESPINA_API TRITONBACKEND_ApiVersion(uint32_t* major, uint32_t* minor);

/* ---- What a backend defines, in the order of the calls. Only ...Execute is required. ---- */

/* Each worker process makes these calls for its one model. */
DESPINA_API TRITONBACKEND_Initialize(TRITONBACKEND_Backend* backend);
DESPINA_API TRITONBACKEND_GetBackendAttribute(
    TRITONBACKEND_Backend* backend, TRITONBACKEND_BackendAttribute* attributes);
DESPINA_API TRITONBACKEND_ModelInitialize(TRITONBACKEND_Model* model);
/* Each instance has a thread, which makes all of its calls. One that fails to initialize is finalized too. */
DESPINA_API TRITONBACKEND_ModelInstanceInitialize(TRITONBACKEND_ModelInstance* instance);
/* On success the backend owns the requests, and must end and release each, now or later. An error fails them all. */
DESPINA_API TRITONBACKEND_ModelInstanceExecute(
    TRITONBACKEND_ModelInstance* instance, TRITONBACKEND_Request** requests, const uint32_t request_count);
/* An error means that the instance is not ready. */
DESPINA_API TRITONBACKEND_ModelInstanceReady(TRITONBACKEND_ModelInstance* instance);
DESPINA_API TRITONBACKEND_ModelInstanceFinalize(TRITONBACKEND_ModelInstance* instance);
DESPINA_API TRITONBACKEND_ModelFinalize(TRITONBACKEND_Model* model);
DESPINA_API TRITONBACKEND_Finalize(TRITONBACKEND_Backend* backend);

/* ---- Backends ---- */

typedef enum TRITONBACKEND_artifacttype_enum { TRITONBACKEND_ARTIFACT_FILESYSTEM } TRITONBACKEND_ArtifactType;

typedef enum TRITONBACKEND_execpolicy_enum {
  TRITONBACKEND_EXECUTION_BLOCKING,
  TRITONBACKEND_EXECUTION_DEVICE_BLOCKING /* the instances on one GPU take turns, unless the model has sequences */
} TRITONBACKEND_ExecutionPolicy;

typedef enum TRITONSERVER_instancegroupkind_enum {
  TRITONSERVER_INSTANCEGROUPKIND_AUTO,
  TRITONSERVER_INSTANCEGROUPKIND_CPU,
  TRITONSERVER_INSTANCEGROUPKIND_GPU,
  TRITONSERVER_INSTANCEGROUPKIND_MODEL
} TRITONSERVER_InstanceGroupKind;

TRITONSERVER_DECLSPEC const char* TRITONSERVER_InstanceGroupKindString(TRITONSERVER_InstanceGroupKind kind);

DESPINA_API TRITONBACKEND_BackendName(TRITONBACKEND_Backend* backend, const char** name);
/* Lends {"cmdline": {KEY: VALUE}}, with the settings of --backend-config. */
DESPINA_API TRITONBACKEND_BackendConfig(TRITONBACKEND_Backend* backend, TRITONSERVER_Message** config);
/* Gives the folder of the backend's library. */
DESPINA_API TRITONBACKEND_BackendArtifacts(
    TRITONBACKEND_Backend* backend, TRITONBACKEND_ArtifactType* artifact_type, const char** location);
DESPINA_API TRITONBACKEND_BackendExecutionPolicy(TRITONBACKEND_Backend* backend, TRITONBACKEND_ExecutionPolicy* policy);
DESPINA_API TRITONBACKEND_BackendSetExecutionPolicy(
    TRITONBACKEND_Backend* backend, TRITONBACKEND_ExecutionPolicy policy);
DESPINA_API TRITONBACKEND_BackendMemoryManager(TRITONBACKEND_Backend* backend, TRITONBACKEND_MemoryManager** manager);
DESPINA_API TRITONBACKEND_BackendState(TRITONBACKEND_Backend* backend, void** state);
DESPINA_API TRITONBACKEND_BackendSetState(TRITONBACKEND_Backend* backend, void* state);

/* If the first kind is the CPU, an instance that need not be on a GPU is told that it is on the CPU. */
DESPINA_API TRITONBACKEND_BackendAttributeAddPreferredInstanceGroup(
    TRITONBACKEND_BackendAttribute* attributes, const TRITONSERVER_InstanceGroupKind kind, const uint64_t count,
    const uint64_t* device_ids, const uint64_t id_count);
/* Without this, instances start one at a time. */
DESPINA_API TRITONBACKEND_BackendAttributeSetParallelModelInstanceLoading(
    TRITONBACKEND_BackendAttribute* attributes, bool enabled);

/* ---- Models ---- */

DESPINA_API TRITONBACKEND_ModelName(TRITONBACKEND_Model* model, const char** name);
DESPINA_API TRITONBACKEND_ModelVersion(TRITONBACKEND_Model* model, uint64_t* version);
/* Gives the model's folder, above its versions. */
DESPINA_API TRITONBACKEND_ModelRepository(
    TRITONBACKEND_Model* model, TRITONBACKEND_ArtifactType* artifact_type, const char** location);
/* Gives the config as JSON, for the caller to delete. `config_version` is 1. */
DESPINA_API TRITONBACKEND_ModelConfig(
    TRITONBACKEND_Model* model, const uint32_t config_version, TRITONSERVER_Message** config);
DESPINA_API TRITONBACKEND_ModelAutoCompleteConfig(TRITONBACKEND_Model* model, bool* auto_complete);
/* Completes the config, during TRITONBACKEND_ModelInitialize. It takes over the inputs, the outputs, max_batch_size, the
   transaction policy, and the scheduler if there is none yet. */
DESPINA_API TRITONBACKEND_ModelSetConfig(
    TRITONBACKEND_Model* model, const uint32_t config_version, TRITONSERVER_Message* config);
/* Lends the server, through which the backend can find, load and call other models. */
DESPINA_API TRITONBACKEND_ModelServer(TRITONBACKEND_Model* model, TRITONSERVER_Server** server);
DESPINA_API TRITONBACKEND_ModelBackend(TRITONBACKEND_Model* model, TRITONBACKEND_Backend** backend);
DESPINA_API TRITONBACKEND_ModelState(TRITONBACKEND_Model* model, void** state);
DESPINA_API TRITONBACKEND_ModelSetState(TRITONBACKEND_Model* model, void* state);

/* ---- Instances ---- */

DESPINA_API TRITONBACKEND_ModelInstanceName(TRITONBACKEND_ModelInstance* instance, const char** name);
DESPINA_API TRITONBACKEND_ModelInstanceKind(
    TRITONBACKEND_ModelInstance* instance, TRITONSERVER_InstanceGroupKind* kind);
DESPINA_API TRITONBACKEND_ModelInstanceDeviceId(TRITONBACKEND_ModelInstance* instance, int32_t* device_id);
/* Lends {NAME: {}}: a host policy has no settings here. */
DESPINA_API TRITONBACKEND_ModelInstanceHostPolicy(
    TRITONBACKEND_ModelInstance* instance, TRITONSERVER_Message** host_policy);
DESPINA_API TRITONBACKEND_ModelInstanceIsPassive(TRITONBACKEND_ModelInstance* instance, bool* is_passive);
DESPINA_API TRITONBACKEND_ModelInstanceProfileCount(TRITONBACKEND_ModelInstance* instance, uint32_t* count);
DESPINA_API TRITONBACKEND_ModelInstanceProfileName(
    TRITONBACKEND_ModelInstance* instance, const uint32_t index, const char** name);
/* There are none. */
DESPINA_API TRITONBACKEND_ModelInstanceSecondaryDeviceCount(TRITONBACKEND_ModelInstance* instance, uint32_t* count);
DESPINA_API TRITONBACKEND_ModelInstanceSecondaryDeviceProperties(
    TRITONBACKEND_ModelInstance* instance, uint32_t index, const char** kind, int64_t* id);
DESPINA_API TRITONBACKEND_ModelInstanceModel(TRITONBACKEND_ModelInstance* instance, TRITONBACKEND_Model** model);
DESPINA_API TRITONBACKEND_ModelInstanceState(TRITONBACKEND_ModelInstance* instance, void** state);
DESPINA_API TRITONBACKEND_ModelInstanceSetState(TRITONBACKEND_ModelInstance* instance, void* state);

/* ---- Requests. What they hand out lasts until they are released. ---- */

DESPINA_API TRITONBACKEND_RequestId(TRITONBACKEND_Request* request, const char** id);
DESPINA_API TRITONBACKEND_RequestFlags(TRITONBACKEND_Request* request, uint32_t* flags);
/* Each of these two fails if the id is of the other type. Without a sequence, it is the number 0. */
DESPINA_API TRITONBACKEND_RequestCorrelationId(TRITONBACKEND_Request* request, uint64_t* id);
DESPINA_API TRITONBACKEND_RequestCorrelationIdString(TRITONBACKEND_Request* request, const char** id);
DESPINA_API TRITONBACKEND_InferenceRequestTimeoutMicroseconds(TRITONBACKEND_Request* request, uint64_t* timeout);
DESPINA_API TRITONBACKEND_RequestIsCancelled(TRITONBACKEND_Request* request, bool* is_cancelled);
DESPINA_API TRITONBACKEND_RequestParameterCount(TRITONBACKEND_Request* request, uint32_t* count);
/* A whole number that does not fit an int64_t is a TRITONSERVER_PARAMETER_DOUBLE. */
DESPINA_API TRITONBACKEND_RequestParameter(
    TRITONBACKEND_Request* request, const uint32_t index, const char** key, TRITONSERVER_ParameterType* type,
    const void** value);

/* The inputs include a sequence's controls and state. */
DESPINA_API TRITONBACKEND_RequestInputCount(TRITONBACKEND_Request* request, uint32_t* count);
DESPINA_API TRITONBACKEND_RequestInputName(TRITONBACKEND_Request* request, const uint32_t index, const char** name);
DESPINA_API TRITONBACKEND_RequestInput(TRITONBACKEND_Request* request, const char* name, TRITONBACKEND_Input** input);
DESPINA_API TRITONBACKEND_RequestInputByIndex(
    TRITONBACKEND_Request* request, const uint32_t index, TRITONBACKEND_Input** input);

/* The outputs that the client wants. Others that a response has are dropped. */
DESPINA_API TRITONBACKEND_RequestOutputCount(TRITONBACKEND_Request* request, uint32_t* count);
DESPINA_API TRITONBACKEND_RequestOutputName(TRITONBACKEND_Request* request, const uint32_t index, const char** name);
DESPINA_API TRITONBACKEND_RequestOutputBufferProperties(
    TRITONBACKEND_Request* request, const char* name, size_t* byte_size, TRITONSERVER_MemoryType* memory_type,
    int64_t* memory_type_id);

/* With TRITONSERVER_REQUEST_RELEASE_RESCHEDULE, the request comes again in a later batch. That flag is refused once
   ...Execute has returned, unless the model has iterative_sequence. After an error the backend still owns the request. */
DESPINA_API TRITONBACKEND_RequestRelease(TRITONBACKEND_Request* request, uint32_t release_flags);

/* An input has one buffer, which is aligned for its type, holds what its shape says, and must not be written to. A
   result that is not wanted may be NULL. */
DESPINA_API TRITONBACKEND_InputProperties(
    TRITONBACKEND_Input* input, const char** name, TRITONSERVER_DataType* datatype, const int64_t** shape,
    uint32_t* dims_count, uint64_t* byte_size, uint32_t* buffer_count);
DESPINA_API TRITONBACKEND_InputPropertiesForHostPolicy(
    TRITONBACKEND_Input* input, const char* host_policy_name, const char** name, TRITONSERVER_DataType* datatype,
    const int64_t** shape, uint32_t* dims_count, uint64_t* byte_size, uint32_t* buffer_count);
DESPINA_API TRITONBACKEND_InputBuffer(
    TRITONBACKEND_Input* input, const uint32_t index, const void** buffer, uint64_t* byte_size,
    TRITONSERVER_MemoryType* memory_type, int64_t* memory_type_id);
DESPINA_API TRITONBACKEND_InputBufferForHostPolicy(
    TRITONBACKEND_Input* input, const char* host_policy_name, const uint32_t index, const void** buffer,
    uint64_t* byte_size, TRITONSERVER_MemoryType* memory_type, int64_t* memory_type_id);
DESPINA_API TRITONBACKEND_InputBufferAttributes(
    TRITONBACKEND_Input* input, const uint32_t index, const void** buffer, TRITONSERVER_BufferAttributes** attributes);

/* ---- Responses ---- */

/* A factory makes a request's responses, also after the request has been released. */
DESPINA_API TRITONBACKEND_ResponseFactoryNew(TRITONBACKEND_ResponseFactory** factory, TRITONBACKEND_Request* request);
DESPINA_API TRITONBACKEND_ResponseFactoryDelete(TRITONBACKEND_ResponseFactory* factory);
DESPINA_API TRITONBACKEND_ResponseFactoryIsCancelled(TRITONBACKEND_ResponseFactory* factory, bool* is_cancelled);
DESPINA_API TRITONBACKEND_ResponseFactorySendFlags(TRITONBACKEND_ResponseFactory* factory, const uint32_t send_flags);

DESPINA_API TRITONBACKEND_ResponseNew(TRITONBACKEND_Response** response, TRITONBACKEND_Request* request);
DESPINA_API TRITONBACKEND_ResponseNewFromFactory(
    TRITONBACKEND_Response** response, TRITONBACKEND_ResponseFactory* factory);
/* Only for a response that is not sent. */
DESPINA_API TRITONBACKEND_ResponseDelete(TRITONBACKEND_Response* response);
/* Sends and deletes the response, or sends `error` in its place, which stays the caller's. A request ends with
   TRITONSERVER_RESPONSE_COMPLETE_FINAL. Other responses of a decoupled model wait for a client that reads slowly. */
DESPINA_API TRITONBACKEND_ResponseSend(
    TRITONBACKEND_Response* response, const uint32_t send_flags, TRITONSERVER_Error* error);

DESPINA_API TRITONBACKEND_ResponseSetStringParameter(
    TRITONBACKEND_Response* response, const char* name, const char* value);
DESPINA_API TRITONBACKEND_ResponseSetIntParameter(
    TRITONBACKEND_Response* response, const char* name, const int64_t value);
DESPINA_API TRITONBACKEND_ResponseSetBoolParameter(
    TRITONBACKEND_Response* response, const char* name, const bool value);
DESPINA_API TRITONBACKEND_ResponseSetDoubleParameter(
    TRITONBACKEND_Response* response, const char* name, const double value);

DESPINA_API TRITONBACKEND_ResponseOutput(
    TRITONBACKEND_Response* response, TRITONBACKEND_Output** output, const char* name,
    const TRITONSERVER_DataType datatype, const int64_t* shape, const uint32_t dims_count);
/* Gives the output its memory, zeroed, once. */
DESPINA_API TRITONBACKEND_OutputBuffer(
    TRITONBACKEND_Output* output, void** buffer, const uint64_t byte_size, TRITONSERVER_MemoryType* memory_type,
    int64_t* memory_type_id);
DESPINA_API TRITONBACKEND_OutputBufferAttributes(
    TRITONBACKEND_Output* output, TRITONSERVER_BufferAttributes** attributes);
DESPINA_API TRITONBACKEND_InferenceResponseOutput(
    TRITONBACKEND_Response* response, const uint32_t index, const char** name, TRITONSERVER_DataType* datatype,
    const int64_t** shape, uint64_t* dim_count);
DESPINA_API TRITONBACKEND_InferenceResponseOutputByName(
    TRITONBACKEND_Response* response, const char* name, TRITONSERVER_DataType* datatype, const int64_t** shape,
    uint64_t* dim_count);

/* ---- A sequence's implicit state ---- */

/* `name` is an output_name in sequence_batching.state. */
DESPINA_API TRITONBACKEND_StateNew(
    TRITONBACKEND_State** state, TRITONBACKEND_Request* request, const char* name, const TRITONSERVER_DataType datatype,
    const int64_t* shape, const uint32_t dims_count);
DESPINA_API TRITONBACKEND_StateBuffer(
    TRITONBACKEND_State* state, void** buffer, const uint64_t byte_size, TRITONSERVER_MemoryType* memory_type,
    int64_t* memory_type_id);
DESPINA_API TRITONBACKEND_StateBufferAttributes(TRITONBACKEND_State* state, TRITONSERVER_BufferAttributes** attributes);
/* Makes it the state of the sequence's next request. It travels with the final response, so it fails once that has left:
   at once for a decoupled model or after ...Execute, and otherwise when ...Execute returns. */
DESPINA_API TRITONBACKEND_StateUpdate(TRITONBACKEND_State* state);

/* ---- Memory ---- */

/* Pinned and GPU memory are TRITONSERVER_ERROR_UNSUPPORTED. */
DESPINA_API TRITONBACKEND_MemoryManagerAllocate(
    TRITONBACKEND_MemoryManager* manager, void** buffer, const TRITONSERVER_MemoryType memory_type,
    const int64_t memory_type_id, const uint64_t byte_size);
DESPINA_API TRITONBACKEND_MemoryManagerFree(
    TRITONBACKEND_MemoryManager* manager, void* buffer, const TRITONSERVER_MemoryType memory_type,
    const int64_t memory_type_id);

DESPINA_API TRITONSERVER_BufferAttributesNew(TRITONSERVER_BufferAttributes** attributes);
DESPINA_API TRITONSERVER_BufferAttributesDelete(TRITONSERVER_BufferAttributes* attributes);
DESPINA_API TRITONSERVER_BufferAttributesByteSize(TRITONSERVER_BufferAttributes* attributes, size_t* byte_size);
DESPINA_API TRITONSERVER_BufferAttributesSetByteSize(TRITONSERVER_BufferAttributes* attributes, size_t byte_size);
DESPINA_API TRITONSERVER_BufferAttributesMemoryType(
    TRITONSERVER_BufferAttributes* attributes, TRITONSERVER_MemoryType* type);
DESPINA_API TRITONSERVER_BufferAttributesSetMemoryType(
    TRITONSERVER_BufferAttributes* attributes, TRITONSERVER_MemoryType type);
DESPINA_API TRITONSERVER_BufferAttributesMemoryTypeId(TRITONSERVER_BufferAttributes* attributes, int64_t* id);
DESPINA_API TRITONSERVER_BufferAttributesSetMemoryTypeId(TRITONSERVER_BufferAttributes* attributes, int64_t id);
/* The handle is always NULL, and setting one is TRITONSERVER_ERROR_UNSUPPORTED. */
DESPINA_API TRITONSERVER_BufferAttributesCudaIpcHandle(TRITONSERVER_BufferAttributes* attributes, void** handle);
DESPINA_API TRITONSERVER_BufferAttributesSetCudaIpcHandle(TRITONSERVER_BufferAttributes* attributes, void* handle);

/* Forms of tritonserver.h's functions, for calls to other models. */
DESPINA_API TRITONSERVER_InferenceRequestAppendInputDataWithBufferAttributes(
    TRITONSERVER_InferenceRequest* request, const char* name, const void* base,
    TRITONSERVER_BufferAttributes* attributes);
DESPINA_API TRITONSERVER_InferenceRequestAppendInputDataWithHostPolicy(
    TRITONSERVER_InferenceRequest* request, const char* name, const void* base, size_t byte_size,
    TRITONSERVER_MemoryType memory_type, int64_t memory_type_id, const char* host_policy_name);
typedef TRITONSERVER_Error* (*TRITONSERVER_ResponseAllocatorBufferAttributesFn_t)(
    TRITONSERVER_ResponseAllocator* allocator, const char* tensor_name, TRITONSERVER_BufferAttributes* attributes,
    void* userp, void* buffer_userp);
/* The function is never called: its use is to give a CUDA IPC handle. */
DESPINA_API TRITONSERVER_ResponseAllocatorSetBufferAttributesFunction(
    TRITONSERVER_ResponseAllocator* allocator, TRITONSERVER_ResponseAllocatorBufferAttributesFn_t function);

/* ---- Statistics. Times are nanoseconds of CLOCK_MONOTONIC, as of std::chrono::steady_clock. ---- */

/* The server counts requests, batches and responses itself. From these two, if they are called during ...Execute, it
   takes where the batch's time divides into input, inference and output. */
DESPINA_API TRITONBACKEND_ModelInstanceReportStatistics(
    TRITONBACKEND_ModelInstance* instance, TRITONBACKEND_Request* request, const bool success,
    const uint64_t exec_start_ns, const uint64_t compute_start_ns, const uint64_t compute_end_ns,
    const uint64_t exec_end_ns);
DESPINA_API TRITONBACKEND_ModelInstanceReportBatchStatistics(
    TRITONBACKEND_ModelInstance* instance, const uint64_t batch_size, const uint64_t exec_start_ns,
    const uint64_t compute_start_ns, const uint64_t compute_end_ns, const uint64_t exec_end_ns);

/* These succeed, and have no effect. */
DESPINA_API TRITONBACKEND_ModelInstanceResponseStatisticsNew(
    TRITONBACKEND_ModelInstanceResponseStatistics** statistics);
DESPINA_API TRITONBACKEND_ModelInstanceResponseStatisticsDelete(
    TRITONBACKEND_ModelInstanceResponseStatistics* statistics);
DESPINA_API TRITONBACKEND_ModelInstanceResponseStatisticsSetModelInstance(
    TRITONBACKEND_ModelInstanceResponseStatistics* statistics, TRITONBACKEND_ModelInstance* instance);
DESPINA_API TRITONBACKEND_ModelInstanceResponseStatisticsSetResponseFactory(
    TRITONBACKEND_ModelInstanceResponseStatistics* statistics, TRITONBACKEND_ResponseFactory* factory);
DESPINA_API TRITONBACKEND_ModelInstanceResponseStatisticsSetResponseStart(
    TRITONBACKEND_ModelInstanceResponseStatistics* statistics, uint64_t ns);
DESPINA_API TRITONBACKEND_ModelInstanceResponseStatisticsSetComputeOutputStart(
    TRITONBACKEND_ModelInstanceResponseStatistics* statistics, uint64_t ns);
DESPINA_API TRITONBACKEND_ModelInstanceResponseStatisticsSetResponseEnd(
    TRITONBACKEND_ModelInstanceResponseStatistics* statistics, uint64_t ns);
DESPINA_API TRITONBACKEND_ModelInstanceResponseStatisticsSetError(
    TRITONBACKEND_ModelInstanceResponseStatistics* statistics, TRITONSERVER_Error* error);
DESPINA_API TRITONBACKEND_ModelInstanceReportResponseStatistics(
    TRITONBACKEND_ModelInstanceResponseStatistics* statistics);
DESPINA_API TRITONBACKEND_ModelReportMemoryUsage(
    TRITONBACKEND_Model* model, TRITONSERVER_BufferAttributes** usage, uint32_t usage_size);
DESPINA_API TRITONBACKEND_ModelInstanceReportMemoryUsage(
    TRITONBACKEND_ModelInstance* instance, TRITONSERVER_BufferAttributes** usage, uint32_t usage_size);

/* ---- Traces. The server traces a request around the backend, so the trace is always NULL, and the rest fail. ---- */

DESPINA_API TRITONBACKEND_RequestTrace(TRITONBACKEND_Request* request, TRITONSERVER_InferenceTrace** trace);
DESPINA_API TRITONSERVER_InferenceTraceContext(TRITONSERVER_InferenceTrace* trace, const char** context);
DESPINA_API TRITONSERVER_InferenceTraceSetContext(TRITONSERVER_InferenceTrace* trace, const char* context);
DESPINA_API TRITONSERVER_InferenceTraceDelete(TRITONSERVER_InferenceTrace* trace);
DESPINA_API TRITONSERVER_InferenceTraceId(TRITONSERVER_InferenceTrace* trace, uint64_t* id);
DESPINA_API TRITONSERVER_InferenceTraceParentId(TRITONSERVER_InferenceTrace* trace, uint64_t* id);
DESPINA_API TRITONSERVER_InferenceTraceModelName(TRITONSERVER_InferenceTrace* trace, const char** name);
DESPINA_API TRITONSERVER_InferenceTraceModelVersion(TRITONSERVER_InferenceTrace* trace, int64_t* version);
DESPINA_API TRITONSERVER_InferenceTraceRequestId(TRITONSERVER_InferenceTrace* trace, const char** id);
DESPINA_API TRITONSERVER_InferenceTraceReportActivity(
    TRITONSERVER_InferenceTrace* trace, uint64_t ns, const char* name);
DESPINA_API TRITONSERVER_InferenceTraceSpawnChildTrace(
    TRITONSERVER_InferenceTrace* trace, TRITONSERVER_InferenceTrace** child);

/* ---- The log ---- */

typedef enum TRITONSERVER_loglevel_enum {
  TRITONSERVER_LOG_INFO,
  TRITONSERVER_LOG_WARN,
  TRITONSERVER_LOG_ERROR,
  TRITONSERVER_LOG_VERBOSE
} TRITONSERVER_LogLevel;

TRITONSERVER_DECLSPEC bool TRITONSERVER_LogIsEnabled(TRITONSERVER_LogLevel level);
DESPINA_API TRITONSERVER_LogMessage(
    TRITONSERVER_LogLevel level, const char* filename, const int line, const char* message);

/* ---- Custom metrics. Their values live in the server, and last until the worker ends. ---- */

typedef enum TRITONSERVER_metrickind_enum {
  TRITONSERVER_METRIC_KIND_COUNTER,
  TRITONSERVER_METRIC_KIND_GAUGE,
  TRITONSERVER_METRIC_KIND_HISTOGRAM
} TRITONSERVER_MetricKind;

DESPINA_API TRITONSERVER_MetricFamilyNew(
    TRITONSERVER_MetricFamily** family, const TRITONSERVER_MetricKind kind, const char* name, const char* description);
DESPINA_API TRITONSERVER_MetricFamilyDelete(TRITONSERVER_MetricFamily* family);
DESPINA_API TRITONSERVER_GetMetricFamilyKind(TRITONSERVER_MetricFamily* family, TRITONSERVER_MetricKind* kind);

DESPINA_API TRITONSERVER_MetricArgsNew(TRITONSERVER_MetricArgs** args);
DESPINA_API TRITONSERVER_MetricArgsSetHistogram(
    TRITONSERVER_MetricArgs* args, const double* buckets, const uint64_t count);
DESPINA_API TRITONSERVER_MetricArgsDelete(TRITONSERVER_MetricArgs* args);

/* The labels are string parameters. A histogram needs `args`. */
DESPINA_API TRITONSERVER_MetricNew(
    TRITONSERVER_Metric** metric, TRITONSERVER_MetricFamily* family, const TRITONSERVER_Parameter** labels,
    const uint64_t label_count);
DESPINA_API TRITONSERVER_MetricNewWithArgs(
    TRITONSERVER_Metric** metric, TRITONSERVER_MetricFamily* family, const TRITONSERVER_Parameter** labels,
    const uint64_t label_count, const TRITONSERVER_MetricArgs* args);
DESPINA_API TRITONSERVER_MetricDelete(TRITONSERVER_Metric* metric);
DESPINA_API TRITONSERVER_GetMetricKind(TRITONSERVER_Metric* metric, TRITONSERVER_MetricKind* kind);
DESPINA_API TRITONSERVER_MetricValue(TRITONSERVER_Metric* metric, double* value);
DESPINA_API TRITONSERVER_MetricIncrement(TRITONSERVER_Metric* metric, double value);
DESPINA_API TRITONSERVER_MetricSet(TRITONSERVER_Metric* metric, double value);
DESPINA_API TRITONSERVER_MetricObserve(TRITONSERVER_Metric* metric, double value);

#undef DESPINA_API

#ifdef __cplusplus
}
#endif

#endif
