/* The backend, its model and that model's instances. They last as long as the worker. */

#include "backend.h"

struct TRITONBACKEND_BackendAttribute {
  TRITONSERVER_InstanceGroupKind preferred_kind;
  bool loads_in_parallel;
};

static struct TRITONBACKEND_Backend {
  const char* name;
  const char* folder;
  TRITONSERVER_Message config;
  TRITONBACKEND_ExecutionPolicy policy;
  TRITONBACKEND_BackendAttribute attributes;
  void* state;
} backend;

static struct TRITONBACKEND_Model {
  const char* name;
  const char* folder;
  unsigned long long version;
  int auto_complete;
  void* state;
} model;

Server* worker_server;

static const char* const kind_names[] = {"AUTO", "CPU", "GPU", "MODEL"};

/* ---- Called from Python ---- */

/* Takes the server and the settings, and returns the addresses of the backend, its attributes and the model. */
PyObject* open_model(PyObject* self, PyObject* arguments) {
  (void)self;
  PyObject* server;
  int verbose;
  if (!PyArg_ParseTuple(arguments, "Op(yyy)(yyKp)", &server, &verbose, &backend.name, &backend.folder,
                        &backend.config.text, &model.name, &model.folder, &model.version, &model.auto_complete)) {
    return NULL;
  }
  Py_INCREF(arguments); /* for good, since the strings are its own */
  backend.config.size = strlen(backend.config.text);
  worker_server = new_server(Py_NewRef(server));
  is_verbose = verbose;
  return Py_BuildValue("(NNN)", PyLong_FromVoidPtr(&backend), PyLong_FromVoidPtr(&backend.attributes),
                       PyLong_FromVoidPtr(&model));
}

/* Returns whether the backend blocks its device, loads instances in parallel, and prefers the CPU. */
PyObject* read_attributes(PyObject* self, PyObject* unused) {
  (void)self, (void)unused;
  return Py_BuildValue("(iii)", backend.policy == TRITONBACKEND_EXECUTION_DEVICE_BLOCKING,
                       backend.attributes.loads_in_parallel,
                       backend.attributes.preferred_kind == TRITONSERVER_INSTANCEGROUPKIND_CPU);
}

/* Takes an instance's settings, and returns its address. */
PyObject* new_instance(PyObject* self, PyObject* arguments) {
  (void)self;
  Instance* instance = zeroed(1, sizeof *instance);
  unsigned long long execute;
  if (!PyArg_ParseTuple(arguments, "KyiiypO!ppO!", &execute, &instance->name, &instance->kind, &instance->device_id,
                        &instance->host_policy.text, &instance->is_passive, &PyTuple_Type, &instance->profiles,
                        &instance->is_decoupled, &instance->is_iterative, &PyTuple_Type, &instance->state_names)) {
    free(instance);
    return NULL;
  }
  instance->settings = Py_NewRef(arguments);
  instance->execute = (__typeof__(instance->execute))(uintptr_t)execute;
  instance->host_policy.size = strlen(instance->host_policy.text);
  sem_init(&instance->released, 0, 0);
  return PyLong_FromVoidPtr(instance);
}

/* ---- The backend ---- */

Error* TRITONBACKEND_ApiVersion(uint32_t* major, uint32_t* minor) {
  GIVE(major, TRITONBACKEND_API_VERSION_MAJOR);
  GIVE(minor, TRITONBACKEND_API_VERSION_MINOR);
  return NULL;
}

const char* TRITONSERVER_InstanceGroupKindString(TRITONSERVER_InstanceGroupKind kind) {
  return NAME_IN(kind_names, kind);
}

GETTER(TRITONBACKEND_BackendName, TRITONBACKEND_Backend, const char*, self->name)
GETTER(TRITONBACKEND_BackendConfig, TRITONBACKEND_Backend, TRITONSERVER_Message*, &self->config)
GETTER(TRITONBACKEND_BackendExecutionPolicy, TRITONBACKEND_Backend, TRITONBACKEND_ExecutionPolicy, self->policy)
SETTER(TRITONBACKEND_BackendSetExecutionPolicy, TRITONBACKEND_Backend, TRITONBACKEND_ExecutionPolicy, policy)
GETTER(TRITONBACKEND_BackendState, TRITONBACKEND_Backend, void*, self->state)
SETTER(TRITONBACKEND_BackendSetState, TRITONBACKEND_Backend, void*, state)
/* The manager has no state, so any address will do. */
GETTER(TRITONBACKEND_BackendMemoryManager, TRITONBACKEND_Backend, TRITONBACKEND_MemoryManager*, (void*)self)
SETTER(TRITONBACKEND_BackendAttributeSetParallelModelInstanceLoading, TRITONBACKEND_BackendAttribute, bool,
       loads_in_parallel)

