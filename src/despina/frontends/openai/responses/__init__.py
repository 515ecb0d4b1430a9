"""POST /v1/responses: OpenAI's Responses API without its storage, as a translation to and from a chat.

Start at `route`. `request` and `history` turn the call into a chat's, and `events` turns the chat's reply back.
"""
