"""Models with an `async def execute` that run on Triton too."""

from tests.e2e.bls.bls_models import FLOATS, SCRIPTED, SCRIPTED_CONFIG
from tests.support.repositories import python_model

DECOUPLED = FLOATS + "model_transaction_policy { decoupled: true }\n"

# Answers only once X requests are open together.
BARRIER = """
class TritonPythonModel:
    senders = []

    def execute(self, requests):
        self.senders.append(requests[0].get_response_sender())
        if len(self.senders) == requests[0].inputs()[0].as_numpy()[0]:
            response = pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.float32([len(self.senders)]))])
            while self.senders:
                self.senders.pop().send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""

FOUR_STREAMS = """
async def read():
    return [y(response).item() for response in await request("barrier", [4]).async_exec(decoupled=True)]
return await asyncio.gather(*(read() for _ in range(4)))
"""

# Leaves a task that waits for the file FOLDER/go, makes a call, and writes the answer to FOLDER/done.
LEAVE_A_TASK = """
async def later():
    while not os.path.exists("FOLDER/go"):
        await asyncio.sleep(0.005)
    (response,) = await request("barrier", [1]).async_exec(decoupled=True)
    with open("FOLDER/writing", "w") as file:
        file.write(str(y(response).item()))
    os.rename("FOLDER/writing", "FOLDER/done")
globals()["task"] = asyncio.create_task(later())
"""


def write_async_models(repository):
    python_model(repository, "caller", SCRIPTED_CONFIG, SCRIPTED)
    python_model(repository, "barrier", DECOUPLED, BARRIER)
