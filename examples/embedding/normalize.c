/* Sends one request to the model `normalize`, and prints the answer.  usage: normalize REPOSITORY */

#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>

#include "triton/core/tritonserver.h"

static sem_t answered, released;

static void check(TRITONSERVER_Error* error) {
  if (!error) return;
  fprintf(stderr, "%s: %s\n", TRITONSERVER_ErrorCodeString(error), TRITONSERVER_ErrorMessage(error));
  TRITONSERVER_ErrorDelete(error);
  exit(1);
}

static TRITONSERVER_Error* allocate(TRITONSERVER_ResponseAllocator* allocator, const char* name, size_t size,
                                    TRITONSERVER_MemoryType wanted, int64_t wanted_id, void* userp, void** buffer,
                                    void** buffer_userp, TRITONSERVER_MemoryType* type, int64_t* id) {
  *buffer = malloc(size);
  *buffer_userp = NULL;
  *type = TRITONSERVER_MEMORY_CPU;
  *id = 0;
  return *buffer || !size ? NULL : TRITONSERVER_ErrorNew(TRITONSERVER_ERROR_UNAVAILABLE, "out of memory");
}

static TRITONSERVER_Error* deallocate(TRITONSERVER_ResponseAllocator* allocator, void* buffer, void* buffer_userp,
                                      size_t size, TRITONSERVER_MemoryType type, int64_t id) {
  free(buffer);
  return NULL;
}

static void on_response(TRITONSERVER_InferenceResponse* response, const uint32_t flags, void* slot) {
  *(TRITONSERVER_InferenceResponse**)slot = response;
  sem_post(&answered);
}

static void on_release(TRITONSERVER_InferenceRequest* request, const uint32_t flags, void* userp) {
  check(TRITONSERVER_InferenceRequestDelete(request));
  sem_post(&released);
}

int main(int argc, char** argv) {
  if (argc != 2) return fputs("usage: normalize REPOSITORY\n", stderr), 2;
  sem_init(&answered, 0, 0);
  sem_init(&released, 0, 0);

  TRITONSERVER_ServerOptions* options;
  TRITONSERVER_Server* server;
  check(TRITONSERVER_ServerOptionsNew(&options));
  check(TRITONSERVER_ServerOptionsSetModelRepositoryPath(options, argv[1]));
  check(TRITONSERVER_ServerOptionsSetLogInfo(options, false));
  check(TRITONSERVER_ServerNew(&server, options));
  check(TRITONSERVER_ServerOptionsDelete(options));

  const float vector[] = {3, 4};
  TRITONSERVER_ResponseAllocator* allocator;
  TRITONSERVER_InferenceRequest* request;
  TRITONSERVER_InferenceResponse* response;
  check(TRITONSERVER_ResponseAllocatorNew(&allocator, allocate, deallocate, NULL));
  check(TRITONSERVER_InferenceRequestNew(&request, server, "normalize", -1));
  check(TRITONSERVER_InferenceRequestAddInput(request, "VECTOR", TRITONSERVER_TYPE_FP32, (int64_t[]){1, 2}, 2));
  check(TRITONSERVER_InferenceRequestAppendInputData(request, "VECTOR", vector, sizeof vector, TRITONSERVER_MEMORY_CPU,
                                                     0));
  check(TRITONSERVER_InferenceRequestSetReleaseCallback(request, on_release, NULL));
  check(TRITONSERVER_InferenceRequestSetResponseCallback(request, allocator, NULL, on_response, &response));
  check(TRITONSERVER_ServerInferAsync(server, request, NULL));
  sem_wait(&answered);
  sem_wait(&released);

  const char* name;
  TRITONSERVER_DataType datatype;
  const int64_t* shape;
  uint64_t rank;
  const void* data;
  size_t size;
  TRITONSERVER_MemoryType memory_type;
  int64_t memory_id;
  void* userp;
  check(TRITONSERVER_InferenceResponseError(response));
  check(TRITONSERVER_InferenceResponseOutput(response, 0, &name, &datatype, &shape, &rank, &data, &size, &memory_type,
                                             &memory_id, &userp));
  printf("%s:", name);
  for (size_t i = 0; i < size / sizeof(float); i++) printf(" %g", ((const float*)data)[i]);
  puts("");

  check(TRITONSERVER_InferenceResponseDelete(response));
  check(TRITONSERVER_ResponseAllocatorDelete(allocator));
  check(TRITONSERVER_ServerDelete(server));
  return 0;
}
