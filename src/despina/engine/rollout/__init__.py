"""Rollouts: shares the requests that name no version among a model's versions, and copies them to a shadow version.

Start with `split`. `shadow` makes and sends the copies, `sequences` gives them ids of their own, and `compare` says
whether two answers agree.
"""
