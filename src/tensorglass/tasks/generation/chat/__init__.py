"""Turns a chat into the text and the tokens that Transformers' `apply_chat_template` gives, without Transformers."""
