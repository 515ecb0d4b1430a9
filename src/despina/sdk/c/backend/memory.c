/* The memory manager, and the attributes of buffers. */

#include "backend.h"

#define ALIGNMENT 64 /* enough for any vector instruction */

void give_cpu(TRITONSERVER_MemoryType* memory_type, int64_t* memory_type_id) {
  GIVE(memory_type, TRITONSERVER_MEMORY_CPU);
  GIVE(memory_type_id, 0);
}

static Error* require_cpu(TRITONSERVER_MemoryType type) {
  if (type == TRITONSERVER_MEMORY_CPU) return NULL;
  return unsupported("Despina gives a compiled backend no %s memory; use CPU memory, or allocate it with CUDA",
                     TRITONSERVER_MemoryTypeString(type));
}

Error* TRITONBACKEND_MemoryManagerAllocate(TRITONBACKEND_MemoryManager* manager, void** buffer,
                                           const TRITONSERVER_MemoryType type, const int64_t id, const uint64_t size) {
  (void)manager, (void)id;
  REQUIRE(buffer);
  *buffer = NULL;
  Error* error = require_cpu(type);
  if (error || !posix_memalign(buffer, ALIGNMENT, size)) return error;
  return failure(TRITONSERVER_ERROR_UNAVAILABLE, "cannot allocate %zu bytes", (size_t)size);
}

Error* TRITONBACKEND_MemoryManagerFree(TRITONBACKEND_MemoryManager* manager, void* buffer,
                                       const TRITONSERVER_MemoryType type, const int64_t id) {
  (void)manager, (void)id;
  Error* error = require_cpu(type);
  if (!error) free(buffer);
  return error;
}

Error* TRITONSERVER_BufferAttributesNew(Attributes** attributes) {
  REQUIRE(attributes);
  *attributes = zeroed(1, sizeof **attributes);
  return NULL;
}

Error* TRITONSERVER_BufferAttributesDelete(Attributes* attributes) {
  free(attributes);
  return NULL;
}

GETTER(TRITONSERVER_BufferAttributesByteSize, Attributes, size_t, self->size)
SETTER(TRITONSERVER_BufferAttributesSetByteSize, Attributes, size_t, size)
GETTER(TRITONSERVER_BufferAttributesMemoryType, Attributes, TRITONSERVER_MemoryType, self->memory_type)
SETTER(TRITONSERVER_BufferAttributesSetMemoryType, Attributes, TRITONSERVER_MemoryType, memory_type)
GETTER(TRITONSERVER_BufferAttributesMemoryTypeId, Attributes, int64_t, self->memory_type_id)
SETTER(TRITONSERVER_BufferAttributesSetMemoryTypeId, Attributes, int64_t, memory_type_id)
GETTER(TRITONSERVER_BufferAttributesCudaIpcHandle, Attributes, void*, NULL)

Error* TRITONSERVER_BufferAttributesSetCudaIpcHandle(Attributes* attributes, void* handle) {
  (void)attributes;
  return handle ? require_cpu(TRITONSERVER_MEMORY_GPU) : NULL;
}

Error* TRITONSERVER_InferenceRequestAppendInputDataWithBufferAttributes(Request* request, const char* name,
                                                                        const void* base, Attributes* attributes) {
  REQUIRE(attributes);
  return TRITONSERVER_InferenceRequestAppendInputData(request, name, base, attributes->size, attributes->memory_type,
                                                      attributes->memory_type_id);
}

/* Such data is a further copy, for instances under that policy. None has one, so all read the plain data. */
Error* TRITONSERVER_InferenceRequestAppendInputDataWithHostPolicy(Request* request, const char* name, const void* base,
                                                                  size_t size, TRITONSERVER_MemoryType type, int64_t id,
                                                                  const char* policy) {
  (void)name, (void)base, (void)size, (void)type, (void)id, (void)policy;
  REQUIRE(request);
  return NULL;
}

Error* TRITONSERVER_ResponseAllocatorSetBufferAttributesFunction(
    Allocator* allocator, TRITONSERVER_ResponseAllocatorBufferAttributesFn_t function) {
  (void)function;
  REQUIRE(allocator);
  return NULL;
}
