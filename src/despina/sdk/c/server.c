/* Serves a server's calls other than inference, by asking its Python object. */

#include "internal.h"

Server* new_server(PyObject* python) {
  Server* server = zeroed(1, sizeof *server);
  pthread_mutex_init(&server->lock, NULL);
  server->python = python;
  return hold_server(server);
}

Server* hold_server(Server* server) {
  atomic_fetch_add(&server->holders, 1);
  return server;
}

void drop_server(Server* server) {
  if (atomic_fetch_sub(&server->holders, 1) > 1) return;
  PyGILState_STATE gil = enter_python();
  Py_DECREF(server->python);
  PyGILState_Release(gil);
  pthread_mutex_destroy(&server->lock);
  free(server->seen_model);
  free(server);
}

static void note_seen(Server* server, const char* name, int64_t version) {
  pthread_mutex_lock(&server->lock);
  replace_text(&server->seen_model, name);
  server->seen_version = version;
  pthread_mutex_unlock(&server->lock);
}

Error* ask(Server* server, Answer* answer, const char* method, const char* format, ...) {
  hold_server(server); /* a callback may delete it meanwhile */
  PyGILState_STATE gil = enter_python();
  va_list values;
  va_start(values, format);
  PyObject* arguments = Py_VaBuildValue(format, values);
  va_end(values);
  PyObject* function = arguments ? PyObject_GetAttrString(server->python, method) : NULL;
  PyObject* result = function ? PyObject_CallObject(function, arguments) : NULL;
  Error* error = result ? NULL : take_exception();
  if (result && answer) {
    *answer = (Answer){.truth = result == Py_True};
    if (PyBytes_Check(result)) {
      answer->text.size = (size_t)PyBytes_GET_SIZE(result);
      answer->text.text = copy_of(PyBytes_AS_STRING(result), answer->text.size);
    }
  }
  Py_XDECREF(result);
  Py_XDECREF(function);
  Py_XDECREF(arguments);
  PyGILState_Release(gil);
  if (!answer) note_seen(server, NULL, 0); /* a method without a result may have loaded or unloaded a model */
  drop_server(server);
  return error;
}

Error* check_model(Server* server, const char* name, int64_t version) {
  pthread_mutex_lock(&server->lock);
  bool was_seen = server->seen_model && server->seen_version == version && !strcmp(server->seen_model, name);
  pthread_mutex_unlock(&server->lock);
  if (was_seen) return NULL;
  Error* error = ask(server, &(Answer){0}, "batches", "(sL)", name, (long long)version);
  if (!error) note_seen(server, name, version);
  return error;
}

static Error* ask_of_model(Server* server, Answer* answer, const char* method, const char* model_name,
                           int64_t version) {
  REQUIRE(server);
  REQUIRE(model_name);
  return ask(server, answer, method, "(sL)", model_name, (long long)version);
}

static Error* give_truth(Error* error, const Answer* answer, bool* truth) {
  *truth = !error && answer->truth;
  return error;
}

Error* give_message(Error* error, const Answer* answer, TRITONSERVER_Message** message) {
  *message = error ? NULL : memcpy(zeroed(1, sizeof **message), &answer->text, sizeof **message);
  return error;
}

Error* TRITONSERVER_ServerIsLive(Server* server, bool* live) {
  REQUIRE(server);
  REQUIRE(live);
  Answer answer;
  return give_truth(ask(server, &answer, "is_live", "()"), &answer, live);
}

Error* TRITONSERVER_ServerIsReady(Server* server, bool* ready) {
  REQUIRE(server);
  REQUIRE(ready);
  Answer answer;
  return give_truth(ask(server, &answer, "is_ready", "()"), &answer, ready);
}

Error* TRITONSERVER_ServerModelIsReady(Server* server, const char* name, const int64_t version, bool* ready) {
  REQUIRE(ready);
  Answer answer;
  return give_truth(ask_of_model(server, &answer, "is_model_ready", name, version), &answer, ready);
}

Error* TRITONSERVER_ServerModelBatchProperties(Server* server, const char* name, const int64_t version, uint32_t* flags,
                                               void** voidp) {
  REQUIRE(flags);
  Answer answer;
  Error* error = ask_of_model(server, &answer, "batches", name, version);
  if (!error) *flags = answer.truth ? TRITONSERVER_BATCH_FIRST_DIM : TRITONSERVER_BATCH_UNKNOWN;
  if (voidp) *voidp = NULL;
  return error;
}

