"""Calls a model, and reads a stream, with the server inside this program."""

from pathlib import Path

import despina

examples = Path(__file__).parents[1]

with despina.Server(model_repository=[examples / "quickstart", examples / "token_stream" / "models"]) as server:
    print(server.model("normalize").predict({"VECTOR": [[3, 4]]})["UNIT_VECTOR"])

    for response in server.model("words").infer(inputs={"text_input": "one word at a time"}):
        if response.outputs:
            print(response.outputs["text_output"].to_string_array()[0])

    try:
        server.model("normalize").predict({"VECTOR": [3, 4]})
    except despina.InvalidArgumentError as error:
        print("refused:", error)
