/* What the files of the Backend API share. A worker has one backend and one model, so those are globals. */

#ifndef DESPINA_BACKEND_H
#define DESPINA_BACKEND_H

#include "../internal.h"

#include <semaphore.h>

#include "triton/core/tritonbackend.h"

typedef TRITONBACKEND_ModelInstance Instance;
typedef TRITONBACKEND_Output Tensor;
typedef TRITONSERVER_BufferAttributes Attributes;

#define unsupported(...) failure(TRITONSERVER_ERROR_UNSUPPORTED, __VA_ARGS__)

/* Defines a function that hands out `value`, an expression that may use `self`. */
#define GETTER(function, Type, Result, value)   \
  Error* function(Type* self, Result* result) { \
    REQUIRE(self);                              \
    REQUIRE(result);                            \
    *result = (value);                          \
    return NULL;                                \
  }

#define SETTER(function, Type, Value, field) \
  Error* function(Type* self, Value value) { \
    REQUIRE(self);                           \
    self->field = value;                     \
    return NULL;                             \
  }

/* ---- model.c ---- */

extern Server* worker_server;

struct TRITONBACKEND_ModelInstance {
  PyObject* settings; /* holds what the next five point into */
  const char* name;
  TRITONSERVER_Message host_policy;
  PyObject* profiles;    /* a tuple of bytes, which can be read without the GIL */
  PyObject* state_names; /* likewise */
  Error* (*execute)(Instance* instance, TRITONBACKEND_Request** requests, uint32_t count);
  int kind, device_id, is_passive, is_decoupled, is_iterative;
  sem_t released; /* posted for each request of an iterative sequence */
  atomic_ullong compute_start_ns, compute_end_ns;
  void* state;
};

/* These are functions of the Python module that module.c makes. */
PyObject* open_model(PyObject* self, PyObject* arguments);
PyObject* read_attributes(PyObject* self, PyObject* unused);
PyObject* new_instance(PyObject* self, PyObject* arguments);
PyObject* execute_batch(PyObject* self, PyObject* arguments);

/* Returns an error's code and message as a tuple. Needs the GIL. */
PyObject* describe_error(Error* error);

/* ---- telemetry.c ---- */

extern atomic_bool is_verbose; /* a copy, since backends log at that level for every request */

/* ---- memory.c ---- */

struct TRITONSERVER_BufferAttributes {
  size_t size;
  TRITONSERVER_MemoryType memory_type;
  int64_t memory_type_id;
};

/* Tells the caller that a buffer is in the CPU's memory. */
void give_cpu(TRITONSERVER_MemoryType* memory_type, int64_t* memory_type_id);

/* ---- responses.c ---- */

/* An output or a state, in a list. */
struct TRITONBACKEND_Output {
  Tensor* next;
  TRITONBACKEND_Request* state_of; /* NULL for an output */
  bool is_updated;                 /* a state: it is to be the sequence's next */
  const char* name;
  TRITONSERVER_DataType datatype;
  void* data;
  PyObject* bytes; /* that `data` lies in, if it is large */
  Attributes attributes;
  uint32_t rank;
  int64_t shape[]; /* and then the name */
};

struct TRITONBACKEND_Response {
  TRITONBACKEND_Request* request; /* held until the response is sent */
  Error* error;
  Tensor* outputs;
  Parameter** parameters;
  size_t parameter_count;
};

void free_tensors(Tensor* first);
void free_response(TRITONBACKEND_Response* response);
/* Returns a sent response as instance.py reads it, with those of `states` that are updated. Needs the GIL. */
PyObject* describe_response(const TRITONBACKEND_Response* response, const Tensor* states);

/* ---- requests.c ---- */

struct TRITONBACKEND_Input {
  const char* name;
  TRITONSERVER_DataType datatype;
  const int64_t* shape;
  uint32_t rank;
  Py_buffer view;
  void* aligned; /* a copy, if the view is not */
  Attributes attributes;
};

/* In place of a request's `answer`. */
#define RESCHEDULED ((TRITONBACKEND_Response*)1)
#define BATCH_IS_OVER ((TRITONBACKEND_Response*)2)

struct TRITONBACKEND_Request {
  Instance* instance;
  PyObject* batch; /* a RunningBatch of instance.py */
  uint32_t position;
  atomic_int holders;       /* the batch, the backend, and each factory and response */
  atomic_int input_holders; /* the first two of those */
  atomic_bool is_released, is_rescheduled, has_ended;
  /* While ...Execute runs, the one response of a model that is not decoupled is left here, which takes no GIL. */
  _Atomic(TRITONBACKEND_Response*) answer;
  TRITONBACKEND_Response* unflagged; /* that response, if it was sent ahead of the final flag */
  Tensor* states;

  PyObject* source; /* holds what the rest points into, until the inputs are freed */
  const char* id;
  const char* correlation_text;
  unsigned long long correlation_id, timeout_us;
  unsigned int flags;
  PyObject* output_names; /* a tuple of bytes */
  Parameter** parameters;
  size_t parameter_count;
  size_t input_count;
  TRITONBACKEND_Input inputs[];
};

TRITONBACKEND_Request* hold_request(TRITONBACKEND_Request* request);
/* Removes a holder. When the last one goes, a request that has not ended fails. */
void drop_request(TRITONBACKEND_Request* request);

#endif
