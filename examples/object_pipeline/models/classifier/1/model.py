import numpy as np
import torch
from transformers import ConvNextImageProcessorPil, ResNetForImageClassification

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.processor = ConvNextImageProcessorPil.from_pretrained(pb_utils.get_model_dir())
        self.resnet = ResNetForImageClassification.from_pretrained(pb_utils.get_model_dir())

    @torch.inference_mode()
    def execute_stacked(self, inputs):
        """Gets 1 to 8 crops, however many objects a picture has."""
        pixels = self.processor(list(inputs["CROPS"]), do_resize=False, return_tensors="pt")
        scores, classes = self.resnet(**pixels).logits.softmax(dim=1).max(dim=1, keepdim=True)
        labels = [[self.resnet.config.id2label[number]] for (number,) in classes.tolist()]
        return {"LABELS": np.array(labels, object), "SCORES": scores}
