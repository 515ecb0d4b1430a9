"""Sends two sensors' readings in turns, each as a sequence of its own, and prints their running means."""

import argparse

import numpy as np
import tritonclient.http

READINGS = {"kitchen": [20, 22, 27], "cellar": [10, 8, 6]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="localhost:8000")
    with tritonclient.http.InferenceServerClient(parser.parse_args().url) as client:
        for turn in range(3):
            for sensor, values in READINGS.items():
                value = tritonclient.http.InferInput("VALUE", [1, 1], "FP32")
                value.set_data_from_numpy(np.float32([[values[turn]]]))
                result = client.infer(
                    "running_mean", [value], sequence_id=sensor, sequence_start=turn == 0, sequence_end=turn == 2
                )
                print(f"{sensor}: read {values[turn]}, mean {result.as_numpy('MEAN').item():g}")


if __name__ == "__main__":
    main()
