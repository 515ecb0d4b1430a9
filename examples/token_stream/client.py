"""Prints each word of the `words` model's answer as it arrives on a gRPC stream."""

import argparse
import queue

import numpy as np
import tritonclient.grpc


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--url", default="127.0.0.1:8001")
    arguments = parser.parse_args()

    prompt = tritonclient.grpc.InferInput("text_input", [1], "BYTES")
    prompt.set_data_from_numpy(np.array([arguments.prompt], dtype=object))
    arrivals = queue.SimpleQueue()
    with tritonclient.grpc.InferenceServerClient(arguments.url) as client:
        client.start_stream(lambda result, error: arrivals.put((result, error)))
        # The model ends with a flag and no response, which reaches only a client that asks for it.
        client.async_stream_infer("words", [prompt], enable_empty_final_response=True)
        while True:
            result, error = arrivals.get()
            if error:
                raise SystemExit(str(error))
            if result.get_response().parameters["triton_final_response"].bool_param:
                return
            print(result.as_numpy("text_output")[0].decode(), flush=True)


if __name__ == "__main__":
    main()