Error* TRITONBACKEND_BackendAttributeAddPreferredInstanceGroup(TRITONBACKEND_BackendAttribute* attributes,
                                                               const TRITONSERVER_InstanceGroupKind kind,
                                                               const uint64_t count, const uint64_t* device_ids,
                                                               const uint64_t id_count) {
  (void)count, (void)device_ids, (void)id_count;
  REQUIRE(attributes);
  if (attributes->preferred_kind == TRITONSERVER_INSTANCEGROUPKIND_AUTO) attributes->preferred_kind = kind;
  return NULL;
}

Error* TRITONBACKEND_BackendArtifacts(TRITONBACKEND_Backend* self, TRITONBACKEND_ArtifactType* type,
                                      const char** location) {
  REQUIRE(self);
  GIVE(type, TRITONBACKEND_ARTIFACT_FILESYSTEM);
  GIVE(location, self->folder);
  return NULL;
}

/* ---- The model ---- */

GETTER(TRITONBACKEND_ModelName, TRITONBACKEND_Model, const char*, self->name)
GETTER(TRITONBACKEND_ModelVersion, TRITONBACKEND_Model, uint64_t, self->version)
GETTER(TRITONBACKEND_ModelAutoCompleteConfig, TRITONBACKEND_Model, bool, self->auto_complete)
GETTER(TRITONBACKEND_ModelServer, TRITONBACKEND_Model, Server*, worker_server)
GETTER(TRITONBACKEND_ModelBackend, TRITONBACKEND_Model, TRITONBACKEND_Backend*, &backend)
GETTER(TRITONBACKEND_ModelState, TRITONBACKEND_Model, void*, self->state)
SETTER(TRITONBACKEND_ModelSetState, TRITONBACKEND_Model, void*, state)

Error* TRITONBACKEND_ModelRepository(TRITONBACKEND_Model* self, TRITONBACKEND_ArtifactType* type,
                                     const char** location) {
  REQUIRE(self);
  GIVE(type, TRITONBACKEND_ARTIFACT_FILESYSTEM);
  GIVE(location, self->folder);
  return NULL;
}

Error* TRITONBACKEND_ModelConfig(TRITONBACKEND_Model* self, const uint32_t version, TRITONSERVER_Message** config) {
  REQUIRE(self);
  REQUIRE(config);
  if (version != 1) return invalid("config_version must be 1, got %u", version);
  Answer answer;
  return give_message(ask(worker_server, &answer, "own_config", "()"), &answer, config);
}

Error* TRITONBACKEND_ModelSetConfig(TRITONBACKEND_Model* self, const uint32_t version, TRITONSERVER_Message* config) {
  REQUIRE(self);
  REQUIRE(config);
  if (version != 1) return invalid("config_version must be 1, got %u", version);
  return ask(worker_server, NULL, "complete_config", "(s)", config->text);
}

/* ---- Instances ---- */

GETTER(TRITONBACKEND_ModelInstanceName, Instance, const char*, self->name)
GETTER(TRITONBACKEND_ModelInstanceKind, Instance, TRITONSERVER_InstanceGroupKind, self->kind)
GETTER(TRITONBACKEND_ModelInstanceDeviceId, Instance, int32_t, self->device_id)
GETTER(TRITONBACKEND_ModelInstanceHostPolicy, Instance, TRITONSERVER_Message*, &self->host_policy)
GETTER(TRITONBACKEND_ModelInstanceIsPassive, Instance, bool, self->is_passive)
GETTER(TRITONBACKEND_ModelInstanceProfileCount, Instance, uint32_t, (uint32_t)PyTuple_GET_SIZE(self->profiles))
GETTER(TRITONBACKEND_ModelInstanceSecondaryDeviceCount, Instance, uint32_t, 0)
GETTER(TRITONBACKEND_ModelInstanceModel, Instance, TRITONBACKEND_Model*, &model)
GETTER(TRITONBACKEND_ModelInstanceState, Instance, void*, self->state)
SETTER(TRITONBACKEND_ModelInstanceSetState, Instance, void*, state)

Error* TRITONBACKEND_ModelInstanceProfileName(Instance* instance, const uint32_t index, const char** name) {
  REQUIRE(instance);
  REQUIRE(name);
  size_t count = (size_t)PyTuple_GET_SIZE(instance->profiles);
  if (index >= count) return out_of_bounds(index, count, "profiles");
  *name = PyBytes_AS_STRING(PyTuple_GET_ITEM(instance->profiles, index));
  return NULL;
}

Error* TRITONBACKEND_ModelInstanceSecondaryDeviceProperties(Instance* instance, uint32_t index, const char** kind,
                                                            int64_t* id) {
  (void)instance, (void)kind, (void)id;
  return out_of_bounds(index, 0, "secondary devices");
}