Error* TRITONSERVER_ServerModelTransactionProperties(Server* server, const char* name, const int64_t version,
                                                     uint32_t* flags, void** voidp) {
  REQUIRE(flags);
  Answer answer;
  Error* error = ask_of_model(server, &answer, "is_decoupled", name, version);
  if (!error) *flags = answer.truth ? TRITONSERVER_TXN_DECOUPLED : TRITONSERVER_TXN_ONE_TO_ONE;
  if (voidp) *voidp = NULL;
  return error;
}

Error* TRITONSERVER_ServerMetadata(Server* server, TRITONSERVER_Message** message) {
  REQUIRE(server);
  REQUIRE(message);
  Answer answer;
  return give_message(ask(server, &answer, "metadata", "()"), &answer, message);
}

Error* TRITONSERVER_ServerModelMetadata(Server* server, const char* name, const int64_t version,
                                        TRITONSERVER_Message** message) {
  REQUIRE(message);
  Answer answer;
  return give_message(ask_of_model(server, &answer, "model_metadata", name, version), &answer, message);
}

Error* TRITONSERVER_ServerModelConfig(Server* server, const char* name, const int64_t version,
                                      const uint32_t config_version, TRITONSERVER_Message** message) {
  REQUIRE(message);
  if (config_version != 1) return invalid("config_version must be 1, got %u", config_version);
  Answer answer;
  return give_message(ask_of_model(server, &answer, "model_config", name, version), &answer, message);
}

Error* TRITONSERVER_ServerModelStatistics(Server* server, const char* name, const int64_t version,
                                          TRITONSERVER_Message** message) {
  REQUIRE(message);
  Answer answer;
  return give_message(ask_of_model(server, &answer, "statistics", name, version), &answer, message);
}

Error* TRITONSERVER_ServerModelIndex(Server* server, uint32_t flags, TRITONSERVER_Message** message) {
  REQUIRE(server);
  REQUIRE(message);
  Answer answer;
  return give_message(ask(server, &answer, "index", "(I)", flags & TRITONSERVER_INDEX_FLAG_READY), &answer, message);
}

Error* TRITONSERVER_ServerMetrics(Server* server, TRITONSERVER_Metrics** metrics) {
  REQUIRE(server);
  REQUIRE(metrics);
  Answer answer;
  Error* error = ask(server, &answer, "metrics", "()");
  *metrics = error ? NULL : zeroed(1, sizeof **metrics);
  if (!error) (*metrics)->page = answer.text;
  return error;
}

typedef struct {
  const Parameter* const* items;
  size_t count;
} Parameters;

static PyObject* convert_parameters(void* given) {
  const Parameters* parameters = given;
  return parameters_as_dict(parameters->items, parameters->count);
}

static Error* ask_with(Server* server, const char* method, const char* format, const char* text,
                       Parameters parameters) {
  for (size_t i = 0; i < parameters.count; i++) {
    if (!parameters.items || !parameters.items[i]) return invalid("parameter %zu is NULL", i);
  }
  return ask(server, NULL, method, format, text, convert_parameters, &parameters);
}

Error* TRITONSERVER_ServerLoadModel(Server* server, const char* model_name) {
  return TRITONSERVER_ServerLoadModelWithParameters(server, model_name, NULL, 0);
}

Error* TRITONSERVER_ServerLoadModelWithParameters(Server* server, const char* model_name, const Parameter** parameters,
                                                  const uint64_t count) {
  REQUIRE(server);
  REQUIRE(model_name);
  return ask_with(server, "load", "(sO&)", model_name, (Parameters){parameters, count});
}

Error* TRITONSERVER_ServerUnloadModel(Server* server, const char* model_name) {
  REQUIRE(server);
  REQUIRE(model_name);
  return ask(server, NULL, "unload", "(sO)", model_name, Py_False);
}

Error* TRITONSERVER_ServerUnloadModelAndDependents(Server* server, const char* model_name) {
  REQUIRE(server);
  REQUIRE(model_name);
  return ask(server, NULL, "unload", "(sO)", model_name, Py_True);
}

Error* TRITONSERVER_ServerRegisterModelRepository(Server* server, const char* path, const Parameter** name_mapping,
                                                  const uint32_t count) {
  REQUIRE(server);
  REQUIRE(path);
  return ask_with(server, "add_repository", "(yO&)", path, (Parameters){name_mapping, count});
}

Error* TRITONSERVER_ServerUnregisterModelRepository(Server* server, const char* path) {
  REQUIRE(server);
  REQUIRE(path);
  return ask(server, NULL, "remove_repository", "(y)", path);
}

Error* TRITONSERVER_ServerPollModelRepository(Server* server) {
  REQUIRE(server);
  return ask(server, NULL, "poll", "()");
}
