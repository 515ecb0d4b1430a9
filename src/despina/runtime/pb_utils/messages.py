"""What a backend needs to make a model's requests, and to read its responses."""

from despina.runtime.pb_utils.request import InferenceRequest, build_request, open_decoupled_sender
from despina.runtime.pb_utils.response import InferenceResponse, outcome_of

__all__ = ["InferenceRequest", "InferenceResponse", "build_request", "open_decoupled_sender", "outcome_of"]
