import numpy as np
import torch
from PIL import Image
from transformers import DetrForObjectDetection, DetrImageProcessorPil

import triton_python_backend_utils as pb_utils

LEAST_SCORE = 0.9
CROP_SIZE = (224, 224)


class TritonPythonModel:
    def initialize(self, args):
        self.processor = DetrImageProcessorPil.from_pretrained(pb_utils.get_model_dir())
        self.detr = DetrForObjectDetection.from_pretrained(pb_utils.get_model_dir())

    def execute(self, requests):
        return [self.detect(request) for request in requests]

    @torch.inference_mode()
    def detect(self, request):
        image = Image.fromarray(pb_utils.get_input_tensor_by_name(request, "IMAGE").as_numpy())
        guesses = self.detr(**self.processor(image, return_tensors="pt"))
        (found,) = self.processor.post_process_object_detection(guesses, LEAST_SCORE, [(image.height, image.width)])
        boxes = found["boxes"].numpy().clip(0, np.float32([image.width, image.height] * 2))
        kinds = [self.detr.config.id2label[label] for label in found["labels"].tolist()]
        crops = [image.resize(CROP_SIZE, box=box) for box in boxes.tolist()]
        # With nothing found, each of these has zero rows.
        outputs = {
            "BOXES": boxes,
            "KINDS": np.array(kinds, object).reshape(-1, 1),
            "CROPS": np.array(crops, np.uint8).reshape(-1, *CROP_SIZE, 3),
        }
        return pb_utils.InferenceResponse([pb_utils.Tensor(name, array) for name, array in outputs.items()])
