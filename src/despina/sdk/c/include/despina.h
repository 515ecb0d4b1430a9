/* Despina's C API: Triton's, and what it lacks. */

#ifndef DESPINA_H
#define DESPINA_H

#include "triton/core/tritonserver.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Adds a flag of `despina serve`, such as "--isolation=thread". TRITONSERVER_ServerNew checks it. */
TRITONSERVER_DECLSPEC TRITONSERVER_Error* DESPINA_ServerOptionsAddFlag(TRITONSERVER_ServerOptions* options,
                                                                       const char* flag);

#ifdef __cplusplus
}
#endif

#endif
