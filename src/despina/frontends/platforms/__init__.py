"""The ports that SageMaker and Vertex AI call."""
