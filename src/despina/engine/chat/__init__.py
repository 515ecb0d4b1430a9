"""What chats need of a text model that has no input `messages`, such as Triton's vLLM and TensorRT-LLM models.

Read `setup` first. `frontends/openai/adapters/` uses what it finds.
"""
