/* What the files of two libraries share. Each holds the API's objects, and a Python module does the work:
 *
 * - libdespina, for a program that embeds a server, has this folder's files, and api/c/binding.py.
 * - The library for compiled backends has those of backend/ in place of interpreter.c and options.c, and
 *   runtime/backends/compiled/server.py.
 */

#ifndef DESPINA_INTERNAL_H
#define DESPINA_INTERNAL_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <pthread.h>
#include <stdatomic.h>

#include "despina.h"

#define BRIDGE_VERSION 1 /* as in binding.py */

#define LARGE_BYTES (32 * 1024) /* as in core/buffers.py: a smaller tensor is copied */
#define MOST_DIMENSIONS 1024    /* the server's own limit is lower; this one only bounds the copy */

typedef TRITONSERVER_Error Error;
typedef TRITONSERVER_InferenceRequest Request;
typedef TRITONSERVER_InferenceResponse Response;
typedef TRITONSERVER_Parameter Parameter;
typedef TRITONSERVER_ResponseAllocator Allocator;
typedef TRITONSERVER_Server Server;
typedef TRITONSERVER_ServerOptions Options;

/* ---- values.c ---- */

#define REQUIRE(pointer) \
  if (!(pointer)) return invalid("%s: %s is NULL", __func__, #pointer)

#define GIVE(result, value) \
  if (result) *(result) = (value)

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define NAME_IN(names, index) ((size_t)(index) < COUNT(names) ? (names)[index] : "<invalid>")

#define invalid(...) failure(TRITONSERVER_ERROR_INVALID_ARG, __VA_ARGS__)

/* Returns a new error, with a message in the manner of printf. */
Error* failure(TRITONSERVER_Error_Code code, const char* format, ...) __attribute__((format(printf, 2, 3)));

Error* out_of_bounds(uint32_t index, size_t count, const char* what);

/* These make only small allocations, and end the process if even those fail, as `new` does in C++. */
void* zeroed(size_t count, size_t size);
void* resized(void* items, size_t count, size_t size);
char* copy_of(const void* bytes, size_t size); /* with a NUL after it */
char* formatted(const char* format, va_list arguments);
void replace_text(char** text, const char* replacement);

/* Adds a zeroed item to an array and its count, and gives its address. */
#define APPEND(items, count) \
  ((items) = resized(items, (count) + 1, sizeof *(items)), memset(&(items)[(count)++], 0, sizeof *(items)))

struct TRITONSERVER_Parameter {
  char* name;
  TRITONSERVER_ParameterType type;
  uint64_t size; /* of bytes, which are borrowed */
  union {
    char* text;
    int64_t integer;
    bool truth;
    double real;
    const void* bytes;
  } value;
};

struct TRITONSERVER_Message {
  char* text;
  size_t size;
};

struct TRITONSERVER_Metrics {
  TRITONSERVER_Message page;
};

Parameter* read_parameter(const char* name, PyObject* value); /* text is given as bytes; needs the GIL */
const void* value_of(const Parameter* parameter);             /* as the API hands it out */

/* Returns the parameters as a new dict, or NULL with an exception set. Needs the GIL. */
PyObject* parameters_as_dict(const Parameter* const* parameters, size_t count);

/* ---- bridge.c ---- */

extern PyObject* bridge;             /* the Python module; guarded by the GIL */
PyGILState_STATE enter_python(void); /* takes the GIL */
Error* take_exception(void);         /* clears Python's exception, and returns it as an error; needs the GIL */

/* Releases the GIL and a call's result. If that is NULL, returns the exception as an error. */
Error* leave_python(PyGILState_STATE gil, PyObject* result);

/* ---- options.c ---- */

struct TRITONSERVER_ServerOptions {
  char** flags;
  size_t flag_count;
};

/* ---- server.c ---- */

struct TRITONSERVER_Server {
  PyObject* python;
  pthread_mutex_t lock; /* for the next two: the model that was last seen to serve, which saves asking Python */
  char* seen_model;
  int64_t seen_version;
  atomic_size_t holders; /* the program, and each request and response: they may outlast TRITONSERVER_ServerDelete */
};

Server* new_server(PyObject* python); /* takes over the reference */
Server* hold_server(Server* server);  /* adds a reference, which drop_server removes */
void drop_server(Server* server);

/* Fails unless the model serves. One that has just gone may pass, and then its requests fail. */
Error* check_model(Server* server, const char* name, int64_t version);

/* What a Python method has returned: a boolean, or text for the caller to free. */
typedef struct {
  bool truth;
  TRITONSERVER_Message text;
} Answer;

/* Calls a method of the server's Python object. `format` is Py_BuildValue's, for a tuple. `answer` may be NULL. */
Error* ask(Server* server, Answer* answer, const char* method, const char* format, ...);

/* Returns `error`. Without one, hands out the answer's text as a message. */
Error* give_message(Error* error, const Answer* answer, TRITONSERVER_Message** message);

/* ---- request.c ---- */

struct TRITONSERVER_ResponseAllocator {
  TRITONSERVER_ResponseAllocatorAllocFn_t allocate;
  TRITONSERVER_ResponseAllocatorReleaseFn_t release;
  TRITONSERVER_ResponseAllocatorStartFn_t start;
};

/* Where responses go. */
typedef struct {
  Allocator* allocator;
  Allocator functions; /* a copy, so that they outlast TRITONSERVER_ResponseAllocatorDelete */
  void* allocator_userp;
  TRITONSERVER_InferenceResponseCompleteFn_t complete;
  void* userp;
} Destination;

typedef struct {
  const char* base;
  size_t size;
  int64_t gpu; /* -1 for main memory */
} Chunk;

typedef struct {
  char* name;
  TRITONSERVER_DataType datatype;
  int64_t* shape;
  size_t rank;
  Chunk* chunks;
  size_t chunk_count;
} Input;

struct TRITONSERVER_InferenceRequest {
  Server* server;
  char* model;
  int64_t version;
  char* id;
  uint32_t flags;
  uint64_t correlation_id;
  char* correlation_text; /* replaces correlation_id, unless NULL */
  uint64_t priority;
  uint64_t timeout_us;
  Input* inputs;
  size_t input_count;
  char** outputs;
  size_t output_count;
  Parameter** parameters;
  size_t parameter_count;
  Destination destination;
  TRITONSERVER_InferenceRequestReleaseFn_t release;
  void* release_userp;
  atomic_bool was_sent, is_in_flight, is_cancelled;
  PyObject* call; /* while in flight; guarded by the GIL */
};

/* ---- inference.c and response.c ---- */

/* What one sending of a request needs until its last response, by when the request may have been deleted. */
typedef struct {
  Destination destination;
  Server* server;
  char* model;
  int64_t version;
  char* id;
} Recipient;

Recipient* copy_recipient(const Recipient* original);
void free_recipient(Recipient* recipient);
/* Calls the program's release callback. Call it without the GIL, once the request's `call` has been cleared. */
void release_request(Request* request);

/* The Python module's two callbacks: they pass a response to the program, and release a request. */
PyObject* hand_over_response(PyObject* self, PyObject* arguments);
PyObject* hand_back_request(PyObject* self, PyObject* pointer);

#endif
